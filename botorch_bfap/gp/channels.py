"""What a belief about a batch's latent values says about each target of a non-Gaussian GP.

A target's standardised latent value is z = theta . rho + sqrt(1 - |rho|^2) e, where theta whitens
the batch's latent values and e is independent of them. Here e is integrated out, never sampled.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from botorch_bfap.base.errors import UnresolvedError
from botorch_bfap.base.numerics import arange, safe_log
from botorch_bfap.beliefs.root import Root
from botorch_bfap.partition.batch import Batch
from botorch_bfap.partition.pending import Beliefs
from botorch_bfap.partition.step import Step, can_step, candidate_law
from botorch_bfap.targets.entropy import label_lens
from botorch_bfap.targets.predictions import ACCURACY
from botorch_bfap.targets.target import Belief, Lens

#: The grid over a standardised latent value reaches this far.
REACH = 5.0
#: The share of a gain that four cumulants of each posterior may miss.
CUMULANT_SLACK = 0.02


@dataclass(frozen=True)
class ProbitChannel:
    """P(y* = 1 | theta) = Phi(mean / sqrt(1 + variance)), for the moments of f* given theta."""

    mean: Tensor  # T
    sd: Tensor  # T
    weights: Tensor  # T

    def lens(self, loadings: Tensor) -> Lens:
        """For the targets' `k x T` loadings on one batch's theta."""
        scale = (1 + self.sd.square() - loadings.square().sum(0)).rsqrt()
        offset, slopes = self.mean * scale, loadings * scale
        both = lambda p: torch.cat([1 - p, p], -1)
        read = lambda theta: both(normal_cdf(offset + theta["z"] @ slopes))
        before = both(normal_cdf(self.mean * (1 + self.sd.square()).rsqrt()))
        return replace(label_lens(read, before, self.weights.repeat(2), ACCURACY, 1), finer=2)


@dataclass(frozen=True)
class CumulantChannel:
    """For any likelihood: z's posterior is a Gram-Charlier series in its first four cumulants."""

    sd: Tensor  # T
    weights: Tensor  # T
    grid: Tensor | None = None  # G values of z. Without them, the target is z itself.
    table: Tensor | None = None  # T x G x J probabilities of the outcome's levels

    @staticmethod
    def of(root: Root, rows: Tensor, weights: Tensor) -> "CumulantChannel":
        """For the outcomes at `T x 2` rows of mean and standard deviation."""
        if can_step(root, Batch(rows[:, None], torch.ones_like(rows[:, :1]))):
            for fineness in (1, 2, 4, 8):
                grid = (arange(40 * fineness + 1, rows) / (20 * fineness) - 1) * REACH
                mass = (-grid.square() / 2).softmax(0)
                beliefs = Beliefs({"z": grid[None, :, None]}, mass[None, None], rows.new_ones(1, 1))
                law = candidate_law(root, beliefs, rows)[0]
                table = Step.of(law, beliefs, fineness).probability[:, 0].permute(2, 1, 0)
                total = table.sum(-1, keepdim=True)
                jump = (table / total).diff(dim=1).abs().sum(-1) @ mass[1:]
                if ((total[..., 0] - 1).abs() @ mass).max() < 0.02 and jump.max() < 0.8:
                    return CumulantChannel(rows[:, 1], weights, grid, table / total)
        raise UnresolvedError(
            "The outcomes at target_X have too many likely values to tabulate. "
            "Pass latent=True to Predictions, to ask about the latent function there."
        )

    def lens(self, loadings: Tensor) -> Lens:
        """For the targets' `k x T` loadings on one batch's theta."""
        rho = loadings / self.sd
        residual = (1 - rho.square().sum(0)).clamp_min(0)

        def score(belief: Belief) -> Tensor:
            m1, m2 = belief.mean(), belief.mean(torch.square)
            m3, m4 = belief.mean(lambda u: u * u * u), belief.mean(lambda u: u.square().square())
            k2, k3 = m2 - m1**2, m3 - 3 * m1 * m2 + 2 * m1**3
            k4 = m4 - 4 * m1 * k3 - 6 * m1**2 * k2 - m1**4 - 3 * k2**2
            variance = k2.clamp_min(0) + residual + 1e-9
            # The series diverges for shapes far from a Gaussian, so they are held near one.
            skew, kurtosis = (2 * (k / 2).tanh() for k in (k3 / variance**1.5, k4 / variance**2))
            return self._divergence(m1, variance, skew, kurtosis) @ self.weights

        controls = lambda u: (u.square() @ self.weights)[..., None]
        read = lambda theta: theta["z"] @ rho
        return Lens(read, score, controls, ACCURACY, detail=1, finer=2, slack=CUMULANT_SLACK)

    def _divergence(self, mean: Tensor, variance: Tensor, skew: Tensor, kurtosis: Tensor) -> Tensor:
        """Of the target's posterior from its prior: `P x T`."""
        if self.grid is None or self.table is None:
            negentropy = skew.square() / 12 + kurtosis.square() / 48
            return (mean.square() + variance - 1 - variance.log()) / 2 + negentropy
        # No posterior may be so narrow that it falls between the grid's points.
        variance = (variance**3 + ((self.grid[1] - self.grid[0]) / 2) ** 6) ** (1 / 3)
        mean, variance, skew, kurtosis = (t.T[..., None] for t in (mean, variance, skew, kurtosis))
        t = (self.grid - mean.clamp(-REACH, REACH)) * variance.rsqrt()
        tt = t * t
        shape = 1 + skew / 6 * t * (tt - 3) + kurtosis / 24 * (tt * (tt - 6) + 3)
        after = (((tt.clamp_max(100) / -2).exp() * shape) @ self.table).clamp_min(0)
        after = after / after.sum(-1, keepdim=True)
        before = (-self.grid.square() / 2).softmax(0) @ self.table
        return (after * (safe_log(after) - safe_log(before)[:, None])).sum(-1).T


def normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -(0.5**0.5)) / 2
