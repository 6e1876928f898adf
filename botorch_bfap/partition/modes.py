"""Look among the shared nodes for modes that a region's Gaussians have missed."""

import torch
from torch import Tensor

from botorch_bfap.partition.gaussians import height
from botorch_bfap.partition.pooling import Pool


def suspects(pool: Pool) -> tuple[Tensor, Tensor]:
    """`P x N` scores of the shared nodes, and whether each region's best is a suspect.

    A suspect fits the outcome about as well as any node, though the Gaussians say it should not.
    """
    assert pool.rarity is not None
    first, shared, like = pool.components[0], pool.shared, pool.rarity
    summit = pool.weighed[0].log_evidence[:, None] + first.gaussians.log_peak
    level = (pool.table - summit).to(like).add_(shared.log_density.to(like))
    # How far a node stands above 30% of the fall that the Gaussians predict for it.
    share = 0.3 * first.width**2
    margin = torch.add(level, like, alpha=share).sub_(share * shared.terms[1].to(like))
    margin = margin.add_((share * first.peak - 3).to(like)).clamp_max_(0)
    scores = torch.add(level, margin, alpha=1e6, out=margin)
    return scores, scores.amax(-1) > 6 * level.amax(-1).clamp_max(0) - 4


def lies_beyond_valley(pool: Pool, rows: Tensor, start: Tensor) -> Tensor:
    """Whether the posterior dips on the way from each start to the nearest Gaussian."""
    gaussians = [component.gaussians[rows] for component in pool.components]
    nearest = torch.stack([each.distance(start[:, None])[:, 0] for each in gaussians]).argmin(0)
    own = torch.arange(len(rows), device=rows.device)
    mode = torch.stack([each.mean for each in gaussians])[nearest, own]
    way = start.new_tensor([0.0, 0.15, 0.3, 0.5, 0.7])[:, None]
    along = height(pool.outcomes.take(rows), torch.lerp(start[:, None], mode[:, None], way))
    return (along.cummax(-1).values - along).amax(-1) > 1
