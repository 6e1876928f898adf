"""A region's posterior: the shared nodes reweighted, pooled with nodes of its own."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from botorch_bfap.base.numerics import LOG2_E, ramp
from botorch_bfap.beliefs.root import Nodes
from botorch_bfap.partition.batch import Outcomes
from botorch_bfap.priors.chart import Theta

#: A log ratio this far below zero marks a node without weight.
DEEP = 1e3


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
        """Evaluate `P x (n + 1) x d` points: return the first n, and the last, which is the source.

        The source comes as `P x 2`: its log density under the root, and its log likelihood.
        """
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
        return nodes, torch.stack([log_density[:, size], log_likelihood[:, size]], -1)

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
    """The posteriors of P regions. Each row of `shared` and `local` together sums to one.

    Tables over the shared nodes are centred on each region's best node, and may be float32.
    """

    log_evidence: Tensor  # P
    shared: Tensor | None = None  # P x N
    top: Tensor | None = None  # P, the highest log likelihood at a shared node
    bits_below: Tensor | None = None  # P x N, the log likelihood less `top`, in bits
    local: Tensor | None = None  # P x n
    nodes: LocalNodes | None = None

    def __getitem__(self, index: Tensor) -> "Posteriors":
        parts = (getattr(self, name) for name in self.__dataclass_fields__)
        return Posteriors(*(None if part is None else part[index] for part in parts))  # type: ignore[arg-type]

    @cached_property
    def concentration(self) -> Tensor:
        """The sum of squared weights: one over the effective number of nodes."""
        norms = [
            torch.linalg.vector_norm(w, dim=-1) for w in (self.shared, self.local) if w is not None
        ]
        return torch.stack(norms).to(self.log_evidence).square().sum(0)

    @cached_property
    def reliance(self) -> Tensor:
        """The share of each posterior that its local nodes carry."""
        return torch.zeros_like(self.log_evidence) if self.local is None else self.local.sum(-1)

    @cached_property
    def divergence(self) -> Tensor:
        """The Kullback-Leibler divergence from the root: E log likelihood - log evidence."""
        total = torch.zeros_like(self.log_evidence)
        if self.shared is not None and self.top is not None and self.bits_below is not None:
            lead = (self.top - self.log_evidence).clamp_min(-DEEP)
            total = (
                torch.linalg.vecdot(self.shared, self.bits_below) / LOG2_E
                + (1 - self.reliance) * lead
            )
        if self.local is not None and self.nodes is not None:
            ratio = (self.nodes.log_likelihood - self.log_evidence[:, None]).clamp_min(-DEEP)
            total = total + torch.linalg.vecdot(self.local, ratio)
        return total

    def doubt(self, source: Tensor, frequency: Tensor) -> Tensor:
        """The weight that each source would have as a node, at `exp(frequency)` nodes per volume.

        A heavy source shows that the nodes miss part of the posterior. So does a source that fits
        its outcome far better than they do, even where they crowd around it.
        """
        assert self.nodes is not None
        weight = torch.sigmoid(source.sum(-1) - frequency - self.log_evidence)
        lead = source[:, 1] - self.log_evidence - self.divergence - self.nodes.z.shape[-1] / 2
        return weight.maximum(ramp(lead, 5.0, 8.0))

    def points(self, shared: Nodes) -> tuple[Tensor, ...]:
        """All `P x n` weights, their `P x n x d` nodes, and the root's log density at them."""
        parts = []
        if self.shared is not None:
            z = shared.z.expand(len(self.shared), -1, -1)
            parts.append((self.shared.to(z), z, shared.log_density.expand_as(self.shared)))
        if self.local is not None and self.nodes is not None:
            parts.append((self.local, self.nodes.z, self.nodes.log_density))
        return tuple(torch.cat(each, 1) for each in zip(*parts))

    def replicate(self, fold: slice, folds: int, half: int) -> "Posteriors":
        """The same posteriors, from one fold of the shared nodes and one half of the local ones."""
        shared = bits_below = local = None
        total = torch.full_like(self.log_evidence, 1e-20)
        if self.shared is not None and self.bits_below is not None:
            shared = folds * self.shared[:, fold] + 1e-20 / (fold.stop - fold.start)
            total, bits_below = shared.sum(-1).to(total), self.bits_below[:, fold]
        if self.local is not None and self.nodes is not None:
            local = 2 * self.local * (self.nodes.half == half)
            total = total + local.sum(-1)
        scaled = lambda w: None if w is None else w / total[:, None].to(w)
        log_evidence = self.log_evidence + total.log()
        return Posteriors(
            log_evidence, scaled(shared), self.top, bits_below, scaled(local), self.nodes
        )


def reweight(table: Tensor, weights: Tensor, *, rough: bool = False) -> Posteriors:
    """Posteriors on the shared nodes alone, from `B x R x N` log likelihoods.

    If `rough`, they are float32, unless a batch tells so little that rounding would show.
    """
    top = table.detach().amax(-1, keepdim=True)
    rough = (
        rough and not table.requires_grad and bool((top - table[..., :16]).mean((1, 2)).min() > 0.3)
    )
    dtype = torch.float32 if rough else table.dtype
    bits = as_bits((table - top).to(dtype).flatten(0, 1))
    shared = bits.exp2() * weights.to(dtype)
    total = shared.sum(-1, keepdim=True)
    shared = shared / total if table.requires_grad else shared.mul_(total.reciprocal())
    return Posteriors(top.flatten() + total[:, 0].to(top).log(), shared, top.flatten(), bits)


def as_bits(nats: Tensor) -> Tensor:
    """Convert log weights in place. exp2 is faster than exp, and the floor avoids subnormals."""
    return nats.mul_(LOG2_E).clamp_min_(-200.0 if nats.dtype == torch.float64 else -40.0)
