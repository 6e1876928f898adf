"""Nodes that follow a thin, curved posterior, where no Gaussian fits.

A batch that measures some directions precisely and leaves others open has such a posterior. The
open directions are sampled first. Each node then finds the ridge in the stiff directions and is
spread across it by the curvature there. The map is triangular, so its Jacobian comes for free.
"""

import math

import torch
from torch import Tensor

from botorch_bfap.base.numerics import log_diagonal, moments
from botorch_bfap.partition.batch import Outcomes
from botorch_bfap.partition.gaussians import Gaussians, climb, widening
from botorch_bfap.partition.posteriors import LocalNodes, Posteriors

#: A direction is stiff when its precision is this many times the root's.
STIFF = 30.0


def is_thin(gaussians: Gaussians) -> Tensor:
    sizes = torch.linalg.eigvalsh(gaussians.precision.detach())
    return (sizes[:, -1] > 5 * STIFF) & (sizes[:, 0] < STIFF) & (sizes[:, -1] > 50 * sizes[:, 0])


def follow(
    outcomes: Outcomes, gaussians: Gaussians, source: Tensor, e: Tensor, weights: Tensor
) -> tuple[Posteriors, Tensor]:
    """Return posteriors on the nodes of a rule, and the weight of each source among them.

    The first half of the rule scouts how far the ridge runs.
    """
    sizes, axes = torch.linalg.eigh(gaussians.precision.detach())
    stiff = (sizes > STIFF).to(sizes)
    open_pairs = (1 - stiff)[:, :, None] * (1 - stiff)[:, None]
    centre = (gaussians.mean[:, None] @ axes)[:, 0]
    guess = axes.mT @ gaussians.covariance @ axes
    half = e.shape[1] // 2

    def place(mean: Tensor, covariance: Tensor, rule: tuple[Tensor, Tensor]) -> tuple:
        marginal = Gaussians.from_covariance(mean, covariance * open_pairs + stiff.diag_embed())
        return _spread(outcomes, axes, stiff, marginal, source, *rule)

    scouts, doubt = place(centre, 1.3 * guess, (e[:, :half], 2 * weights[:, :half]))
    found = torch.cat([scouts.local * (1 - doubt[:, None]), doubt[:, None]], 1)
    mean, covariance = moments(found, torch.cat([scouts.nodes.z, source[:, None]], 1) @ axes)
    trust = 1 / (1 + 2 * (source.shape[1] + 1) * found.square().sum(-1, keepdim=True))
    shift = (mean - centre)[..., None]
    covariance = torch.lerp(guess + shift @ shift.mT, covariance, trust[..., None])
    return place(torch.lerp(centre, mean, trust), 1.1 * covariance, (e, weights))


def _spread(
    outcomes: Outcomes,
    axes: Tensor,
    stiff: Tensor,
    marginal: Gaussians,
    source: Tensor,
    e: Tensor,
    weights: Tensor,
) -> tuple[Posteriors, Tensor]:
    """`marginal` is in the coordinates of `axes`, with unit variance in the stiff ones."""
    regions, size, dim = e.shape
    across, own = stiff[:, None], source[:, None] @ axes
    starts = torch.cat([marginal.place(e * (1 - across)), own], 1) @ axes.mT
    each = outcomes.take(torch.arange(regions, device=e.device), size + 1)
    free = (axes * across).repeat_interleave(size + 1, 0)
    ridge = climb(each, starts.flatten(0, 1), 4, axes=free)
    factor = ridge.factor.unflatten(0, (regions, -1))
    crest = ridge.mean.unflatten(0, (regions, -1))
    offset = torch.linalg.solve_triangular(factor[:, :-1].mT, (e * across)[..., None], upper=True)
    z = torch.cat([crest[:, :-1] + offset[..., 0] @ axes.mT, source[:, None]], 1)
    log_peak = marginal.log_peak + log_diagonal(factor)
    log_volume = weights.log() + e.square().sum(-1) / 2 - log_peak[:, :-1]
    nodes, source_height = LocalNodes.at(outcomes, z, log_volume)
    log_weights = nodes.height + log_volume
    log_evidence = log_weights.logsumexp(-1)

    along = marginal.distance(torch.lerp(own, marginal.mean[:, None], across))[:, 0]
    gap = ((source[:, None] - crest[:, -1:]) @ axes * across) @ factor[:, -1]
    distance = (along + gap.square().sum((1, 2)) / 2) / widening(dim) ** 2
    frequency = log_peak[:, -1] - distance + math.log(size / widening(dim) ** dim)
    posteriors = Posteriors(log_evidence, local=log_weights.softmax(-1), nodes=nodes)
    return posteriors, torch.sigmoid(source_height - frequency - log_evidence)
