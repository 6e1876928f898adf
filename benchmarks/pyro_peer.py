"""Pyro's three estimators of posterior MI, given 200 times our time."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro.contrib.oed import eig
from torch import Tensor

from benchmarks.baselines import Guide
from benchmarks.draws import Stream
from benchmarks.measure import Rows, rmse, timed
from benchmarks.race import ours
from benchmarks.regressions import Logistic, regressions
from benchmarks.study import OURS, case, stream

ALLOWED = 200


class Current(dist.TorchDistribution):
    """The posterior after the observed data, which is the prior of Pyro's model."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = dist.constraints.real_vector

    def __init__(self, draws: Stream, batch_shape: torch.Size) -> None:
        self.draws = draws
        super().__init__(batch_shape, torch.Size([draws.posterior.dim]))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return self.draws.take(shape[:-1].numel()).reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.draws.posterior.log_density(value)


class Experiment:
    """One batch as a Pyro model, with a guide that starts from the least-squares fit."""

    def __init__(self, draws: Stream, X: Tensor) -> None:
        self.draws, self.X = draws, X
        # The model holds X itself: Pyro would copy a design for every sample.
        self.labels = self.model, torch.zeros(1), "y", "u"

    def model(self, design: Tensor) -> None:
        u = pyro.sample("u", Current(self.draws, design.shape[:-1]))
        if isinstance(self.draws.model, Logistic):
            pyro.sample("y", dist.Bernoulli(logits=u @ self.X.T).to_event(1))
        else:
            pyro.sample(
                "y", dist.Normal(u[..., :-1] @ self.X.T, (u[..., -1:] / 2).exp()).to_event(1)
            )

    def guide(self, start: Guide, outcomes: dict[str, Tensor], design: Tensor, *_: Any) -> None:
        # Inner samples repeat their outcome, whose summaries are needed once.
        y = outcomes["y"].reshape(-1, *outcomes["y"].shape[-2:])[0]
        learnt = {name: pyro.param(name, getattr(start, name)) for name in ("mean", "log_scale")}
        mean, log_scale = replace(start, **learnt)(self.draws.model.summaries(self.X, y))
        factor = pyro.param("factor", start.factor, constraint=dist.constraints.lower_cholesky)
        normal = dist.MultivariateNormal(mean, scale_tril=log_scale.exp()[..., None] * factor)
        pyro.sample("u", normal.expand(design.shape[:-1]))

    def _trained(self, estimator: Any, seconds: float, samples: Any, final: Any) -> Tensor:
        """Train for a fifth of the time, and evaluate for the rest."""
        start = time.perf_counter()
        pyro.clear_param_store()
        guide = partial(self.guide, Guide.fitted(self.draws, self.X, 4096))
        optimiser = pyro.optim.Adam({"lr": 0.001})  # type: ignore[attr-defined]
        run = partial(estimator, *self.labels, guide=guide, optim=optimiser)
        with torch.enable_grad():
            _mean_until(start + seconds / 5, partial(run, num_samples=samples, num_steps=5))
        return _mean_until(start + seconds, partial(run, num_samples=final, num_steps=0))

    def nmc(self, seconds: float) -> Tensor:
        start = time.perf_counter()
        rough, trial = timed(partial(eig.nmc_eig, *self.labels, N=128, M=256))
        # The bias is about exp(gain) / M and the variance 1 / N. This M makes their sum least.
        pairs = 128 * 256 * seconds / trial
        inner = max(8, round((4 * math.exp(2 * rough) * pairs) ** (1 / 3)))
        block = max(8, 2**21 // (inner * len(self.X)))
        return _mean_until(start + seconds, partial(eig.nmc_eig, *self.labels, N=block, M=inner))

    def vnmc(self, seconds: float) -> Tensor:
        return self._trained(eig.vnmc_eig, seconds, (256, 1), (512, 48))

    def posterior(self, seconds: float) -> Tensor:
        root = self.draws.posterior
        entropy = -root.weights @ root.log_density(root.u)
        return entropy - self._trained(partial(eig.posterior_eig, eig=False), seconds, 256, 4096)


def _mean_until(deadline: float, estimate: Callable[[], Tensor]) -> Tensor:
    values = [estimate().detach()]
    while time.perf_counter() < deadline:
        values.append(estimate().detach())
    return torch.stack(values).mean()


#: Each estimator with its number of batches. The closer the contest, the more it takes to judge.
ESTIMATORS = {
    "nmc_eig": (Experiment.nmc, 4),
    "vnmc_eig": (Experiment.vnmc, 16),
    "posterior_eig": (Experiment.posterior, 2),
}


def run(name: str, quick: bool) -> Rows:
    model, rows = regressions()[name], []
    for k in (16,) if quick else (8, 16, 32, 64):
        X, known = case(model, k, quick)
        results = {OURS: ours(model, "posterior", k, quick)}
        allowed = (1 if quick else ALLOWED) * results[OURS][1]
        for method, (estimator, count) in ESTIMATORS.items():
            cases = [Experiment(stream(model, method, quick), x) for x in X[:count].float()]
            with pyro.validation_enabled(False), torch.random.fork_rng():
                torch.manual_seed(k)
                values, times = zip(*(timed(partial(estimator, one, allowed)) for one in cases))
            error = rmse(torch.stack(values), known["posterior"][:count])
            results[method] = error, sum(times) / len(times)
        row = {"model": name, "objective": "posterior", "k": k}
        rows += [row | {"method": m, "error": e, "warm": s} for m, (e, s) in results.items()]
    return rows
