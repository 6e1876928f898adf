"""The mean of a gain over regions, with control variates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.numerics import eye, ramp


@dataclass(frozen=True)
class Average:
    """A mean over regions, less what controls of known mean zero explain."""

    value: Tensor  # B
    mass: Tensor  # B x R, summing to one
    weights: Tensor  # B x R: the masses, adjusted so that the controls average to zero
    noise: Tensor  # B x R: each region's share of the error. The squares sum to the variance.
    #: B, from 0 to 1: how surely the regions have missed a kind of outcome.
    gap: Tensor

    @staticmethod
    def of(mass: Tensor, gain: Tensor, controls: Tensor) -> "Average":
        """Masses and gains are `B x R`, and controls are `B x R x c`."""
        mass = mass / mass.sum(-1, keepdim=True)
        gain, controls = gain.where(mass > 0, 0.0), controls.where(mass[..., None] > 0, 0.0)
        mean = mass[:, None] @ controls
        centred = controls - mean
        scale = (mass[:, None] @ centred.square() + 1e-22).rsqrt()
        centred, mean = centred * scale, mean * scale
        weighted = (centred * mass[..., None]).mT
        gram = weighted @ centred + 1e-3 * eye(controls.shape[-1], mass)
        solved = torch.linalg.solve_ex(gram, torch.cat([weighted, mean.mT], -1))[0]
        projection = solved[..., :-1]
        # Zero lies far outside the controls' range if rare outcomes are missing. Reaching it by
        # regression would be a wild extrapolation.
        gap = ramp((mean @ solved[..., -1:])[:, 0], 2.0, 6.0)
        weights = mass - (1 - gap) * (mean @ projection)[:, 0]
        leverage = mass + (centred * projection.mT).sum(-1)
        residual = gain - (mass * gain).sum(-1, keepdim=True)
        residual = residual - (1 - gap) * (centred @ (projection @ residual[..., None]))[..., 0]
        noise = weights * residual / (1 - (1 - gap) * leverage).clamp_min(0.1)
        return Average((weights * gain).sum(-1), mass, weights, noise, gap[:, 0])
