"""One more row under each of a set of beliefs: the partition of a single outcome.

Axes: C candidates, J levels of a candidate's outcome, and G, S and n as in `Beliefs`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from botorch_bfap.base.noise import Stream, uniforms
from botorch_bfap.base.numerics import LOG_ZERO, arange, compact, ramp, safe_log
from botorch_bfap.beliefs.root import Root
from botorch_bfap.outcomes.compound import MethodLaw
from botorch_bfap.outcomes.continuous import NormalLaw
from botorch_bfap.outcomes.law import Law
from botorch_bfap.partition.batch import Batch
from botorch_bfap.partition.pending import Beliefs
from botorch_bfap.partition.posteriors import as_bits

MAX_LEVELS = 128
#: The floor on log probabilities. Probabilities have a floor too, so the product must stay small.
LOWEST = -200.0


def candidate_law(root: Root, beliefs: Beliefs, X: Tensor) -> tuple[Law, Tensor]:
    """The law of `C x d` rows, as `G x n x C`, and which rows are valid at every node."""
    flat = {name: value.flatten(0, 1)[None] for name, value in beliefs.theta.items()}
    law = root.law(flat, X[None])
    if isinstance(law, MethodLaw):
        return law.regrouped(len(beliefs.weights)), X.new_ones(len(X))
    ones = X.new_ones(law.parameters[0].shape[1])
    valid = sum(ones @ compact(p.detach()[0], -1) for p in law.parameters).isfinite().expand(len(X))  # type: ignore[union-attr]
    if not valid.all():
        law = law.map(lambda p: p.where(valid, 0.0))
    return law.regrouped(len(beliefs.weights)), valid


def is_drawn(traits: Law) -> bool:
    """Whether a step must draw its levels, as for a censored outcome or a user's own family."""
    return isinstance(traits, MethodLaw) and traits.has_strata


def can_step(root: Root, batch: Batch, *, has_pending: bool = False) -> bool:
    """Whether these are single rows whose outcome has levels, a grid or cheap draws.

    Draws are only accurate enough where many regions average over them.
    """
    traits = root.likelihood.traits(batch.X)
    draws = has_pending and is_drawn(traits) and not root.is_finite
    return batch.X.shape[1] == 1 and (traits.has_steps or draws)


def _stride(beliefs: Beliefs) -> int:
    """Which nodes draw levels: all of a few, whose moments are exact, or two dozen of many."""
    return max(1, beliefs.weights.shape[-1] // 24)


def grid_size(law: Law, beliefs: Beliefs, fineness: float = 1.0) -> int:
    """A group that serves one narrow region needs fewer points than one that serves the root."""
    if is_drawn(law):
        return 2 * beliefs.weights.shape[-1] // _stride(beliefs)
    return round((12 if len(beliefs.weights) > 1 else 40) * (0.6 + law.tail) * fineness)


@dataclass(frozen=True)
class Step:
    """The probability of each level at each node."""

    beliefs: Beliefs
    outcomes: Tensor  # J x G x 1 x C
    log_probability: Tensor  # J x G x n x C
    probability: Tensor  # J x G x n x C
    is_drawn: bool = False

    @staticmethod
    def of(law: Law, beliefs: Beliefs, fineness: float, seed: int = 0) -> "Step":
        if isinstance(law, MethodLaw):
            return Step._drawn(law, beliefs, seed)
        groups, _, rows = law.parameters[0].shape
        like = law.parameters[0]
        if (reach := law.reach()) is not None:
            # Every whole number near zero, and then steps of about one standard deviation.
            x = arange(min(MAX_LEVELS, int((5 * reach.max().clamp_max(1e6)) ** 0.5) + 9), like)
            x = x[:, None, None, None]
            bend = softplus(x - 5, beta=2)
            y, volume = x + 0.2 * bend**2, 1 + 0.4 * bend * torch.sigmoid(2 * (x - 5))
            beyond = x >= ((5 * reach.amax(0)).sqrt().floor() + 9)
            log_probability = (law.log_prob(y) + volume.log()).masked_fill(beyond, LOG_ZERO)
        elif (spread := law.spread()) is None:
            levels = law.levels(like.new_ones(1, rows))
            assert levels is not None
            y = arange(min(MAX_LEVELS, int(levels.max())), like)[:, None, None, None]
            log_probability = law.log_prob(y).masked_fill(y >= levels[:, None], LOG_ZERO)
        else:
            weights = beliefs.weights if groups > 1 else beliefs.mass[:, None] @ beliefs.weights
            weights = weights.to(like)
            centre = weights @ spread[0]
            scale = (weights @ ((spread[0] - centre).square() + spread[1])).sqrt()
            size = grid_size(law, beliefs, fineness)
            spacing = (7.0 if groups > 1 else 8.5) * fineness**0.2 / size
            x = law.tail * spacing * (arange(size, like) - (size - 1) / 2)[:, None, None, None]
            t = centre + scale * x.sinh() / law.tail
            y = law.link(t)
            log_volume = (scale * spacing * x.cosh()).log() + law.link.log_abs_det_jacobian(t, y)
            log_probability = law.log_prob(y) + log_volume
        log_probability = log_probability.nan_to_num(LOWEST, LOWEST, LOWEST).clamp_min(LOWEST)
        probability = as_bits(log_probability.clone()).exp2_()
        return Step(beliefs, y.expand(-1, groups, 1, rows), log_probability, probability)

    @staticmethod
    def _drawn(law: MethodLaw, beliefs: Beliefs, seed: int) -> "Step":
        """Importance sampling of the outcome, from nodes that each draw at opposite quantiles."""
        chosen = slice(None, None, _stride(beliefs))
        say = beliefs.weights[:, 0, chosen] / beliefs.weights[:, :, chosen].sum(-1)
        groups, size = say.shape
        u = uniforms(groups, size + 1, seed + 1, Stream.POOL, say)
        u = (u[:, 1:].argsort(-1) + u[:, :1]) / (2 * size)
        y, share = law.at(chosen).strata(torch.stack([u, 1 - u], -1))
        share = share * say[..., None, None]
        # All nodes have the same censoring limits, so each limit is one level.
        y = torch.cat([y[:, :, :2].flatten(1, 2), y[:, 0, 2:]], 1)
        share = torch.cat([share[:, :, :2].flatten(1, 2), share[:, :, 2:].sum(1)], 1)
        table = law.log_probs(y).permute(2, 0, 1, 3)
        table = (table - table.detach().amax(2, keepdim=True)).clamp_min(LOWEST)
        likelihood = as_bits(table.clone()).exp2_()
        volume = share.transpose(0, 1)[:, :, None] / (say[:, None] @ likelihood[:, :, chosen])
        outcomes = y.transpose(0, 1)[:, :, None]
        return Step(beliefs, outcomes, table + safe_log(volume), likelihood * volume, is_drawn=True)

    def average(self, table: Tensor, power: int = 1) -> Tensor:
        """Weigh a `... x G x n x C` table by each region's belief: `... x G x S x C`."""
        return self.beliefs.weights.to(table) ** power @ table

    def information(self, mass: Tensor) -> Tensor:
        """`G x S x C` information about theta, given the `J x G x S x C` mass of each level."""
        within = self.average((self.probability * self.log_probability).sum(0))
        return (within - (mass * safe_log(mass)).sum(0)) / mass.sum(0)

    def doubt(self, mass: Tensor) -> tuple[Tensor, Tensor]:
        """For each candidate, the mass that the levels miss, and how far to trust the step.

        A step is not trusted if its outcome would leave a region with few nodes that count.
        """
        regions = self.beliefs.mass.abs().to(mass).flatten()
        missed = regions @ (mass.sum(0) - 1).abs().flatten(0, 1)
        trust = torch.ones_like(missed)
        if not self.is_drawn:
            # Node by node, a grid that is too coarse cannot look right by luck.
            aliased = self.average((self.probability.sum(0) - 1).abs()).flatten(0, 1)
            trust = 1 - ramp(regions @ aliased, 0.012, 0.024)
        if not self.beliefs.is_exact:
            after = (self.average(self.probability.square(), 2) / mass.clamp_min(1e-15)).sum(0)
            loss = after - self.beliefs.weights.square().sum(-1, keepdim=True).to(mass)
            limit = 0.04 if len(self.beliefs.weights) > 1 else 0.015
            trust = trust * (1 - ramp(regions @ loss.flatten(0, 1), limit, 1.5 * limit))
        return missed * (not self.is_drawn), trust


def normal_information(law: NormalLaw, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
    """The same for Normal candidates, from moments, and the negentropy that went into it.

    The outcome's entropy is a Gaussian's less a term in its skew and kurtosis, which is accurate
    only while it is small. Unlike a grid, this holds however sharp the outcome is.
    """
    loc, log_scale = law.parameters
    weights = beliefs.weights
    log_scale = compact(log_scale, -1)
    offset, noise = loc - weights @ loc, (2 * log_scale).exp()
    squared, mean_noise = offset * offset, weights @ noise
    spread, excess = weights @ squared, noise - mean_noise
    third = weights @ (offset * torch.add(squared, excess, alpha=3))
    fourth = weights @ (squared * torch.add(squared, excess, alpha=6)) - 3 * spread.square()
    fourth = fourth + 3 * weights @ excess.square()
    if beliefs.standard is not None:
        # What is linear in a Gaussian has no kurtosis, whatever its few nodes show.
        linear = (beliefs.standard @ ((beliefs.standard.mT * weights) @ offset)).square()
        fourth = fourth - weights @ (linear * linear) + 3 * (weights @ linear).square()
    variance = spread + mean_noise
    skew = third.square() / variance**3
    kurtosis = fourth / variance.square()
    damping = 1 + kurtosis.clamp_min(-0.9)
    negentropy = skew / 12 + (kurtosis - 1.5 * skew).square() / (48 * damping)
    gains = (variance.log() / 2 - weights @ log_scale - negentropy)[:, 0]
    return beliefs.mass[:, 0] @ gains, beliefs.mass[:, 0].abs() @ negentropy[:, 0]
