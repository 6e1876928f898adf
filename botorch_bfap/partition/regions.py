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
from botorch_bfap.partition.sources import Sources

#: Maps posteriors to a row of numbers each: the gain, then columns that the caller defines.
Score = Callable[[Posteriors, Nodes], Tensor]
#: So many points from 0 up, or `B x R` points with a mask of those that are not padding.
Points = int | tuple[Tensor, Tensor]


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
        root, shared = self.root, self.root.shared(plan.shared, plan.seed)
        traits, (size, rows) = root.likelihood.traits(batch.X), batch.counts.shape
        sources, point, own = self._sources(points, rows * traits.noise_width, plan.seed)
        law, invalid = batch.law(root, shared, sources.nodes)
        noise = sources.noise.reshape(1, len(sources.nodes), rows, -1)
        records = own(law.at(slice(len(shared), None)).simulate(noise, batch.counts))
        records = records if traits.smooth else records.detach()
        point, weight = point.expand(size, -1), own(sources.nodes.weights.expand(size, -1))
        if invalid is not None:
            weight = weight * ~own(invalid[:, len(shared) :])
        if isinstance(points, int):
            left = allowance - points
        else:
            weight, left = weight * points[1], allowance - points[1].sum(-1)

        if plan.breadth:
            table = log_likelihood(law, invalid, records, batch.counts, rough=plan.rough)
            plain = reweight(table[..., : len(shared)], shared.weights)
            stages, coarseness = Stage.alone(plain), plain.concentration
            at_source = own(table[..., len(shared) :].mT).diagonal(dim1=1, dim2=2)
            missed = _left_out(plain, at_source, weight / len(shared)) - coarseness
        else:
            law, invalid = law.at(slice(len(shared))), _at(invalid, slice(len(shared)))
            table = log_likelihood(law, invalid, records, batch.counts, rough=plan.rough)
            plain = reweight(table, shared.weights)
            ledger = Ledger(plain, point, weight, left, plan)
            if not root.is_finite:
                z = own(sources.nodes.z.expand(size, -1, -1)).flatten(0, 1)
                outcomes = Outcomes(root, batch, records)
                sharpen(ledger, Pool(outcomes, shared, table.flatten(0, 1), plain, z))
            stages, coarseness, missed = ledger.stages, ledger.coarseness, ledger.missed
            left = ledger.left
        if root.like.dtype == torch.float32:
            refuse_rounded(plain.log_evidence)

        if not traits.smooth and batch.X.requires_grad:
            # An outcome that cannot move with X must carry the gradient in its mass.
            evidence = gather(stages, lambda part: part.log_evidence[:, None])
            weight = weight * (evidence - evidence.detach()).exp().reshape_as(weight)
        scores = gather(stages, lambda part: self.score(part, shared)).unflatten(0, point.shape)
        coarseness, missed = coarseness.view(size, -1), missed.view(size, -1)
        return Regions(point, weight, scores, coarseness, missed, records.detach()), stages, left

    def _sources(
        self, points: Points, columns: int, seed: int
    ) -> tuple[Sources, Tensor, Callable[[Tensor], Tensor]]:
        """The sources, each region's point, and a map from `B x S x ...` to `B x R x ...`."""
        if isinstance(points, int):
            point = torch.arange(points, device=self.root.like.device)
            return Sources.first(self.root, points, self.slabs, columns, seed), point, lambda t: t
        distinct, inverse = points[0].unique(return_inverse=True)
        batches = torch.arange(len(inverse), device=inverse.device)[:, None]
        sources = Sources.at(self.root, distinct, self.slabs, columns, seed)
        return sources, points[0], lambda t: t[batches, inverse]


def _at(invalid: Tensor | None, nodes: slice) -> Tensor | None:
    return None if invalid is None else invalid[:, nodes]


def _left_out(plain: Posteriors, log_likelihood: Tensor, weight: Tensor) -> Tensor:
    """The nats that each region's source, as one more node, would add to its log evidence.

    A source is a draw from the posterior, so this averages to the concentration if all is well.
    """
    return softplus((log_likelihood + safe_log(weight)).flatten() - plain.log_evidence)
