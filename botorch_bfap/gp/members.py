"""What outcomes tell about which member of an ensemble is right.

With s the member, the total gain adds a term to the mean of the members' closed forms:

    I(f, s; y) = I(f; y | s) + I(s; y)
    I(y*; y)   = I(y*; y | s) + I(s; y) + I(s; y*) - I(s; y, y*)

The outcomes' space is cut into R regions of equal mass, with one quasi-random outcome in each.
Their posteriors over the members are exact.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from botorch_bfap.base.noise import Stream, normal_scores, uniforms
from botorch_bfap.base.numerics import cholesky, invert_lower, log_diagonal, pick, safe_log
from botorch_bfap.gp.closed_form import Targets
from botorch_bfap.gp.process import Moments


@dataclass(frozen=True)
class Outcomes:
    """One outcome of each batch for each region, as every member sees it."""

    prior: Tensor  # S
    source: Tensor  # R, the member behind each outcome
    values: Tensor  # B x R x k
    whiten: Tensor  # S x B x k x k
    innovations: Tensor  # S x B x R x k
    log_likelihood: Tensor  # S x B x R

    @staticmethod
    def at(moments: Moments, prior: Tensor, source: Tensor, normal: Tensor) -> "Outcomes":
        """The outcomes that these members give for `R x k` standard normal numbers."""
        factor = cholesky(moments.covariance + moments.noise)
        mean, whiten = moments.mean[:, :, None], invert_lower(factor)
        regions = torch.arange(len(source), device=source.device)
        values = (mean + normal @ factor.mT)[source, :, regions].transpose(0, 1)
        innovations = (values - mean) @ whiten.mT
        log_likelihood = -innovations.square().sum(-1) / 2 - log_diagonal(factor)[..., None]
        return Outcomes(prior, source, values, whiten, innovations, log_likelihood)

    @staticmethod
    def drawn(moments: Moments, prior: Tensor, regions: int, seed: int) -> "Outcomes":
        u = uniforms(regions, 1 + moments.mean.shape[-1], seed, Stream.OUTCOMES, prior)
        return Outcomes.at(moments, prior, pick(prior, u[:, 0]), normal_scores(u[:, 1:]))

    @property
    def posterior(self) -> Tensor:
        """`S x B x R` probabilities of the members."""
        return _log_posterior(self.log_likelihood, self.prior).exp()

    def about_member(self) -> Tensor:
        """Each region's part in I(s; y): `B x R`."""
        return _divergence(self.log_likelihood, self.prior)

    def about_label(self, labels: Tensor) -> Tensor:
        """Each region's part in the information about S values, one for each member."""
        same = (labels[:, None] == labels.unique()).to(self.prior)
        after = self.posterior.permute(1, 2, 0) @ same
        return (after * (safe_log(after) - safe_log(self.prior @ same))).sum(-1)

    def about_targets(self, cross: Tensor, targets: Targets, seed: int) -> Tensor:
        """Each region's part in I(s; y) + I(s; y*) - I(s; y, y*): `B x R`.

        `cross` holds the `S x B x k x Ts` covariances with the targets. y* has the same noise with
        and without y, so that most of its scatter cancels.
        """
        loadings = self.whiten @ cross
        groups, size = targets.mean.shape[1:]
        shift = (self.innovations @ loadings).unflatten(-1, (groups, size))
        explained = loadings.unflatten(-1, (groups, size)).movedim(2, -1)
        mean, covariance = targets.mean[:, None, None], targets.covariance[:, None]
        normal = paired_normals(len(self.source), groups * size, seed, cross)
        normal = normal.unflatten(-1, (groups, size))
        alone = self._foreseen(mean.expand(-1, -1, len(normal), -1, -1), covariance, normal)
        after = self._foreseen(mean + shift, covariance - explained @ explained.mT, normal)
        together = _divergence(after + self.log_likelihood[..., None], self.prior)
        return self.about_member() + (_divergence(alone, self.prior) - together) @ targets.weights

    def _foreseen(self, mean: Tensor, covariance: Tensor, normal: Tensor) -> Tensor:
        """`S x B x R x T` log likelihoods of a draw of each target from the region's source."""
        factor = cholesky(covariance)
        regions = torch.arange(len(self.source), device=mean.device)
        values = mean[self.source, :, regions] + _times(factor[self.source], normal[:, None])
        residuals = _times(invert_lower(factor)[:, :, None], values.transpose(0, 1) - mean)
        return -residuals.square().sum(-1) / 2 - log_diagonal(factor)[:, :, None]


def paired_normals(rows: int, columns: int, seed: int, like: Tensor) -> Tensor:
    """Standard normal numbers in opposite pairs, independent of every Sobol stream.

    A column does not depend on how many there are.
    """
    half = np.random.default_rng([seed, Stream.TARGET, 1]).standard_normal((columns, -(-rows // 2)))
    return torch.from_numpy(np.stack([half, -half], -1).reshape(columns, -1).T[:rows]).to(like)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    if vector.shape[-1] == 1:
        return matrix[..., 0] * vector
    return torch.einsum("...ij,...j->...i", matrix, vector)


def _log_posterior(log_likelihood: Tensor, prior: Tensor) -> Tensor:
    log_prior = safe_log(prior).reshape(-1, *[1] * (log_likelihood.dim() - 1))
    return (log_likelihood + log_prior).log_softmax(0).clamp_min(-60)


def _divergence(log_likelihood: Tensor, prior: Tensor) -> Tensor:
    """Of the posterior over the first axis, from the prior."""
    log_posterior = _log_posterior(log_likelihood, prior)
    posterior = log_posterior.exp()
    return (posterior * log_posterior).sum(0) - torch.tensordot(safe_log(prior), posterior, 1)
