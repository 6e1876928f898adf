"""Regions of the outcome space, each with an outcome, a posterior and a score.

An outcome is a function of uniform numbers: the first few draw a parameter, and the rest are the
rows' noise. Cuts in those numbers therefore cut the outcome space, for any family, and they do
not move with X. The space is cut into a few slabs, and each slab into equal regions that hold one
Sobol point apiece. Points are numbered by taking the slabs in turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.errors import refuse_rounded
from botorch_bfap.base.noise import Stream, uniforms
from botorch_bfap.beliefs.root import Nodes, Root
from botorch_bfap.partition.batch import Batch, Outcomes, log_likelihood
from botorch_bfap.partition.ledger import Ledger, Stage, gather
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.pooling import Pool
from botorch_bfap.partition.posteriors import Posteriors, reweight
from botorch_bfap.partition.sharpening import sharpen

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
        self, batch: Batch, point: Tensor, wanted: Tensor, plan: Plan, allowance: Tensor
    ) -> tuple[Regions, list[Stage], Tensor]:
        """Survey the wanted ones of `B x R` points. Also return what is left of the allowance."""
        root, shared = self.root, self.root.shared(plan.shared, plan.seed)
        is_smooth = root.likelihood.traits(batch.X).smooth
        records, weight, sources = self._simulate(batch, point, plan.seed)
        records, weight = records if is_smooth else records.detach(), weight * wanted
        table = log_likelihood(*batch.law(root, shared), records, batch.counts)
        plain = reweight(table, shared.weights, rough=plan.rough)
        refuse_rounded(plain.log_evidence)
        pool = Pool(
            Outcomes(root, batch, records),
            shared,
            table.flatten(0, 1),
            plain,
            sources.flatten(0, 1),
        )
        ledger = Ledger(plain, point, weight, allowance - wanted.sum(-1), plan)
        if not root.is_finite:
            sharpen(ledger, pool)
        if not is_smooth and batch.X.requires_grad:
            # An outcome that cannot move with X must carry the gradient in its mass.
            evidence = gather(ledger.stages, lambda part: part.log_evidence[:, None])
            weight = weight * (evidence - evidence.detach()).exp().reshape_as(weight)
        scores = gather(ledger.stages, lambda part: self.score(part, shared))
        quality = (t.detach().reshape_as(weight) for t in (ledger.coarseness, ledger.missed))
        regions = Regions(
            point, weight, scores.unflatten(0, point.shape), *quality, records.detach()
        )  # type: ignore[call-arg]
        return regions, ledger.stages, ledger.left

    def _simulate(self, batch: Batch, point: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each point's records, its weight, and the parameter behind it."""
        root, rows = self.root, batch.X.shape[1]
        distinct, inverse = point.unique(return_inverse=True)
        count = 1 << max(self.slabs - 1, int(distinct[-1])).bit_length()
        used = root.dim + (len(root.mixture.weight) > 1)
        width = rows * root.likelihood.traits(batch.X).noise_width
        first = uniforms(count, used, seed, Stream.OUTCOMES, root.like)
        slab = (first[:, 0] * self.slabs).long()
        order = slab.argsort(stable=True).reshape(self.slabs, -1).T.flatten()
        key = ("sources", count, self.slabs, seed)
        nodes = root.cached(key, lambda: _unnormalised(root, first[order]))
        nodes = nodes.take(distinct, nodes.weights[distinct])
        noise = uniforms(count, used + width, seed, Stream.OUTCOMES, root.like, order[distinct])
        law, invalid = batch.law(root, nodes)
        records = law.simulate(noise[:, used:].reshape(1, len(nodes), rows, -1), batch.counts)
        batches = torch.arange(len(batch), device=point.device)[:, None]
        weight = nodes.weights[inverse]
        if invalid is not None:
            weight = weight * ~invalid[batches, inverse]
        return records[batches, inverse], weight, nodes.z[inverse]


def _unnormalised(root: Root, uniform: Tensor) -> Nodes:
    """Nodes whose weights do not depend on how many are drawn."""
    nodes = root.draw(uniform)
    ratio = (nodes.log_density - nodes.log_proposal).exp() * (nodes.weights > 0)
    return nodes.take(slice(None), torch.ones_like(ratio) if root.is_finite else ratio)
