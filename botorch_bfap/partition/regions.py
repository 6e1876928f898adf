"""Regions of the outcome space, each with an outcome, a posterior and a score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from botorch_bfap.base.errors import refuse_rounded
from botorch_bfap.base.numerics import safe_log
from botorch_bfap.beliefs.root import Nodes, Root
from botorch_bfap.partition.batch import Batch, Outcomes, log_likelihood
from botorch_bfap.partition.ledger import Ledger, Stage, gather
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.pooling import Pool
from botorch_bfap.partition.posteriors import Posteriors, reweight
from botorch_bfap.partition.sharpening import sharpen
from botorch_bfap.partition.sources import Points, Simulation

#: Maps posteriors to a row of numbers each: the gain, then columns that the caller defines.
Score = Callable[[Posteriors, Nodes], Tensor]


@dataclass(frozen=True)
class Regions:
    """`B x R` regions. Weights are proportional to mass within a slab, and zero in padding."""

    point: Tensor  # B x R
    weight: Tensor  # B x R
    scores: Tensor  # B x R x columns
    coarseness: Tensor  # B x R
    missed: Tensor  # B x R
    records: Tensor  # B x R x k x S

    @staticmethod
    def joined(parts: Sequence["Regions"]) -> "Regions":
        columns = zip(*(vars(part).values() for part in parts))
        return parts[0] if len(parts) == 1 else Regions(*(torch.cat(c, 1) for c in columns))

    def __getitem__(self, index: Tensor) -> "Regions":
        return Regions(*(part[index] for part in vars(self).values()))

    @property
    def shortfall(self) -> Tensor:
        """For each batch, about one over the number of nodes that count, by two measures."""
        each = self.coarseness.add(self.missed, alpha=0.5)
        return torch.linalg.vecdot(self.weight, each) / self.weight.sum(-1)

    def among(self, size: int, index: Tensor) -> "Regions":
        """Place these batches among `size`, of which the rest get padding."""
        place = lambda t: t.new_zeros(size, *t.shape[1:]).index_put((index,), t)
        return Regions(*map(place, vars(self).values()))


@dataclass(frozen=True)
class Surveyor:
    """Simulates an outcome in each region, finds its posterior and scores it."""

    root: Root
    slabs: int
    score: Score

    def __call__(
        self, batch: Batch, points: Points, plan: Plan, allowance: Tensor
    ) -> tuple[Regions, list[Stage], Tensor]:
        """Survey some regions of each batch. Also return what is left of the allowance."""
        shared = self.root.shared(plan.shared, plan.seed)
        run = Simulation.of(self.root, batch, shared, points, self.slabs, plan.seed)
        weight, left = run.weight, allowance - run.count
        if plan.breadth:
            stages, coarseness, missed = _plainly(run, batch, shared, plan)
        else:
            ledger = self._sharpened(run, batch, shared, plan, left)
            stages, coarseness, missed = ledger.stages, ledger.coarseness, ledger.missed
            left = ledger.left
        if not run.law.smooth and batch.X.requires_grad:
            # An outcome that cannot move with X must carry the gradient in its mass.
            evidence = gather(stages, lambda part: part.log_evidence[:, None])
            weight = weight * (evidence - evidence.detach()).exp().reshape_as(weight)
        scores = gather(stages, lambda part: self.score(part, shared)).unflatten(0, weight.shape)
        quality = coarseness.view(weight.shape), missed.view(weight.shape)
        return Regions(run.point, weight, scores, *quality, run.records.detach()), stages, left

    def _sharpened(
        self, run: Simulation, batch: Batch, shared: Nodes, plan: Plan, allowance: Tensor
    ) -> Ledger:
        law = run.law.at(slice(len(shared)))
        invalid = None if run.invalid is None else run.invalid[:, : len(shared)]
        table = log_likelihood(law, invalid, run.records, batch.counts, rough=plan.rough)
        plain = reweight(table, shared.weights)
        refuse_rounded(plain.log_evidence)
        ledger = Ledger(plain, run.point, run.weight, allowance, plan)
        if not self.root.is_finite:
            z = run.by_region(run.sources.z.expand(len(batch), -1, -1)).flatten(0, 1)
            outcomes = Outcomes(self.root, batch, run.records)
            sharpen(ledger, Pool(outcomes, shared, table.flatten(0, 1), plain, z))
        return ledger


def _plainly(
    run: Simulation, batch: Batch, shared: Nodes, plan: Plan
) -> tuple[list[Stage], Tensor, Tensor]:
    """Posteriors on the shared nodes alone, their concentration, and what they seem to miss.

    A source is a draw from its posterior. So the nats that it would add to the log evidence, as
    one more node, average to the concentration, unless the nodes miss part of the posterior.
    """
    table = log_likelihood(run.law, run.invalid, run.records, batch.counts, rough=plan.rough)
    plain = reweight(table[..., : len(shared)], shared.weights)
    refuse_rounded(plain.log_evidence)
    fit = run.by_region(table[..., len(shared) :].mT).diagonal(dim1=1, dim2=2)
    lead = (fit + safe_log(run.weight / len(shared))).flatten() - plain.log_evidence
    return Stage.alone(plain), plain.concentration, softplus(lead) - plain.concentration
