"""A region's posterior: the shared nodes reweighted, pooled with nodes of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from botorch_bfap.base.numerics import safe_log
from botorch_bfap.beliefs.root import Nodes
from botorch_bfap.partition.batch import Outcomes
from botorch_bfap.priors.chart import Theta

LOG2_E = 1 / math.log(2)


@dataclass(frozen=True)
class LocalNodes:
    """`P x n` nodes. The two halves of each block of them are rules of their own."""

    z: Tensor
    theta: Theta
    log_density: Tensor  # of the root
    log_likelihood: Tensor
    log_volume: Tensor  # each node's quadrature weight
    half: Tensor  # n, with 0 or 1

    @staticmethod
    def at(outcomes: Outcomes, z: Tensor, log_volume: Tensor) -> tuple["LocalNodes", Tensor]:
        """Evaluate `P x (n + 1) x d` points: return the first n, and the height of the last."""
        theta, log_density = outcomes.root.evaluate(z)
        log_likelihood, size = outcomes.log_likelihood(theta), z.shape[1] - 1
        nodes = LocalNodes(
            z[:, :size],
            {name: value[:, :size] for name, value in theta.items()},
            log_density[:, :size],
            log_likelihood[:, :size],
            log_volume,
            torch.arange(size, device=z.device) >= size // 2,
        )
        return nodes, log_density[:, size] + log_likelihood[:, size]

    def __getitem__(self, index: Tensor) -> "LocalNodes":
        theta = {name: value[index] for name, value in self.theta.items()}
        tables = (t[index] for t in (self.log_density, self.log_likelihood, self.log_volume))
        return LocalNodes(self.z[index], theta, *tables, self.half)  # type: ignore[call-arg]

    def joined(self, other: "LocalNodes") -> "LocalNodes":
        join = lambda name: torch.cat([getattr(self, name), getattr(other, name)], 1)
        return LocalNodes(
            join("z"),
            {name: torch.cat([v, other.theta[name]], 1) for name, v in self.theta.items()},
            join("log_density"),
            join("log_likelihood"),
            join("log_volume"),
            torch.cat([self.half, other.half]),
        )

    @property
    def height(self) -> Tensor:
        return self.log_density + self.log_likelihood


@dataclass(frozen=True)
class Posteriors:
    """The posteriors of P regions. Each row of `shared` and `local` together sums to one."""

    log_evidence: Tensor  # P
    shared: Tensor | None  # P x N
    shared_log_likelihood: Tensor | None  # P x N
    local: Tensor | None = None  # P x n
    nodes: LocalNodes | None = None

    def __getitem__(self, index: Tensor) -> "Posteriors":
        parts = (getattr(self, name) for name in self.__dataclass_fields__)
        return Posteriors(*(None if part is None else part[index] for part in parts))  # type: ignore[arg-type]

    @cached_property
    def concentration(self) -> Tensor:
        """The sum of squared weights: one over the effective number of nodes."""
        parts = [w for w in (self.shared, self.local) if w is not None]
        return torch.stack([torch.linalg.vector_norm(w, dim=-1) for w in parts]).square().sum(0)

    @property
    def divergence(self) -> Tensor:
        """The Kullback-Leibler divergence from the root."""
        total = -self.log_evidence
        if self.shared is not None and self.shared_log_likelihood is not None:
            total = total + (self.shared * self.shared_log_likelihood).sum(-1)
        if self.local is not None and self.nodes is not None:
            total = total + (self.local * self.nodes.log_likelihood).sum(-1)
        return total

    def mean(self, shared: Tensor, local: Callable[[LocalNodes], Tensor]) -> Tensor:
        """The `P x F` mean of values: `N x F` at the shared nodes, `P x n x F` at local ones."""
        each = [] if self.shared is None else [self.shared @ shared]
        if self.local is not None and self.nodes is not None:
            each.append((self.local[:, None] @ local(self.nodes))[:, 0])
        return sum(each[1:], each[0])

    def points(self, shared: Nodes) -> tuple[Tensor, Tensor]:
        """All `P x n` weights, and their `P x n x d` nodes."""
        pairs = []
        if self.shared is not None:
            pairs.append((self.shared, shared.z.expand(len(self.shared), -1, -1)))
        if self.local is not None and self.nodes is not None:
            pairs.append((self.local, self.nodes.z))
        weights, z = zip(*pairs)
        return torch.cat(weights, 1), torch.cat(z, 1)

    def replicate(self, fold: slice, folds: int, half: int) -> "Posteriors":
        """The same posteriors, from one fold of the shared nodes and one half of the local ones."""
        shared = log_likelihood = local = None
        total = torch.zeros_like(self.log_evidence) + 1e-20
        if self.shared is not None and self.shared_log_likelihood is not None:
            shared = folds * self.shared[:, fold] + 1e-20 / (fold.stop - fold.start)
            log_likelihood = self.shared_log_likelihood[:, fold].maximum(
                self.log_evidence[:, None] - 1e4
            )
            total = shared.sum(-1)
        if self.local is not None and self.nodes is not None:
            local = 2 * self.local * (self.nodes.half == half)
            total = total + local.sum(-1)
        scaled = lambda w: None if w is None else w / total[:, None]
        log_evidence = self.log_evidence + total.log()
        return Posteriors(log_evidence, scaled(shared), log_likelihood, scaled(local), self.nodes)


def reweight(log_likelihood: Tensor, weights: Tensor) -> Posteriors:
    """Posteriors on the shared nodes alone, from `P x N` log likelihoods."""
    top = log_likelihood.detach().amax(-1, keepdim=True)
    shared = exp_below(log_likelihood, top) * weights
    total = shared.sum(-1, keepdim=True)
    return Posteriors((top + safe_log(total))[:, 0], shared * total.reciprocal(), log_likelihood)


def exp_below(x: Tensor, top: Tensor) -> Tensor:
    """exp(x - top). Base 2 is faster on CPUs, and the floor avoids slow subnormal numbers."""
    floor = -200.0 if x.dtype == torch.float64 else -50.0
    return (x - top).mul_(LOG2_E).clamp_min_(floor).exp2_()
