"""Split the regions of greatest impact, until an accuracy is reached or the budget is spent."""

from collections.abc import Callable

import torch
from torch import Tensor

from botorch_bfap.base.numerics import arange, ramp
from botorch_bfap.beliefs.root import Root
from botorch_bfap.partition.average import Average
from botorch_bfap.partition.batch import Batch
from botorch_bfap.partition.ledger import Stage
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.regions import Regions, Score, Surveyor

SLABS = 8


class Splitting:
    """A partition of the outcomes of B batches. It starts coarse, and can be refined many times."""

    def __init__(
        self,
        root: Root,
        batch: Batch,
        plan: Plan,
        score: Score,
        controls: int,
        width: int,
        spent: Tensor,
    ) -> None:
        """The `controls` columns of the score that follow the gain must have mean zero.

        The score reads `width` numbers from each node, and `spent` is the work already done.
        """
        self.width = width
        self.batch, self.controls, self.slabs = batch, controls, min(SLABS, plan.coarse)
        self.surveyor = Surveyor(root, self.slabs, score)
        #: Regions in each slab. A fraction fades the last one in.
        self.sizes = root.like.new_full((len(batch), self.slabs), plan.coarse // self.slabs)
        self.spent = self.work = spent
        point = torch.arange(plan.coarse, device=spent.device).expand(len(batch), -1)
        everyone = torch.arange(len(batch), device=spent.device)
        #: The stages are those of the first block of regions.
        self.regions, self.stages = self._survey(everyone, point, point >= 0, plan)

    def _survey(
        self, index: Tensor, point: Tensor, wanted: Tensor, plan: Plan
    ) -> tuple[Regions, list[Stage]]:
        """Survey regions of some batches, in blocks that share what is left of the budget."""
        batch, parts = self.batch[index], []
        first: list[Stage] = []
        left, waiting = plan.budget - self.work[index], wanted.sum(-1)
        size = plan.block(batch.X.shape[1] + self.width)
        for own, chosen in zip(point.split(size, 1), wanted.split(size, 1)):
            allowance = (left * chosen.sum(-1)) // waiting.clamp_min(1)
            regions, stages, unused = self.surveyor(batch, own, chosen, plan, allowance)
            left, waiting = left - allowance + unused, waiting - chosen.sum(-1)
            parts.append(regions)
            first = first or stages
        self.work = self.work.index_put((index,), plan.budget - left)
        return Regions.joined(parts), first

    def average(self) -> Average:
        regions, slab = self.regions, self.regions.point % self.slabs
        fade = ramp(self.sizes.gather(1, slab) - regions.point // self.slabs, 0, 1)
        whole = self.sizes.detach().floor()
        mass = regions.weight * fade / (whole + ramp(self.sizes - whole, 0, 1)).gather(1, slab)
        controls = regions.scores[..., 1 : 1 + self.controls]
        return Average.of(mass, regions.scores[..., 0], controls)

    def split(self, plan: Plan, goal: Callable[[Tensor], Tensor]) -> Average:
        """Split until the standard error meets `goal(value)`, or the budget is spent."""
        average, held = self.average(), self.sizes.detach().ceil()
        extra = self._splits(average, plan, goal(average.value)).nan_to_num()
        if not extra.any():
            return average
        self.sizes = self.sizes + extra
        place = arange(int(self.sizes.detach().ceil().max()), held)[:, None]
        new = ((place >= held[:, None]) & (place < self.sizes.detach()[:, None])).flatten(1)
        (index,) = new.any(-1).nonzero(as_tuple=True)
        if len(index):
            new = new[index]
            point = (~new).byte().argsort(dim=-1, stable=True)[:, : int(new.sum(-1).max())]
            found = self._survey(index, point, new.gather(1, point), plan)[0]
            self.regions = Regions.joined([self.regions, found.among(len(held), index)])
        return self.average()

    def _splits(self, average: Average, plan: Plan, goal: Tensor) -> Tensor:
        """How many regions to add to each slab.

        A split's impact is the variance that it removes: (mass x spread)^2 of the region, where
        the spread is what the controls leave unexplained in its slab. Always taking the greatest
        ends with sizes in proportion to the slabs' spreads, so all splits are made in one round.
        """
        slab = self.regions.point % self.slabs
        variance = torch.zeros_like(self.sizes).scatter_add(1, slab, average.noise.square())
        variance = variance * self.sizes + torch.finfo(variance.dtype).tiny ** 0.5
        # A slab's few regions say little, so the other slabs get a say in its spread.
        spread = variance.lerp(variance.mean(-1, True), 0.5 if plan.best_first else 1.0).sqrt()
        wanted = spread * spread.sum(-1, keepdim=True) / goal[:, None].square()
        wanted = wanted + average.gap[:, None] * plan.budget / (2 * self.slabs)
        extra = (
            wanted.clamp(max(1, plan.coarse // self.slabs), 16 * plan.budget) - self.sizes
        ).clamp_min(0)
        # A round has a fixed cost, so it does not start for a small gain.
        extra = extra * ramp(extra.sum(-1) / self.sizes.sum(-1), 0.4, 0.8)[:, None]
        price = (self.work - self.spent) / self.sizes.detach().ceil().sum(-1)
        room = (plan.budget - self.work) / (1.1 * price) - 2 * self.slabs
        return extra * (room.clamp_min(0) / extra.sum(-1).clamp_min(1e-9)).clamp_max(1)[:, None]
