"""The gain under one Gaussian member, exactly. Axes are those of `process`.

Outcomes are scaled to have unit noise, so that their covariance is I + A. Then

    I(f; y) = log det(I + A) / 2,        I(y*; y) = -log det(I - R R') / 2,

where R is the correlation between the outcomes and the target y*, both whitened.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.numerics import cholesky, eye, invert_lower
from botorch_bfap.gp.process import Moments


@dataclass(frozen=True)
class Targets:
    """T groups of s values to be predicted. The gain is the weighted sum over the groups."""

    mean: Tensor  # S x T x s
    covariance: Tensor  # S x T x s x s
    weights: Tensor  # T

    @staticmethod
    def of(moments: Moments, weights: Tensor, latent: bool) -> "Targets":
        """From the moments of each group, as a batch."""
        # Latent values may repeat each other, or be certain given the member.
        variance = moments.covariance.diagonal(dim1=-2, dim2=-1)
        scale = variance.amax(0) + moments.mean.var(0, correction=0)
        floor = scale * torch.finfo(scale.dtype).eps ** 0.7 + torch.finfo(scale.dtype).tiny ** 0.5
        noise = floor.diag_embed() if latent else moments.noise
        return Targets(moments.mean, moments.covariance + noise, weights)

    def given(self, loadings: Tensor) -> "Targets":
        """What remains after outcomes whose innovations have `S x k x Ts` loadings."""
        explained = loadings.unflatten(-1, self.mean.shape[1:]).movedim(1, -1)
        return Targets(self.mean, self.covariance - explained @ explained.mT, self.weights)


@dataclass(frozen=True)
class ClosedForm:
    """The pending rows and the targets, factorised once."""

    #: S x p x p: turns covariances with the pending values into loadings on their innovations.
    to_loadings: Tensor
    #: S x p x Ts: the targets' loadings on those innovations.
    loadings: Tensor
    targets: Targets | None
    #: S x T x s x s: whitens what the pending outcomes leave of each target.
    whiten: Tensor | None

    @staticmethod
    def of(to_loadings: Tensor, cross: Tensor, targets: Targets | None) -> "ClosedForm":
        loadings = to_loadings @ cross
        whiten = invert_lower(cholesky(targets.given(loadings).covariance)) if targets else None
        return ClosedForm(to_loadings, loadings, targets, whiten)

    @staticmethod
    def before(targets: Targets | None, like: Tensor, members: int) -> "ClosedForm":
        """With nothing pending."""
        width = targets.mean[0].numel() if targets else 0
        return ClosedForm.of(
            like.new_zeros(members, 0, 0), like.new_zeros(members, 0, width), targets
        )

    def given(self, pending: Moments, counts: Tensor) -> "ClosedForm":
        """With one batch pending, where nothing was."""
        scale = _noise_scale(pending, counts)
        to_loadings = invert_lower(_factor(scale @ pending.covariance @ scale.mT)) @ scale
        return ClosedForm.of(to_loadings[:, 0], pending.cross[:, 0], self.targets)

    def __call__(self, moments: Moments, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The `S x B` gains beyond the pending rows, and how much they magnify rounding."""
        known = self.loadings.shape[1]
        own = torch.einsum("sbkp,sip->sbki", moments.cross[..., :known], self.to_loadings)
        scale = _noise_scale(moments, counts)
        signal = scale @ (moments.covariance - own @ own.mT) @ scale.mT
        factor = _factor(signal)
        condition = ((scale @ moments.covariance) * scale).sum((-2, -1))
        if self.targets is None or self.whiten is None:
            return _half_log_det(signal, factor), condition
        cross = moments.cross[..., known:] - torch.einsum("sbki,sit->sbkt", own, self.loadings)
        cross = (invert_lower(factor) @ scale @ cross).unflatten(-1, self.targets.mean.shape[1:])
        if cross.shape[-1] == 1:
            share = cross[..., 0].square().sum(2) * self.whiten[:, None, :, 0, 0].square()
            gains = torch.log1p(-share.clamp_max(1 - torch.finfo(share.dtype).eps)) / -2
        else:
            r = torch.einsum("sbktj,stij->sbtki", cross, self.whiten)
            shares = r @ r.mT if r.shape[-2] < r.shape[-1] else r.mT @ r
            gains = -_half_log_det(-shares, _factor(-shares))
        return gains @ self.targets.weights, condition


def _noise_scale(moments: Moments, counts: Tensor) -> Tensor:
    """`S x B x k x k` matrices that give unit noise to the average of each row's replicates."""
    outputs = moments.mean.shape[-1] // counts.shape[-1]
    whiten = invert_lower(torch.linalg.cholesky_ex(moments.noise)[0])
    return whiten * counts.sqrt().repeat_interleave(outputs, -1)[..., None]


def _factor(signal: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(signal + eye(signal.shape[-1], signal))[0]


def _half_log_det(signal: Tensor, factor: Tensor) -> Tensor:
    """log det(I + signal) / 2, which keeps its relative accuracy where the signal is faint."""
    pivots = signal.diagonal(dim1=-2, dim2=-1) - factor.tril(-1).square().sum(-1)
    return pivots.log1p().sum(-1) / 2
