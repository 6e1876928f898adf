"""Entropies of a belief: about labels, and about continuous numbers."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from botorch_bfap.base.noise import normal_scores
from botorch_bfap.base.numerics import (
    LOG_2PI,
    arange,
    cholesky,
    invert_lower,
    quantiles,
    safe_log,
)
from botorch_bfap.priors.chart import Theta
from botorch_bfap.targets.target import Belief, Lens

BINS, SPAN = 161, 5.0
BANDWIDTHS = (0.5, 0.3, 0.17, 0.08)
OWN, SOFT = 0.5, 0.01


def label_lens(
    read: Callable[[Theta], Tensor],
    before: Tensor,
    weights: Tensor,
    accuracy: tuple[float, float],
    detail: int,
) -> Lens:
    """MI about labels. `read` gives the F probabilities of their values, `before` their means.

    Several labels may lie side by side: `weights` then holds each label's weight, F times over.
    """
    rarity = weights / (before + 1e-3)
    log_before = safe_log(before).clamp_min(-30)
    slope = weights * log_before

    def score(belief: Belief) -> Tensor:
        after = belief.mean()
        return (after * safe_log(after)) @ weights

    def controls(p: Tensor) -> Tensor:
        return torch.stack([p @ slope, (p * p) @ rarity, (p * p) @ weights], -1)

    return Lens(read, score, controls, accuracy, detail, finer=8 if len(before) < 256 else 2)


def continuous_lens(
    read: Callable[[Theta], Tensor], values: Tensor, mass: Tensor, weights: Tensor | None = None
) -> Lens:
    """MI about F continuous numbers together or, given `weights`, the weighted sum for each.

    `values` and `mass` describe the root. MI ignores monotone maps, so each number is first made
    a standard normal under the root.
    """
    to_normal = _normaliser(values, mass)

    def score(belief: Belief) -> Tensor:
        entropies = _entropies(belief, together=weights is None)
        return -(entropies.sum(-1) if weights is None else entropies @ weights)

    def controls(v: Tensor) -> Tensor:
        share = v.new_ones(v.shape[-1]) if weights is None else weights
        return torch.stack([v.square() @ share, v @ share], -1)

    read_normal = lambda theta: to_normal(read(theta))
    return Lens(read_normal, score, controls, detail=4, is_cheap=False, slack=0.01)


def _normaliser(values: Tensor, mass: Tensor) -> Callable[[Tensor], Tensor]:
    """A piecewise linear map from each of F columns to normal scores."""
    grid = (arange(49, values) - 24) / 8
    knots = quantiles(values, mass, torch.special.ndtr(grid).expand(values.shape[1], -1))
    gaps = knots.diff(dim=-1)
    # Equal knots mark an atom. Its nodes are spread evenly over its share of the normal.
    has_atoms = bool((gaps == 0).any())
    gaps = gaps.maximum(1e-12 * gaps.amax(-1, keepdim=True) + 1e-300)

    def to_normal(v: Tensor) -> Tensor:
        flat = v.reshape(-1, v.shape[-1]).T.contiguous()
        above = torch.searchsorted(knots, flat.detach())
        knot = (above - 1).clamp(0, len(grid) - 2)
        steps = knot + (flat - knots.gather(1, knot)) / gaps.gather(1, knot)
        # Past the knots, a heavy tail must not run away with the variance.
        inside = steps.clamp(0, len(grid) - 1)
        scores = grid[0] + (inside + 2 * torch.asinh((steps - inside) / 2)) / 8
        if has_atoms:
            beyond = torch.searchsorted(knots, flat.detach(), right=True)
            edges = torch.special.ndtr(grid[0] + (torch.stack([above, beyond]) - 0.5) / 8).to(v)
            turn = (arange(v.shape[-2], v) * (5**0.5 - 1) / 2 + 0.5).frac()
            spread = normal_scores(torch.lerp(*edges, turn.expand(v.shape[:-1]).flatten()))
            scores = spread.where(beyond > above + 1, scores)
        return scores.T.reshape(v.shape)

    return to_normal


def _entropies(belief: Belief, together: bool) -> Tensor:
    """`P x F` differential entropies: the matching Gaussian's, less the shape's negentropy.

    Together, they are the entropies of successive residuals, and sum to the joint entropy.
    """
    mean = belief.mean()
    width = mean.shape[-1]
    centred = [
        (w, v[:, None] - mean.reshape(*w.shape[:2], 1, width)) for w, v in belief.parts
    ]  # G x S x n, and G x S x n x F
    if together and width > 1:
        covariance = sum(((c * w[..., None]).mT @ c).flatten(0, 1) for w, c in centred)
        factor = cholesky(covariance)  # type: ignore[arg-type]
        whiten, log_scale = invert_lower(factor).mT, factor.diagonal(dim1=1, dim2=2).log()
        standard = [(w, c @ whiten.unflatten(0, w.shape[:2])) for w, c in centred]
    else:
        variance = sum((w[..., None, :] @ c.square()).flatten(0, 2) for w, c in centred)
        log_scale = safe_log(variance + 1e-30) / 2  # type: ignore[arg-type]
        shrink = (-log_scale).exp()
        standard = [(w, c * shrink.reshape(*w.shape[:2], 1, width)) for w, c in centred]
    return log_scale - _negentropy(standard, len(mean), width)


def _negentropy(standard: list[tuple[Tensor, Tensor]], regions: int, width: int) -> Tensor:
    """How far kernel densities beat N(0, 1) on standardised values, at the best bandwidth.

    Each node's own kernel is partly left out, which cancels the noise of few nodes.
    """
    like = standard[0][1]
    mass, own = like.new_zeros(2, regions, BINS, width)
    for weights, t in standard:
        position = (t.flatten(0, 1) * ((BINS - 1) / (2 * SPAN)) + (BINS - 1) / 2).clamp(0, BINS - 1)
        low = position.detach().long().clamp_max(BINS - 2)
        w = weights.flatten(0, 1)[..., None]
        upper = w * (position - low)
        lower = w - upper
        mass = mass.scatter_add(1, low, lower).scatter_add(1, low + 1, upper)
        own = own.scatter_add(1, low, lower * w).scatter_add(1, low + 1, upper * w)
    mass, own = mass.mT, own.mT
    kernels, normal = (table.to(like) for table in _kernels())
    typical = own / (mass + 1e-12)
    density = mass[None] @ kernels[:, None]
    density = density - OWN * typical * kernels.diagonal(dim1=1, dim2=2)[:, None, None]
    floor = own.sum(-1, keepdim=True) * 0.5
    ratio = (density.clamp_min(0) / normal + floor) / (1 + floor)
    gains = (mass * ratio.log()).sum(-1)
    gains = torch.cat([torch.zeros_like(gains[:1]), gains])
    return (gains * (gains / SOFT).softmax(0)).sum(0)


@lru_cache
def _kernels() -> tuple[Tensor, Tensor]:
    """`H x BINS x BINS` kernels that leave N(0, 1) as it is, and its density on the bins."""
    with torch.inference_mode(False):
        t = torch.linspace(-SPAN, SPAN, BINS, dtype=torch.float64, device="cpu")
        h = t.new_tensor(BANDWIDTHS)[:, None, None]
        distance = (t - t[:, None] * (1 - h * h).sqrt()) / h
        kernels = (-(distance.square() + LOG_2PI) / 2).clamp_min(-60).exp() / h
        return kernels, (-(t * t + LOG_2PI) / 2).exp()
