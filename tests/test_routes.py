"""The cheap routes to a gain agree with the truth, and hand over smoothly where they end."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as D

from botorch_bfap import Censored, Decision, ModelSpec, ParametricModel, information_gain
from botorch_bfap.outcomes.likelihood import Likelihood
from tests import known
from tests.known import acquisition, close, column, linear, linear_gain, logistic, rows


@pytest.fixture
def evaluations(monkeypatch):
    """The number of (node, row) pairs in each call of the likelihood."""
    sizes, law = [], Likelihood.law

    def counted(self, theta, X):
        sizes.append(next(iter(theta.values())).shape[1] * X.shape[:2].numel())
        return law(self, theta, X)

    monkeypatch.setattr(Likelihood, "law", counted)
    return sizes


def test_a_mild_batch_calls_the_likelihood_once(evaluations):
    acqf, X = acquisition(logistic(2)), 0.7 * rows(13, 2)
    acqf(X)
    evaluations.clear()
    assert close(acqf(X), known.logistic_gain(X))
    assert len(evaluations) == 1 and evaluations[0] < 1200 * len(X)


def test_the_value_is_accurate_and_smooth_from_mild_batches_to_sharp_ones():
    X = torch.logspace(-0.7, 0.3, 400, dtype=torch.float64)[:, None, None] * rows(8, 4)
    truth = torch.tensor([linear_gain(batch) for batch in X])
    error = acquisition(linear(4))(X) - truth
    assert truth[0] < 1 and truth[-1] > 5
    assert (error.abs() < 0.01 + 0.01 * truth).all()
    assert error.diff().abs().max() < 0.002


def test_gradients_hold_where_two_routes_share_the_answer():
    acqf, X = acquisition(linear(4)), rows(8, 4)
    scales = torch.logspace(-0.5, 0.2, 30, dtype=torch.float64, requires_grad=True)
    at = lambda scales: acqf(scales[:, None, None] * X)
    (slope,) = torch.autograd.grad(at(scales).sum(), scales)
    up, down = ((scales.detach() + step).requires_grad_() for step in (1e-6, -1e-6))
    assert torch.allclose(slope, (at(up) - at(down)) / 2e-6, rtol=1e-3)


def test_routes_that_share_the_answer_share_the_budget():
    acqf = acquisition(linear(4), target=Decision(lambda t: t["w"]), budget=512)
    for scale in np.geomspace(0.3, 2, 30):
        assert acqf.estimate(scale * rows(8, 4)).work <= 512


def test_a_narrow_range_of_informative_outcomes_is_not_missed():
    """The outcome is flat noise, unless t lies in a sliver, where it tells t precisely."""
    inside, width = stats.norm.cdf(0.03) - stats.norm.cdf(-0.03), 0.03
    signal = lambda t: torch.where(t.abs() < width, 1e3 * (1 + 10 * t), 0.0)
    spec = ModelSpec({"t": D.Normal(0.0, 1.0)}, lambda t, X: D.Normal(signal(t["t"]) + X[:, 0], 1))
    # Within the sliver, the mean of two outcomes is nearly uniform over a range of 600.
    within = math.log(600) - math.log(math.pi * math.e) / 2
    assert close(acquisition(spec)(column(0, 0)), known.binary_entropy(inside) + inside * within)


@pytest.mark.parametrize("offset", [0.0, 1e4, 1e8])
def test_outcomes_in_raw_units_lose_nothing_to_rounding(offset):
    spec = ModelSpec(linear(3).prior, lambda t, X: D.Normal(offset + X @ t["w"], 2.0))
    X = rows(4, 10, 3)
    assert torch.allclose(acquisition(spec)(X), acquisition(linear(3, noise=2.0))(X), atol=1e-5)


@pytest.mark.parametrize("sd", [0.01, 1.0, 30.0])
@pytest.mark.parametrize("pending", [0, 1, 3, 7, 40])
def test_a_large_binary_pool_is_scored_as_its_small_chunks_are(sd, pending):
    acqf, pool = acquisition(logistic(3, sd), X_pending=rows(pending, 3)), rows(300, 1, 3, seed=1)
    chunks = torch.cat([acqf(chunk) for chunk in pool.split(100)])
    assert torch.allclose(acqf(pool), chunks, atol=1e-5, rtol=0)


def test_an_undefined_row_of_a_large_binary_pool_is_refused():
    spec = ModelSpec(logistic(1).prior, lambda t, X: D.Bernoulli(logits=X.sqrt() @ t["w"]))
    pool = rows(300, 1, 1).abs()
    pool[17] = -1
    with pytest.raises(ValueError, match="likelihood is NaN"):
        acquisition(spec)(pool)


def _censored_gain(X, limit):
    """For two rows of N(x t, 1) that are censored above, on a grid in t and in both outcomes."""
    t, weights = known.normal_grid(1, 121)
    y = np.arange(limit - 0.05, -9, -0.1)[:, None]
    tables = [
        np.vstack([0.1 * stats.norm.pdf(y - x * t.T), special.ndtr(x * t.T - limit)])
        for x in X[:, 0].tolist()
    ]
    return known.table_gain((tables[0][:, None] * tables[1]).reshape(-1, len(t)), weights)


def test_censored_candidates_take_one_step(evaluations):
    censored = lambda t, X: Censored(D.Normal(X @ t["w"], 1.0), upper=0.5)
    pending, X = column(1.0), column(0.2, 0.6, 1.0)[:, None]
    acqf = acquisition(ModelSpec(linear(1).prior, censored), X_pending=pending)
    truth = lambda X: torch.tensor([_censored_gain(torch.cat([pending, x]), 0.5) for x in X])
    estimate = acqf.estimate(X)
    assert ((estimate.value - truth(X)).abs() < estimate.error.clamp_max(0.012)).all()
    assert estimate.partition.mass.sum(-1).tolist() == pytest.approx([1, 1, 1])
    (slope,) = torch.autograd.grad(acqf(X.requires_grad_()).sum(), X)
    expected = (truth(X.detach() + 0.01) - truth(X.detach() - 0.01)) / 0.02
    assert torch.allclose(slope.flatten(), expected, rtol=0.15)
    acqf(X.detach())
    evaluations.clear()
    acqf(X.detach())
    assert len(evaluations) == 1


def test_a_family_known_by_its_methods_steps_as_the_built_in_one_does():
    class Own(D.Normal):
        pass

    spec = ModelSpec(linear(3).prior, lambda t, X: Own(X @ t["w"], 2.0))
    pending, X = rows(6, 3), rows(5, 1, 3, seed=1)
    gains = acquisition(spec, X_pending=pending, incremental=True)(X)
    joint = [linear_gain(torch.cat([pending, x]), noise=2.0) for x in X]
    assert np.allclose(gains, np.array(joint) - linear_gain(pending, noise=2.0), rtol=0.05)


def test_the_pending_rows_own_gain_is_found_once(evaluations):
    acqf = acquisition(logistic(2), X_pending=rows(12, 2) / 2, incremental=True)
    first = acqf(X := rows(2, 2, seed=1) / 2)
    evaluations.clear()
    assert acqf(X) == first and len(evaluations) == 1


def test_a_prior_is_not_changed_by_being_cast():
    prior = {"w": D.LogNormal(torch.zeros(1), 0.5)}
    model = ParametricModel(ModelSpec(prior, lambda t, X: D.Normal(X @ t["w"].log(), 1.0)))
    assert close(information_gain(model, None, column(1, 2)), linear_gain(column(1, 2), sd=0.5))
    assert prior["w"].loc.dtype == torch.float32
