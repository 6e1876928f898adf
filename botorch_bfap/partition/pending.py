"""The beliefs that the pending outcomes may lead to, packed small enough to score a pool."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.noise import Stream, uniforms
from botorch_bfap.base.numerics import (
    arange,
    cholesky,
    invert_lower,
    log_diagonal,
    moments,
    pick,
    squared_length,
)
from botorch_bfap.beliefs.root import FOLDS, Nodes, Root
from botorch_bfap.partition.average import Average
from botorch_bfap.partition.batch import Outcomes
from botorch_bfap.partition.gaussians import height, rule
from botorch_bfap.partition.ledger import gather
from botorch_bfap.partition.listing import Listing
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.posteriors import Posteriors
from botorch_bfap.partition.splitting import Splitting
from botorch_bfap.priors.chart import Theta

#: Within this many nats of a Gaussian, a posterior's skew does not show in a gain.
SHAPELESS = 0.015


@dataclass(frozen=True)
class Beliefs:
    """G groups of n nodes, each weighed by S regions. Either G or S is 1."""

    theta: Theta  # each G x n x ...
    weights: Tensor  # G x S x n
    mass: Tensor  # G x S
    records: Tensor | None = None  # (G S) x k x ...: each region's pending outcome
    is_exact: bool = False
    standard: Tensor | None = None  # G x n x d: where the beliefs are Gaussian, whitened nodes

    @staticmethod
    def on(
        root: Root, shared: Nodes, weights: Tensor, mass: Tensor, records: Tensor | None = None
    ) -> "Beliefs":
        theta = {name: value[None] for name, value in shared.theta.items()}
        return Beliefs(theta, weights[None], mass[None], records, root.is_finite)

    @staticmethod
    def listed(root: Root, shared: Nodes, listing: Listing) -> "Beliefs":
        assert listing.posteriors.shared is not None
        weights, mass = listing.posteriors.shared, listing.mass[0]
        return Beliefs.on(root, shared, weights, mass, listing.records[0])

    @staticmethod
    def split(
        root: Root, splitting: Splitting, plan: Plan, count: int, size: int, slack: float
    ) -> "Beliefs":
        """Take `count` regions of a partition, each with about `size` nodes of its own.

        Posteriors within `slack` nats of Gaussians get a few nodes with their exact moments.
        """
        regions, shared = splitting.regions, root.shared(plan.shared, plan.seed)

        def first(count: int) -> tuple[Tensor, Tensor]:
            count = min(count, len(splitting.stages[0].index))
            gain, controls = regions.scores[:, :count, 0], regions.scores[:, :count, 1:]
            controls = controls[..., : min(splitting.controls, count // 4)]
            mass = Average.of(regions.weight[:, :count], gain, controls).weights[0]
            return mass, regions.records[0, :count]

        plain = splitting.stages[0].posteriors.shared
        if root.is_finite and plain is not None:
            return Beliefs.on(root, shared, plain, *first(plan.coarse))
        mass, records = first(count)
        summary = gather(splitting.stages, lambda part: _summary(part, shared))[: len(mass)]
        negentropy, mean, covariance = summary.split([1, root.dim, root.dim**2], -1)
        distance = mass.abs() @ negentropy[:, 0]
        if not distance < slack * plan.strictness:
            z = _resampled(splitting, shared, max(64, 4 * size), plan.seed)[: len(mass)]
            weights = torch.full_like(z[:, None, :, 0], 1 / z.shape[1])
            return Beliefs(root.theta(z), weights, mass[:, None], records)
        colour = cholesky(covariance.unflatten(1, (root.dim, -1))).mT
        e, weights = _standard_nodes(len(mass), size, plan, mean)
        if is_skewed := bool(distance > SHAPELESS * plan.strictness):
            level = height(
                Outcomes(root, splitting.batch, records[None]), mean[:, None] + e @ colour
            )
            e, weights = _reshaped(e, weights, level + squared_length(e) / 2)
        theta, standard = root.theta(mean[:, None] + e @ colour), None if is_skewed else e
        return Beliefs(theta, weights[:, None], mass[:, None], records, standard=standard)

    def replicates(self) -> list["Beliefs"]:
        """Smaller, independent versions, whose spread gives an error."""
        groups, _, size = self.weights.shape
        if self.is_exact or 1 < groups < FOLDS:
            return [self] * FOLDS
        found = []
        for fold in range(FOLDS):
            part = lambda n, fold=fold: slice(fold * n // FOLDS, (fold + 1) * n // FOLDS)
            index = (part(groups), slice(None)) if groups > 1 else (slice(None), part(size))
            weights = self.weights[index[0], :, index[1]] + 1e-30
            total = weights.sum(-1)
            mass = self.mass[index[0]] * total
            theta = {name: value[index] for name, value in self.theta.items()}
            standard = None if self.standard is None else self.standard[index]
            found.append(
                Beliefs(theta, weights / total[..., None], mass / mass.sum(), standard=standard)
            )
        return found


def _summary(posteriors: Posteriors, shared: Nodes) -> Tensor:
    """Each region's distance from a Gaussian, its mean and its flattened covariance."""
    weights, z, log_density = posteriors.points(shared)
    mean, covariance = moments(weights, z)
    entropy = -posteriors.divergence - (weights * log_density.clamp_min(-1e3)).sum(-1)
    gaussian = log_diagonal(cholesky(covariance)) + z.shape[-1] * (1 + math.log(2 * math.pi)) / 2
    negentropy = (gaussian - entropy).abs().nan_to_num(10.0).clamp_max(10)
    return torch.cat([negentropy[:, None], mean, covariance.flatten(1)], -1)


def _standard_nodes(groups: int, size: int, plan: Plan, like: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted nodes with exactly the mean and covariance of N(0, I)."""
    turn, size = torch.arange(groups, device=like.device), 2 * -(-size // 2)
    e, weights = (part[:, :size] for part in rule(2 * size, plan.dim, plan.seed, turn, like))
    weights = weights / weights.sum(-1, keepdim=True)
    return e @ invert_lower(cholesky(moments(weights, e)[1])).mT, weights


def _reshaped(e: Tensor, weights: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Give standard nodes a posterior's skew, by its ratio to the Gaussian, but keep moments."""
    log_ratio = (log_ratio - log_ratio.median(-1, keepdim=True).values).clamp(-3, 3)
    weights = (weights.log() + log_ratio).softmax(-1)
    centre, spread = moments(weights, e)
    return (e - centre[:, None]) @ invert_lower(cholesky(spread)).mT, weights


def _resampled(splitting: Splitting, shared: Nodes, size: int, seed: int) -> Tensor:
    """Equally weighted nodes for each region, from the stage with most say in it."""
    like = splitting.stages[0].share
    shift = uniforms(len(like), 1, seed, Stream.POOL, like)
    result, best = like.new_zeros(len(like), size, shared.z.shape[1]), torch.zeros_like(like)
    for stage in splitting.stages:
        weights, z, _ = stage.posteriors.points(shared)
        chosen = pick(weights, (arange(size, like) + shift[stage.index]) / size)
        leads = stage.share > best[stage.index]
        index = stage.index[leads]
        result[index] = z.gather(1, chosen[..., None].expand(-1, -1, z.shape[2]))[leads]
        best[index] = stage.share[leads]
    return result
