"""The posterior after the observed data, computed without the package."""

import math
import zlib
from functools import cache

import torch
from scipy import special
from torch import Tensor
from torch.quasirandom import SobolEngine

from benchmarks.measure import timed
from benchmarks.regressions import Regression

FREEDOM = 8


def sobol(count: int, width: int, seed: int) -> Tensor:
    engine = SobolEngine(width, scramble=True, seed=seed)
    return engine.draw(count, dtype=torch.float64).clamp(1e-10, 1 - 1e-10)


def student(uniform: Tensor) -> tuple[Tensor, Tensor]:
    """`n x p` multivariate Student-t points from `n x (p + 1)` uniforms, with log densities."""
    p = uniform.shape[1] - 1
    radius = torch.from_numpy(special.gammaincinv(FREEDOM / 2, uniform[:, -1:].numpy()))
    z = torch.special.ndtri(uniform[:, :-1]) * (FREEDOM / 2 / radius).sqrt()
    return z, _log_student(z, p)


def _log_student(z: Tensor, p: int) -> Tensor:
    constant = math.lgamma((FREEDOM + p) / 2) - math.lgamma(FREEDOM / 2)
    constant -= p / 2 * math.log(FREEDOM * math.pi)
    return constant - (FREEDOM + p) / 2 * torch.log1p(z.square().sum(-1) / FREEDOM)


class Posterior:
    """A Student-t proposal that matches the posterior's moments, and 131,072 weighted nodes."""

    def __init__(self, model: Regression) -> None:
        self.model = model
        (self.mean,), (curvature,) = model.laplace(model.X[:0], model.X.new_zeros(1, 0))
        self.factor, self.dim = torch.linalg.cholesky(curvature.inverse()), len(self.mean)
        u, log_ratio = self.nodes(sobol(2**14, self.dim + 1, 0))
        self.mean = log_ratio.softmax(0) @ u
        self.factor = torch.linalg.cholesky(u.T.cov(aweights=log_ratio.softmax(0)))
        self.u, log_ratio = self.nodes(sobol(2**17, self.dim + 1, 1))
        self.weights = log_ratio.softmax(0)
        self.log_evidence = float(log_ratio.logsumexp(0)) - math.log(len(log_ratio))
        # The proposal is an envelope of all but a negligible part of the posterior.
        self.ceiling = float(log_ratio.quantile(0.9999))
        parts = zip(self.weights.split(4096), self.u.split(4096))
        shares = [torch.tensordot(w, model.channel(u), 1) for w, u in parts]
        #: `T x J` probabilities of the targets' outcomes.
        self.predictive = torch.stack(shares).sum(0)

    def nodes(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Points from the proposal, and their log importance ratios."""
        return self._placed(*student(uniform))

    def _placed(self, z: Tensor, log_proposal: Tensor) -> tuple[Tensor, Tensor]:
        u = self.mean + z @ self.factor.T
        return u, self.model.log_joint(u) - log_proposal + self.factor.diagonal().log().sum()

    def log_density(self, u: Tensor) -> Tensor:
        return self.model.log_joint(u) - self.log_evidence

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Independent float32 draws, by rejection."""
        kept: list[Tensor] = []
        while sum(map(len, kept)) < count:
            normal = torch.randn(2**14, self.dim + FREEDOM, generator=generator).double()
            z = normal[:, : self.dim] / normal[:, self.dim :].square().mean(-1, keepdim=True).sqrt()
            u, log_ratio = self._placed(z, _log_student(z, self.dim))
            kept.append(u[torch.rand(len(u), generator=generator).log() < log_ratio - self.ceiling])
        return torch.cat(kept)[:count].float()


@cache
def posterior(model: Regression) -> Posterior:
    return Posterior(model)


class Stream:
    """One method's own posterior draws, made ahead of time and handed out in turn."""

    def __init__(self, model: Regression, owner: str, size: int) -> None:
        self.model, self.posterior = model, posterior(model)
        self._seed = zlib.crc32(owner.encode())
        self.generator = torch.Generator().manual_seed(self._seed)
        self.draws, seconds = timed(lambda: self.posterior.sample(size, self.generator))
        self.seconds_per_draw = seconds / size
        self.taken = 0

    def take(self, count: int) -> Tensor:
        start, self.taken = self.taken % len(self.draws), self.taken + count
        if start + count <= len(self.draws):
            return self.draws[start : start + count]
        return self.draws[torch.arange(start, start + count) % len(self.draws)]

    def rewind(self) -> None:
        """Hand out the same draws and noise again."""
        self.taken = 0
        self.generator.manual_seed(self._seed + 1)
