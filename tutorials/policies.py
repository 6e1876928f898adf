"""Policies to compare with `botorch_bfap.design.simulate` and `replay`.

A policy maps the trial so far to the next round's counts, or to None to stop. Settings are
keywords, to be fixed with `functools.partial`.
"""

import numpy as np
import torch
from torch import Tensor

from botorch_bfap import ModelSpec, ParametricModel, Target, qBFAPInformationGain
from botorch_bfap.design import Safety, Trial, allocate, safe_doses

COHORT = 3


def all_on(trial: Trial, arm: int | Tensor, size: int) -> Tensor:
    return size * (torch.arange(len(trial.arms)) == arm)


def within_stock(trial: Trial, weights: Tensor, size: int) -> Tensor:
    """Deal out subjects in proportion to the weights, passing over arms whose log has run out."""
    seats = torch.arange(size)
    claims = (weights[:, None] + 1e-9) / (seats + 0.5)
    claims = claims.masked_fill(seats >= trial.remaining[:, None], 0).flatten().topk(size)
    return (claims.indices[claims.values > 0] // size).bincount(minlength=len(weights))


# Conversion rates by arm


def equal(trial: Trial, *, size: int) -> Tensor:
    return within_stock(trial, torch.ones(len(trial.arms)), size)


def random(trial: Trial, *, size: int) -> Tensor:
    """Each subject goes to an arm at random, among the outcomes that are left."""
    if trial.remaining.isinf().all():
        return torch.from_numpy(
            trial.rng.multinomial(size, [1 / len(trial.arms)] * len(trial.arms))
        )
    stock = trial.remaining.long().numpy()
    return torch.from_numpy(trial.rng.multivariate_hypergeometric(stock, min(size, stock.sum())))


def beta_posterior(trial: Trial, prior: tuple[float, float]) -> tuple[Tensor, Tensor]:
    return prior[0] + trial.totals, prior[1] + trial.subjects - trial.totals


def thompson(trial: Trial, *, size: int, prior: tuple[float, float]) -> Tensor:
    """Each arm gets traffic in proportion to the probability that it is the best."""
    draws = trial.rng.beta(*beta_posterior(trial, prior), (4096, len(trial.arms)))
    wins = np.bincount(draws.argmax(1), minlength=len(trial.arms))
    return within_stock(trial, torch.from_numpy(wins).double(), size)


def ucb(trial: Trial, *, size: int, prior: tuple[float, float], steps: int = 20) -> Tensor:
    """The highest mean plus two standard deviations, which shrink as the round is dealt out."""
    hits, misses = beta_posterior(trial, prior)
    mean, counts = hits / (hits + misses), torch.zeros_like(trial.subjects)
    for part in np.diff(np.linspace(0, size, steps + 1).round().astype(int)):
        left = trial.remaining - counts
        bound = mean + 2 * (mean * (1 - mean) / (hits + misses + counts + 1)).sqrt()
        arm = bound.masked_fill(left == 0, -1).argmax()
        counts[arm] += int(min(part, left[arm]))
    return counts


def most_informative(
    trial: Trial, *, size: int, spec: ModelSpec, target: Target | None, budget: int = 256
) -> Tensor | None:
    stock = trial.remaining.clamp_max(size)
    if not stock.any():
        return None
    total, model = min(size, int(stock.sum())), trial.fit(spec)
    return allocate(model, trial.arms, total, target=target, maximum=stock, budget=budget).counts


# Dose escalation, in cohorts of three. The arms are doses in rising order.


def three_plus_three(trial: Trial) -> Tensor | None:
    """Go up after 0 of 3 or 1 of 6. After two toxicities go down, and end with six at the MTD."""
    if not len(trial.history):
        return all_on(trial, 0, COHORT)
    dose, top = int(trial.history[-1].argmax()), _below_toxic(trial)
    passed = trial.totals[dose] == 0 or trial.subjects[dose] == 2 * COHORT
    dose = min(top, dose + int(passed))
    return None if dose < 0 or trial.subjects[dose] == 2 * COHORT else all_on(trial, dose, COHORT)


def three_plus_three_choice(trial: Trial) -> int | None:
    """The highest dose given that is below every dose with two toxicities."""
    dose = min(_below_toxic(trial), int(trial.subjects.nonzero().max()))
    return None if dose < 0 else dose


def _below_toxic(trial: Trial) -> int:
    return int((trial.totals < 2).cumprod(0).sum()) - 1


def crm(trial: Trial, *, spec: ModelSpec, goal: float, risk: float) -> Tensor | None:
    """The continual reassessment method: treat at the current estimate of the MTD."""
    dose = model_choice(trial, spec=spec, goal=goal, risk=risk)
    return None if dose is None else all_on(trial, dose, COHORT)


def model_choice(trial: Trial, *, spec: ModelSpec, goal: float, risk: float) -> int | None:
    """The safe dose whose mean toxicity is nearest to the goal."""
    model, safety = _screened(trial, spec, risk)
    if safety.no_safe_dose:
        return None
    toxicity = model.summary(lambda theta: spec.likelihood(theta, trial.arms).mean).mean
    return int((toxicity - goal).abs().masked_fill(~safety.allowed, torch.inf).argmin())


def most_informative_dose(
    trial: Trial, *, spec: ModelSpec, target: Target | None, risk: float
) -> Tensor | None:
    model, safety = _screened(trial, spec, risk)
    if safety.no_safe_dose:
        return None
    (safe,) = safety.allowed.nonzero(as_tuple=True)
    gains = qBFAPInformationGain(model, target=target)(trial.arms[safe, None], counts=COHORT)
    return all_on(trial, safe[gains.argmax()], COHORT)


def _screened(trial: Trial, spec: ModelSpec, risk: float) -> tuple[ParametricModel, Safety]:
    model = trial.fit(spec)
    return model, safe_doses(model, trial.arms, given=trial.X, risk=risk)
