"""The beliefs that the pending outcomes may lead to, packed small enough to score a pool."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.noise import Stream, uniforms
from botorch_bfap.base.numerics import arange, cholesky, invert_lower, log_diagonal, moments, pick
from botorch_bfap.beliefs.root import FOLDS, Nodes, Root
from botorch_bfap.partition.gaussians import rule
from botorch_bfap.partition.listing import Listing
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.posteriors import Posteriors
from botorch_bfap.partition.regions import Average, Splitting, gather
from botorch_bfap.priors.chart import Theta

#: Posteriors this close to Gaussians, in nats on average, are replaced by them.
NEARLY_GAUSSIAN = 0.1


@dataclass(frozen=True)
class Beliefs:
    """G groups of n nodes, each weighed by S regions. Either G or S is 1."""

    theta: Theta  # each G x n x ...
    weights: Tensor  # G x S x n
    mass: Tensor  # G x S
    records: Tensor | None = None  # (G S) x k x ...: each region's pending outcome
    is_exact: bool = False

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
    def split(root: Root, splitting: Splitting, plan: Plan, size: int) -> "Beliefs":
        """Take the first regions of a partition, each with about `size` nodes of its own."""
        count = plan.coarse if root.is_finite else plan.pool_regions
        regions, shared = splitting.regions, root.shared(plan.shared, plan.seed)
        controls = regions.scores[:, :count, 1 : 1 + min(splitting.controls, count // 4)]
        average = Average.of(regions.weight[:, :count], regions.scores[:, :count, 0], controls)
        mass, records = average.weights[0], regions.records[0, :count]
        plain = splitting.stages[0].posteriors.shared
        if root.is_finite and plain is not None:
            return Beliefs.on(root, shared, plain, mass, records)
        summary = gather(splitting.stages, lambda part: _summary(part, shared))[:count]
        negentropy, mean, covariance = summary.split([1, root.dim, root.dim**2], -1)
        if average.mass[0] @ negentropy[:, 0] < NEARLY_GAUSSIAN * plan.strictness:
            z, weights = _gaussian_nodes(mean, covariance.unflatten(1, (root.dim, -1)), size, plan)
        else:
            z = _resampled(splitting, shared, max(64, 4 * size), plan.seed)[:count]
            weights = torch.full_like(z[..., 0], 1 / z.shape[1])
        return Beliefs(root.theta(z), weights[:, None], mass[:, None], records)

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
            found.append(Beliefs(theta, weights / total[..., None], mass / mass.sum()))
        return found


def _summary(posteriors: Posteriors, shared: Nodes) -> Tensor:
    """Each region's distance from a Gaussian, its mean and its flattened covariance."""
    weights, z = posteriors.points(shared)
    mean, covariance = moments(weights, z)
    entropy = (
        -posteriors.divergence
        - posteriors.mean(shared.log_density[:, None], lambda nodes: nodes.log_density[..., None])[
            :, 0
        ]
    )
    gaussian = log_diagonal(cholesky(covariance)) + z.shape[-1] * (1 + math.log(2 * math.pi)) / 2
    negentropy = (gaussian - entropy).abs().nan_to_num(10.0).clamp_max(10)
    return torch.cat([negentropy[:, None], mean, covariance.flatten(1)], -1)


def _gaussian_nodes(mean: Tensor, covariance: Tensor, size: int, plan: Plan) -> tuple[Tensor, ...]:
    """Nodes with exactly these moments."""
    turn = torch.arange(len(mean), device=mean.device)
    pairs = -(-size // 2)
    e, weights = rule(4 * pairs, plan.dim, plan.seed, turn, mean)
    e, weights = e[:, : 2 * pairs], weights[:, : 2 * pairs]
    weights = weights / weights.sum(-1, keepdim=True)
    e = e @ invert_lower(cholesky(moments(weights, e)[1])).mT
    return mean[:, None] + e @ cholesky(covariance).mT, weights


def _resampled(splitting: Splitting, shared: Nodes, size: int, seed: int) -> Tensor:
    """Equally weighted nodes for each region, from the stage with most say in it."""
    like = splitting.stages[0].share
    shift = uniforms(len(like), 1, seed, Stream.POOL, like)
    result, best = like.new_zeros(len(like), size, shared.z.shape[1]), torch.zeros_like(like)
    for stage in splitting.stages:
        weights, z = stage.posteriors.points(shared)
        chosen = pick(weights, (arange(size, like) + shift[stage.index]) / size)
        leads = stage.share > best[stage.index]
        index = stage.index[leads]
        result[index] = z.gather(1, chosen[..., None].expand(-1, -1, z.shape[2]))[leads]
        best[index] = stage.share[leads]
    return result
