"""The gain of whole batches: by listing their outcomes where those are few, else by splitting."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from botorch_bfap.base.errors import UnresolvedError
from botorch_bfap.base.numerics import block_size, ramp
from botorch_bfap.beliefs.root import FOLDS, Nodes, Root
from botorch_bfap.estimation.scorer import Scorer
from botorch_bfap.estimation.tally import Audit, Partition, Tally, Term, combine, fold_errors
from botorch_bfap.partition.batch import Batch
from botorch_bfap.partition.listing import Listing, count_outcomes
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.splitting import Splitting


@dataclass(frozen=True)
class Whole:
    root: Root
    scorer: Scorer
    plan: Plan
    audit: bool
    tolerance: float | None = None

    @property
    def alone(self) -> Nodes:
        return self.root.shared(self.plan.shared_alone, self.plan.seed)

    def __call__(self, batch: Batch) -> Tally:
        batch = batch.checked(self.root.likelihood.traits(batch.X).aggregates)
        lens, rows = self.scorer.lens, batch.X.shape[1]
        most = self.plan.budget // (2 if lens is None or lens.is_cheap else 8)
        outcomes = count_outcomes(self.root, batch, self.alone, most)
        rest, spent = torch.ones_like(outcomes), torch.zeros_like(outcomes)
        terms: list[Term] = []
        (few,) = (outcomes <= most).nonzero(as_tuple=True)
        if len(few):
            cost = (int(outcomes[few].max()) + rows) * len(self.alone)
            for index in few.split(block_size(outcomes, cost)):
                listing = Listing.of(self.root, batch[index], self.alone, rough=self.plan.rough)
                tally, trust = self.listed(batch[index], listing)
                terms.append((index, trust, tally))
                rest = rest.index_put((index,), 1 - trust)
                spent[index] = outcomes[index]
        (many,) = rest.nonzero(as_tuple=True)
        if len(many):
            shared = len(self.root.shared(self.plan.shared, self.plan.seed))
            # Tables are passed over few times, so large blocks that spread the overhead win.
            local = self.plan.local * (self.plan.dim + 4 * self.scorer.width)
            cost = self.plan.coarse * (2 * shared + local + (self.plan.dim + 2) * rows) // 4
            for index in many.split(block_size(outcomes, cost)):
                splitting = self.coarse(batch[index], spent[index])
                terms.append((index, rest[index], self.refined(splitting)))
        return combine(len(batch), terms)

    def listed(self, batch: Batch, listing: Listing) -> tuple[Tally, Tensor]:
        """The gain, and how far to trust it: too few nodes for each outcome would bias it low."""
        mass = listing.mass
        scores = self.scorer(listing.posteriors, self.alone, audit=self.audit, controls=False)
        scores = scores.unflatten(0, mass.shape)
        value = (mass * scores[..., 0]).sum(-1)
        coarseness = (mass * listing.posteriors.concentration.reshape_as(mass)).sum(-1)
        trust = 1 - ramp(coarseness * (not self.root.is_finite), 0.02, 0.03)
        if not self.audit:
            return Tally(value), trust
        with torch.no_grad():
            # A fold has masses of its own, which offset the error in its posteriors.
            shared = listing.posteriors.shared
            assert shared is not None
            own = mass[..., None].expand(-1, -1, FOLDS)
            if not self.root.is_finite:
                own = own * FOLDS * shared.reshape(*mass.shape, FOLDS, -1).sum(-1)
            noise, bias = fold_errors(value, (own * scores[..., -FOLDS:]).sum(1))
            partition = partial(self._partition, batch, mass, scores[..., 0], listing.records)
            work = (mass > 0).sum(-1).to(mass)
            return Tally(value, Audit(noise, bias + self.slack(value), work, partition)), trust

    def coarse(self, batch: Batch, spent: Tensor) -> Splitting:
        score = partial(self.scorer, audit=self.audit)
        return Splitting(
            self.root, batch, self.plan, score, self.scorer.controls, self.scorer.width, spent
        )

    def refined(self, splitting: Splitting) -> Tally:
        splitting = copy.copy(splitting)
        splitting.stages = []
        average = splitting.split(self.plan, self._goal)
        regions, value = splitting.regions, average.value
        missed = (average.mass * regions.missed).sum(-1).clamp_min(0)
        self._refuse_unresolved((average.mass * regions.coarseness).sum(-1), missed, value)
        if not self.audit:
            return Tally(value)
        with torch.no_grad():
            each = (average.weights[..., None] * regions.scores[..., -FOLDS:]).nan_to_num()
            noise, bias = fold_errors(value, each.sum(1))
            # Noise that each region has on its own is in the spread below. Keep what they share.
            own = fold_errors(value, each.transpose(0, 1))[0].square().sum((0, 2))
            noise = (
                noise * (1 - own / (noise.square().sum(-1) + 1e-36)).clamp_min(0.2).sqrt()[:, None]
            )
            spread = value.new_zeros(len(value), int(regions.point.max()) + 1)
            spread.scatter_add_(1, regions.point, average.noise)
            # Few regions show little of their spread.
            few = 1 / average.mass.square().sum(-1)
            spread = spread * (1.8 + 12 / few)[:, None]
            bias = bias + self.slack(value) + value.abs() * 4 / (3 + few**3)
            # What rare outcomes hold of the gain, they also hold of the first control.
            unseen = (average.mass[..., None] * regions.scores[..., 1:2]).nan_to_num().sum((1, 2))
            bias = bias + 3 * average.gap * unseen.abs()
            if self.scorer.lens is None:
                bias = bias + missed * (1 + 30 * missed)
        gain = regions.scores[..., 0].detach()
        partition = partial(self._partition, splitting.batch, average.mass, gain, regions.records)
        audit = Audit(torch.cat([noise, spread], 1), bias, splitting.work, partition)

        def resume(budget: int, tolerance: float | None) -> Tally:
            plan = replace(self.plan, budget=budget)
            return replace(self, plan=plan, tolerance=tolerance).refined(splitting)

        return Tally(value, audit, resume)

    def _goal(self, value: Tensor) -> Tensor:
        if self.tolerance is not None:
            return torch.full_like(value, self.tolerance / 3)
        return self.scorer.goal(value) * self.plan.strictness

    def slack(self, value: Tensor) -> Tensor:
        """The error that no replicate shows: the root's own, the score's own, and rounding."""
        share = 0.0 if self.root.is_finite else 3e-4 / self.root.fit.efficiency
        share += self.scorer.lens.slack if self.scorer.lens else 0.0
        floor = self.scorer.lens.floor if self.scorer.lens else 0.0
        return share * value.abs() + floor + 64 * torch.finfo(value.dtype).eps

    def _refuse_unresolved(self, coarseness: Tensor, missed: Tensor, value: Tensor) -> None:
        if not value.isfinite().all():
            raise UnresolvedError(
                "The gain is not finite: an outcome or a target overflows somewhere in the prior. "
                "Use a less vague prior, or rescale X."
            )
        if (coarseness.max() > 0.2 or missed.max() > 0.08) and self.plan.coarse >= 16:
            raise UnresolvedError(
                "The posteriors after this batch are too narrow or irregular to integrate: they "
                f"keep about {1 / float(coarseness.max()):.0f} effective nodes and miss "
                f"{float(missed.max()):.0%} of their mass. They may have many modes, hard edges or "
                "a strongly curved ridge. Raise budget, score a smaller batch or tighten the prior."
            )

    def _partition(
        self, batch: Batch, mass: Tensor, gain: Tensor, records: Tensor, index: int
    ) -> Partition:
        traits = self.root.likelihood.traits(batch.X)
        outcomes = traits.outcome(records[index, None], batch.counts[index, None])[0].flatten(1)
        kept = mass[index] > 0
        return Partition(mass[index][kept].detach(), gain[index][kept].detach(), outcomes[kept])
