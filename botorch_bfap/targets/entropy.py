"""Entropies of a belief: about labels, and about continuous numbers."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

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

BINS, SPAN = 101, 5.0
STEP = 2 * SPAN / (BINS - 1)
BANDWIDTHS = (0.5, 0.3, 0.16, 0.08)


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
    regions, width = mean.shape
    if together and width > 1:
        parts = [
            (w.flatten(0, 1), (v[:, None] - mean.reshape(*w.shape[:2], 1, width)).flatten(0, 1))
            for w, v in belief.parts
        ]
        factor = cholesky(torch.stack([(c * w[..., None]).mT @ c for w, c in parts]).sum(0))
        whiten, scale = invert_lower(factor).mT, factor.diagonal(dim1=1, dim2=2)
        tables = [_scattered(w, c @ whiten) for w, c in parts]
        return scale.log() - _negentropy(*torch.stack(tables).sum(0))
    variance = mean.new_full((), 1e-24)
    for w, v in belief.parts:
        # About each group's own centre, so that a narrow region's variance does not cancel.
        centre = mean.reshape(*w.shape[:2], width)
        offset, c = centre - centre[:, :1], v - centre[:, :1]
        spread = w @ (c * c) - offset * (2 * w @ c - offset * w.sum(-1, keepdim=True))
        variance = variance + spread.flatten(0, 1).clamp_min(0)
    scale = variance.sqrt()
    tables = [
        _swept(w[0], v[0], mean, scale)
        if len(w) < regions
        else _scattered(w[:, 0], (v - mean[:, None]) / scale[:, None])
        for w, v in belief.parts
    ]
    return scale.log() - _negentropy(*torch.stack(tables).sum(0))


def _scattered(weights: Tensor, t: Tensor) -> Tensor:
    """Bin `P x n` weights and their squares linearly by `P x n x F` values: `2 x P x F x BINS`."""
    position = ((t.mT + SPAN) / STEP).clamp(0, BINS - 1)
    low = position.detach().long().clamp_max(BINS - 2)
    both = torch.stack([weights, weights * weights])[:, :, None]
    upper, low = both * (position - low), low.expand(2, -1, -1, -1)
    table = t.new_zeros(*low.shape[:-1], BINS)
    return table.scatter_add(-1, low, both - upper).scatter_add(-1, low + 1, upper)


def _swept(weights: Tensor, values: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """The same for `n x F` values that all regions share, by running sums in sorted order."""
    edges = mean[..., None] + scale[..., None] * (STEP * arange(BINS, mean) - SPAN)
    tables = []
    for column, own, width in zip(values.T, edges.unbind(1), STEP * scale.T):
        ordered, order = column.sort()
        below = torch.searchsorted(ordered.detach(), own.detach().contiguous())
        sorted_weights, each = pad(weights.index_select(1, order), (1, 0)), []
        for w in (sorted_weights, sorted_weights * sorted_weights):
            mass, moment = w.cumsum(-1), (w * pad(ordered, (1, 0))).cumsum(-1)
            # The second differences of the integrated distribution function are the bins.
            area = own * mass.gather(1, below) - moment.gather(1, below)
            levels = area.diff(dim=-1) / width[:, None]
            each.append(torch.cat([levels, mass[:, -1:]], -1) - pad(levels, (1, 0)))
        tables.append(torch.stack(each))
    return torch.stack(tables, 2).clamp_min(0)


def _negentropy(mass: Tensor, squares: Tensor) -> Tensor:
    """How far kernel densities beat N(0, 1) on standardised bins, at the best bandwidth.

    Half of each node's own kernel is left out, which cancels the noise of having few nodes.
    """
    kernels, peaks, normal = (table.to(mass) for table in _kernels())
    density = (mass @ kernels).unflatten(-1, peaks.shape)
    density = density - (squares / (mass + 1e-9))[..., None, :] * (peaks / 2)
    floor = squares.sum(-1)[..., None, None] / 2
    ratio = torch.addcmul(floor, density.clamp_min(0), 1 / normal)
    gains = (ratio.log() @ mass[..., None] - floor.log1p())[..., 0]
    gains = pad(gains, (1, 0))
    return (gains * (gains / 0.01).softmax(-1)).sum(-1)


@lru_cache
def _kernels() -> tuple[Tensor, Tensor, Tensor]:
    """`BINS x (H BINS)` kernels that leave N(0, 1) as it is, their diagonals, and its density."""
    with torch.inference_mode(False):
        t = torch.linspace(-SPAN, SPAN, BINS, dtype=torch.float64, device="cpu")
        h = t.new_tensor(BANDWIDTHS)[:, None]
        distance = (t - t[:, None, None] * (1 - h * h).sqrt()) / h
        kernels = (-(distance.square() + LOG_2PI) / 2).clamp_min(-60).exp() / h
        return kernels.flatten(1), kernels.diagonal(dim1=0, dim2=2), (-(t * t + LOG_2PI) / 2).exp()
