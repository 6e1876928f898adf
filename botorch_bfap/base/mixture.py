"""Gaussian mixtures, as densities and as importance-sampling proposals."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from botorch_bfap.base.noise import normal_scores
from botorch_bfap.base.numerics import (
    LOG_2PI,
    cholesky,
    eye,
    in_blocks,
    invert_lower,
    log_diagonal,
    moments,
    pick,
    row_sums,
)


@dataclass(frozen=True)
class Mixture:
    """C components in d dimensions.

    A component's points are `mean + factor @ sinh(tail * e) / tail` for a standard normal e, so
    that `tail` thickens the tails and 0 leaves a Gaussian.
    """

    weight: Tensor  # C
    mean: Tensor  # C x d
    factor: Tensor  # C x d x d
    tail: float = 0.0

    @staticmethod
    def standard(dim: int, like: Tensor) -> "Mixture":
        return Mixture(like.new_ones(1), like.new_zeros(1, dim), eye(dim, like)[None])

    @cached_property
    def whiten(self) -> Tensor:
        return invert_lower(self.factor)

    @cached_property
    def precision(self) -> Tensor:
        return self.whiten.mT @ self.whiten

    def widened(self) -> "Mixture":
        """A proposal that covers this density's tails, at a like cost in any dimension."""
        root = self.mean.shape[1] ** 0.5
        return Mixture(self.weight, self.mean, self.factor * (1 + 0.15 / root), (0.3 / root) ** 0.5)

    def log_joint(self, z: Tensor) -> Tensor:
        """`n x C` log densities of `n x d` points together with each component."""

        def block(points: Tensor) -> Tensor:
            e = (points - self.mean[:, None]) @ self.whiten.mT
            if self.tail:
                stretch = 1 + (self.tail * e).square()
                # asinh, spelled out because torch's is slow.
                e = (self.tail * e.abs() + stretch.sqrt()).log() / self.tail
                return row_sums(e * e + stretch.log()).T
            return row_sums(e * e).T

        peak = self.weight.log() - log_diagonal(self.factor) - z.shape[-1] * LOG_2PI / 2
        return peak - 0.5 * in_blocks(block, z, self.mean.numel())

    def log_prob(self, z: Tensor) -> Tensor:
        joint = self.log_joint(z.reshape(-1, z.shape[-1]))
        return (joint.logsumexp(-1) if len(self.weight) > 1 else joint).reshape(z.shape[:-1])

    def draw(self, uniform: Tensor) -> Tensor:
        """Map `n x (d + 1)` uniform numbers to points. A single component needs only d."""
        dim, several = self.mean.shape[1], len(self.weight) > 1
        e = normal_scores(uniform[:, several : several + dim])
        if self.tail:
            e = (self.tail * e).sinh() / self.tail
        if not several:
            return self.mean + e @ self.factor[0].T
        chosen = pick(self.weight, uniform[:, 0])
        return self.mean[chosen] + (self.factor[chosen] @ e[..., None])[..., 0]

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, between = moments(self.weight, self.mean)
        within = self.factor @ self.factor.mT
        return mean, between + (self.weight[:, None, None] * within).sum(0)

    def refitted(self, z: Tensor, weights: Tensor, steps: int = 1) -> "Mixture":
        """Take EM steps on weighted points. A component that few points support moves little."""
        fit = self
        for _ in range(steps if len(self.weight) > 1 else 1):
            shares = fit.log_joint(z).softmax(-1).T * weights
            mass = shares.sum(-1)
            kept = (mass > 1e-9).nonzero()[:, 0]
            shares = shares[kept] / mass[kept, None]
            mean, covariance = moments(shares, z)
            inertia = (z.shape[1] + 2) * shares.square().sum(-1)
            inertia = (inertia / (1 + inertia))[:, None, None]
            before = fit.factor[kept] @ fit.factor[kept].mT
            factor = cholesky(torch.lerp(covariance, before, inertia))
            fit = Mixture(mass[kept] / mass[kept].sum(), mean, factor)
        return fit

    def split(self, z: Tensor, weights: Tensor) -> "Mixture":
        """Cut each component in two, along the direction in which its points are most skewed."""
        shares = self.log_joint(z).softmax(-1).T * weights
        shares = shares / shares.sum(-1, keepdim=True).clamp_min(1e-30)
        e = (z - self.mean[:, None]) @ self.whiten.mT
        # Bends, skew and separate modes all move the fourth moments away from a Gaussian's.
        fourth = (e * (shares * e.square().sum(-1))[..., None]).mT @ e
        excess, axes = torch.linalg.eigh(fourth - (z.shape[1] + 2) * eye(z.shape[1], z))
        chosen = excess.abs().argmax(-1)[:, None, None].expand(-1, z.shape[1], 1)
        shift = 0.8 * self.factor @ axes.gather(-1, chosen)
        factor = cholesky(self.factor @ self.factor.mT - shift @ shift.mT)
        mean = torch.cat([self.mean + shift[..., 0], self.mean - shift[..., 0]])
        return Mixture(self.weight.repeat(2) / 2, mean, factor.repeat(2, 1, 1))
