"""Split the outcome space best-first, and score each region's posterior.

An outcome is a function of uniform numbers: the first few draw a parameter, and the rest are the
rows' noise. Cuts in those numbers therefore cut the outcome space, for any family, and they do
not move with X. The coarse partition has a few slabs, each cut into equal regions that hold one
Sobol point apiece. Splitting a slab's regions takes its next points.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from botorch_bfap.base.noise import Stream, uniforms
from botorch_bfap.base.numerics import arange, eye, ramp
from botorch_bfap.beliefs.root import Nodes, Root
from botorch_bfap.partition.batch import Batch, Outcomes, log_likelihood
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.posteriors import Posteriors, reweight
from botorch_bfap.partition.sharpening import Sharpening, Stage

SLABS = 8

#: Maps posteriors to a row of numbers each: the gain, then columns that the caller defines.
Score = Callable[[Posteriors, Nodes], Tensor]


@dataclass(frozen=True)
class Regions:
    """`B x R` regions with their scores. Weights are proportional to mass within a slab."""

    point: Tensor  # B x R, each region's place in the slab-by-slab order of the Sobol points
    weight: Tensor  # B x R
    scores: Tensor  # B x R x columns
    coarseness: Tensor  # B x R
    missed: Tensor  # B x R
    records: Tensor  # B x R x k x S

    def joined(self, other: "Regions") -> "Regions":
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Regions(*(torch.cat(pair, 1) for pair in pairs))


def sources(root: Root, count: int, slabs: int, seed: int, noise: int) -> tuple[Nodes, Tensor]:
    """The parameters and `noise` uniform numbers of the first points, taking the slabs in turn."""
    count = 1 << (count - 1).bit_length()
    used = root.dim + (len(root.mixture.weight) > 1)
    u = uniforms(count, used + noise, seed, Stream.OUTCOMES, root.like)
    order = (u[:, 0] * slabs).long().argsort(stable=True).reshape(slabs, -1).T.flatten()
    nodes = root.cached(("sources", count, slabs, seed), lambda: _unnormalised(root, u[order]))
    return nodes, u[order, used:]


def _unnormalised(root: Root, uniform: Tensor) -> Nodes:
    """Nodes whose weights do not depend on how many are drawn."""
    nodes = root.draw(uniform)
    ratio = (nodes.log_density - nodes.log_proposal).exp() * (nodes.weights > 0)
    return nodes.take(slice(None), torch.ones_like(ratio) if root.is_finite else ratio)


class Splitting:
    """A partition of the outcomes of B batches, which can be refined again and again."""

    def __init__(
        self, root: Root, batch: Batch, plan: Plan, score: Score, controls: int, spent: Tensor
    ) -> None:
        """The `controls` columns of the score that follow the gain must have mean zero."""
        self.root, self.batch, self.score, self.controls = root, batch, score, controls
        self.slabs = min(SLABS, plan.coarse)
        #: Regions in each slab. A fraction fades the last one in.
        self.sizes = root.like.new_full((len(batch), self.slabs), plan.coarse // self.slabs)
        self.spent = self.work = spent
        point = torch.arange(plan.coarse, device=root.like.device)
        self.regions, self.stages = self._evaluate(point, None, plan)

    def _evaluate(
        self, point: Tensor, wanted: Tensor | None, plan: Plan
    ) -> tuple[Regions, list[Stage]]:
        """Simulate an outcome in each region, and score its posterior."""
        root, batch = self.root, self.batch
        found = imagine(root, batch, plan, point, wanted, self.slabs, plan.budget - self.work)
        sharpening, shared = found.sharpening, found.shared
        self.work = plan.budget - sharpening.left
        scores = gather(sharpening.stages, lambda part: self.score(part, shared))
        shape = found.weight.shape
        return Regions(
            point.expand(shape),
            found.weight,
            scores.unflatten(0, shape),
            sharpening.coarseness.detach().reshape(shape),
            sharpening.missed.detach().reshape(shape),
            found.records.detach(),
        ), sharpening.stages

    def average(self) -> "Average":
        regions, slab = self.regions, self.regions.point % self.slabs
        fade = ramp(self.sizes.gather(1, slab) - regions.point // self.slabs, 0, 1)
        fade = fade * (regions.weight != 0)
        whole = self.sizes.detach().floor()
        mass = regions.weight * fade / (whole + ramp(self.sizes - whole, 0, 1)).gather(1, slab)
        controls = regions.scores[..., 1 : 1 + self.controls]
        return Average.of(mass, regions.scores[..., 0], controls)

    def split(self, plan: Plan, goal: Callable[[Tensor], Tensor], even: bool = False) -> "Average":
        """Split until the standard error meets `goal(value)`, or the budget is spent.

        A split's impact is the variance that it removes: (mass x spread)^2 of the region, where
        the spread is what the controls leave unexplained in its slab. Always taking the greatest
        ends with sizes in proportion to the slabs' spreads, so all splits are made in one round.
        """
        average, held = self.average(), self.sizes.detach().ceil()
        slab = self.regions.point % self.slabs
        variance = torch.zeros_like(held).scatter_add(1, slab, average.noise.square()) * self.sizes
        # A slab's few regions say little, so the other slabs get a say in its spread.
        variance = torch.lerp(variance, variance.mean(-1, keepdim=True), 1.0 if even else 0.5)
        spread = (variance + torch.finfo(held.dtype).tiny ** 0.5).sqrt()
        wanted = spread * spread.sum(-1, keepdim=True) / goal(average.value)[:, None].square()
        floor = max(1, plan.coarse // self.slabs)
        extra = (wanted.clamp_min(floor) - self.sizes).clamp_min(0)
        # A round has a fixed cost, so it starts only for a gain of a third or more.
        extra = extra * ramp(extra.sum(-1) / self.sizes.sum(-1), 0.3, 0.6)[:, None]
        room = (plan.budget - self.work) * held.sum(-1) / (self.work - self.spent) - 2 * self.slabs
        extra = extra * (room.clamp_min(0) / extra.sum(-1).clamp_min(1e-9)).clamp_max(1)[:, None]
        if not extra.any():
            return average
        self.sizes = self.sizes + extra
        place = arange(int(self.sizes.detach().ceil().max()), held)[:, None]
        new = ((place >= held[:, None]) & (place < self.sizes.detach()[:, None])).flatten(1)
        longest = int(new.sum(-1).max())
        if longest:
            point = (~new).byte().argsort(dim=-1, stable=True)[:, :longest]
            self.regions = self.regions.joined(self._evaluate(point, new.gather(1, point), plan)[0])
        return self.average()


@dataclass(frozen=True)
class Imagined:
    records: Tensor  # B x R x k x S
    weight: Tensor  # B x R
    shared: Nodes
    sharpening: Sharpening


def imagine(
    root: Root,
    batch: Batch,
    plan: Plan,
    point: Tensor,
    wanted: Tensor | None,
    slabs: int,
    allowance: Tensor,
) -> Imagined:
    """Simulate the outcomes at `R` or `B x R` points, and find their posteriors."""
    traits, rows = root.likelihood.traits(batch.X), batch.X.shape[1]
    nodes, noise = sources(root, int(point.max()) + 1, slabs, plan.seed, rows * traits.noise_width)
    shape = (len(batch), point.shape[-1])
    distinct, inverse = point.unique(return_inverse=True)
    law, invalid = batch.law(root, nodes.take(distinct, nodes.weights[distinct]))
    records = law.simulate(noise[distinct].reshape(1, len(distinct), rows, -1), batch.counts)
    weight = nodes.weights[distinct].expand(len(batch), -1)
    if invalid is not None:
        weight = weight * ~invalid
    if wanted is not None:
        batches = torch.arange(len(batch), device=point.device)[:, None]
        records, weight = records[batches, inverse], weight[batches, inverse] * wanted
    if not traits.smooth:
        records = records.detach()

    shared = root.shared(plan.shared, plan.seed)
    table = log_likelihood(*batch.law(root, shared), records, batch.counts)
    sharpening = Sharpening(
        Outcomes(root, batch, records),
        shared,
        reweight(table.flatten(0, 1), shared.weights),
        nodes.z[point.expand(shape).flatten()],
        point.expand(shape),
        weight,
        allowance - (weight > 0).sum(-1),
        plan,
    )
    if not traits.smooth and batch.X.requires_grad:
        # An outcome that cannot move with X must carry the gradient in its mass.
        evidence = gather(sharpening.stages, lambda part: part.log_evidence[:, None])
        weight = weight * (evidence - evidence.detach()).exp().reshape(shape)
    return Imagined(records, weight, shared, sharpening)


def gather(stages: list[Stage], fn: Callable[[Posteriors], Tensor]) -> Tensor:
    """Evaluate `P x columns` numbers stage by stage, and mix them by share."""
    first, *later = stages
    total = fn(first.posteriors)
    if later:
        total = total * first.share[:, None]
    for stage in later:
        (used,) = stage.share.nonzero(as_tuple=True)
        if len(used):
            part = fn(stage.posteriors[used]) * stage.share[used, None]
            total = total.index_add(0, stage.index[used], part)
    return total


@dataclass(frozen=True)
class Average:
    """A mean over regions, less what controls of known mean zero explain."""

    value: Tensor  # B
    mass: Tensor  # B x R, summing to one
    weights: Tensor  # B x R: the masses, adjusted so that the controls average to zero
    noise: Tensor  # B x R: each region's share of the error. The squares sum to the variance.

    @staticmethod
    def of(mass: Tensor, gain: Tensor, controls: Tensor) -> "Average":
        mass = mass / mass.sum(-1, keepdim=True)
        gain, controls = gain.where(mass > 0, 0.0), controls.where(mass[..., None] > 0, 0.0)
        mean = mass[:, None] @ controls
        centred = controls - mean
        scale = (mass[:, None] @ centred.square() + 1e-26).rsqrt()
        centred, mean = centred * scale, mean * scale
        weighted = (centred * mass[..., None]).mT
        gram = weighted @ centred + 1e-3 * eye(controls.shape[-1], mass)
        projection = torch.linalg.solve_ex(gram, weighted)[0]
        weights = mass - (mean @ projection)[:, 0]
        leverage = mass + (centred * projection.mT).sum(-1)
        residual = gain - (mass * gain).sum(-1, keepdim=True)
        residual = residual - (centred @ (projection @ residual[..., None]))[..., 0]
        noise = weights * residual / (1 - leverage).clamp_min(0.1)
        return Average((weights * gain).sum(-1), mass, weights, noise)
