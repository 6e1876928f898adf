"""The mean of a gain over regions, with control variates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.numerics import eye


@dataclass(frozen=True)
class Average:
    """A mean over regions, less what controls of known mean zero explain."""

    value: Tensor  # B
    mass: Tensor  # B x R, summing to one
    weights: Tensor  # B x R: the masses, adjusted so that the controls average to zero
    noise: Tensor  # B x R: each region's share of the error. The squares sum to the variance.

    @staticmethod
    def of(mass: Tensor, gain: Tensor, controls: Tensor) -> "Average":
        mass = mass / mass.sum(-1, keepdim=True)
        gain, controls = gain.where(mass > 0, 0.0), controls.where(mass[..., None] > 0, 0.0)
        mean = mass[:, None] @ controls
        centred = controls - mean
        scale = (mass[:, None] @ centred.square() + 1e-26).rsqrt()
        centred, mean = centred * scale, mean * scale
        weighted = (centred * mass[..., None]).mT
        gram = weighted @ centred + 1e-3 * eye(controls.shape[-1], mass)
        projection = torch.linalg.solve_ex(gram, weighted)[0]
        weights = mass - (mean @ projection)[:, 0]
        leverage = mass + (centred * projection.mT).sum(-1)
        residual = gain - (mass * gain).sum(-1, keepdim=True)
        residual = residual - (centred @ (projection @ residual[..., None]))[..., 0]
        noise = weights * residual / (1 - leverage).clamp_min(0.1)
        return Average((weights * gain).sum(-1), mass, weights, noise)
