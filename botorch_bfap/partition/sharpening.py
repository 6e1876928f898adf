"""Give more nodes to the regions whose posteriors the shared nodes do not resolve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from botorch_bfap.base.numerics import moments, ramp
from botorch_bfap.partition import modes, propagation, ridges
from botorch_bfap.partition.gaussians import Gaussians, climb, rule
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.pooling import Pool
from botorch_bfap.partition.posteriors import Posteriors

MAX_COMPONENTS = 24
#: In more dimensions, weighted moments are noisier than the fit that they would replace.
MAX_REFIT_DIM = 8
#: Components for every region, when refinement is not best-first.
EVEN_COMPONENTS = 2


@dataclass
class Stage:
    """Posteriors for some regions. A region's shares sum to one over the stages."""

    index: Tensor
    share: Tensor
    posteriors: Posteriors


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


class Sharpening:
    """The posteriors of `B x R` regions, refined best-first within an allowance of updates.

    A new posterior fades in over a range of the test that calls for it, so that the result is
    continuous in X.
    """

    def __init__(
        self, pool: Pool, turn: Tensor, mass: Tensor, allowance: Tensor, plan: Plan
    ) -> None:
        """`turn` picks each region's rule. It and `mass` are `B x R`; the allowance is `B`."""
        self.plan, self.turn, self.left = plan, turn.flatten(), allowance
        self.mass = mass / mass.sum(-1, keepdim=True).clamp_min(1e-30)
        everywhere = torch.arange(mass.numel(), device=mass.device)
        self.stages = [Stage(everywhere, mass.new_ones(mass.numel()), pool.plain)]
        #: Each region's sum of squared weights, with its source counted as a node.
        self.coarseness = mass.new_zeros(mass.numel())
        #: The source's weight beyond what the nodes' own weights lead one to expect.
        self.missed = self.coarseness
        if pool.outcomes.root.is_finite:
            return
        self.coarseness = pool.plain.concentration
        strength = ramp(self.coarseness / pool.shared.weights.square().sum(), 1.7, 2.5)
        if not strength.any():
            return
        gaussians, is_curved = climb(pool.outcomes, pool.source, 2), everywhere >= 0
        pooled = self._start(pool, gaussians, strength)
        if self.need.any() and propagation.applies(pool.outcomes.traits):
            need = self._common_need()
            (index,) = self._afford(need * self.coarseness, 1).nonzero(as_tuple=True)
            if len(index):
                better, is_linear = propagation.propagate(
                    pool.outcomes.take(index), pool.source[index]
                )
                is_curved = is_curved.index_put((index,), ~is_linear)
                pooled = self._start(pool, gaussians.toward(index, better, need[index]), strength)
        rivals = self._rivals(pooled, everywhere, everywhere >= 0)
        unseen = self._follow_ridges(pooled, is_curved, *rivals)
        self._add_components(pooled, everywhere, unseen, *rivals)

    def _start(self, pool: Pool, gaussians: Gaussians, strength: Tensor) -> Pool:
        """Give every region its first local nodes, and see which need more."""
        pool = pool.with_nodes(gaussians, *self._rule(self.stages[0].index, 1), strength)
        self.stages[0].posteriors, doubt = pool.weighed
        posteriors = self.stages[0].posteriors
        self.coarseness = posteriors.concentration + doubt.square()
        self.missed = doubt - posteriors.concentration
        #: From 0 to 1, how much of each region's answer is still open to a better posterior.
        self.need = self._worthwhile(self._lack(self.coarseness, posteriors))
        return pool

    def _common_need(self) -> Tensor:
        """Where many regions fail, those that passed were lucky, and keeping them is a bias."""
        failing = (self.mass * self.need.reshape_as(self.mass)).sum(-1)
        common = ramp(failing, 0.2, 0.4).repeat_interleave(self.mass.shape[1])
        return self.need.maximum(common * self.stages[0].share)

    def _rule(self, index: Tensor, times: int, shift: int = 0) -> tuple[Tensor, Tensor]:
        plan = self.plan
        return rule(times * plan.local, plan.dim, plan.seed, self.turn[index] + shift, self.mass)

    def _lack(self, coarseness: Tensor, posteriors: Posteriors) -> Tensor:
        """Few effective nodes among many mean heavy-tailed weights, so the bar rises."""
        assert posteriors.local is not None
        return ramp(coarseness * (self.plan.effective * posteriors.local.shape[1]) ** 0.5, 2.0, 2.8)

    def _worthwhile(self, need: Tensor) -> Tensor:
        """Drop the needs of batches whose coarse regions together have a negligible impact."""
        if not self.plan.best_first:
            return torch.ones_like(need)
        # A region's error grows with its coarseness, and faster once only a few nodes count.
        impact = need * self.coarseness * (1 + 4 * self.coarseness)
        total = (self.mass * impact.reshape_as(self.mass)).sum(-1) * self.plan.effective
        return (need.reshape_as(self.mass) * ramp(total, 0.25, 0.5)[:, None]).flatten()

    def _afford(self, urgency: Tensor, cost: int) -> Tensor:
        """Pay for the regions of greatest impact that each batch can afford, and mark them."""
        impact = urgency.detach().reshape_as(self.mass) * self.mass.detach()
        order = impact if self.plan.best_first else impact.sign()
        rank = order.argsort(dim=-1, descending=True, stable=True).argsort(-1)
        chosen = (impact > 0) & (rank < (self.left // cost)[:, None])
        self.left = self.left - cost * chosen.sum(-1)
        return chosen.flatten()

    def _everywhere(self, index: Tensor, values: Tensor) -> Tensor:
        return torch.zeros_like(self.need).index_put((index,), values.to(self.need))

    def _offer(
        self, index: Tensor, posteriors: Posteriors, doubt: Tensor, forced: Tensor
    ) -> Tensor:
        """Let new posteriors take over where they are needed and better. Return their shares."""
        coarseness = posteriors.concentration + doubt.square()
        better = ramp(self.coarseness[index] / coarseness, 0.7, 1.0).nan_to_num()
        share = (self.need[index] * better).masked_fill(forced, 1.0)
        taken = self._everywhere(index, share)
        for stage in self.stages:
            stage.share = stage.share * (1 - taken[stage.index])
        self.stages.append(Stage(index, share, posteriors))
        mix = lambda old, new: old.lerp(self._everywhere(index, new.nan_to_num()), taken)
        self.missed = mix(self.missed, doubt - posteriors.concentration)
        self.coarseness = mix(self.coarseness, coarseness)
        left_open = self._everywhere(index, share * self._lack(coarseness, posteriors).nan_to_num())
        self.need = self._worthwhile((self.need - taken).clamp_min(0) + left_open)
        return taken

    def _follow_ridges(
        self, pool: Pool, is_curved: Tensor, start: Tensor, is_rival: Tensor
    ) -> Tensor:
        """Return which regions are still to be searched for other modes."""
        taken, root = torch.zeros_like(self.need), pool.outcomes.root
        times = 3 if root.dim <= 12 else 2
        # Given its hyperparameters a model is nearly linear, so fewer Newton steps will do.
        for find_axes, steps in (
            (partial(ridges.hierarchy_axes, root), 2),
            (ridges.principal_axes, 3),
        ):
            if not self.need.any():
                break
            need, gaussians = self._common_need() * is_curved, pool.components[0].gaussians
            axes, stiff = find_axes(gaussians)
            need = need * stiff.any(-1)
            (rows,) = (is_rival & (need > 0)).nonzero(as_tuple=True)
            if len(rows):
                free = axes[rows] * stiff[rows, None]
                need = need.index_put(
                    (rows[modes.is_other_branch(pool, rows, start[rows], free)],),
                    need.new_zeros(()),
                )
            chosen = self._afford(need * self.coarseness, 2)
            (index,) = chosen.nonzero(as_tuple=True)
            if len(index):
                self.need = need.where(chosen, self.need)
                own = pool.outcomes.take(index), gaussians[index], pool.source[index]
                found = ridges.follow(
                    *own, (axes[index], stiff[index]), steps, *self._rule(index, times)
                )
                taken = taken.maximum(self._offer(index, *found, forced=index < 0))
        return taken < 0.5

    def _add_components(
        self, pool: Pool, index: Tensor, unseen: Tensor, start: Tensor, is_rival: Tensor
    ) -> None:
        """Add a Gaussian a round: at another mode if one shows, or else at the weighted moments."""
        refits = self.plan.dim <= MAX_REFIT_DIM
        for done in range(1, MAX_COMPONENTS if self.plan.best_first else EVEN_COMPONENTS):
            is_rival = is_rival & unseen[index]
            # A Gaussian can only look better than a followed ridge by missing part of it.
            urgency = (self.need * self.coarseness * unseen)[index] * (
                refits or done < 4
            ) + is_rival
            if not urgency.any():
                return
            urgency = urgency * (done < MAX_COMPONENTS - 1)
            chosen = self._afford(self._everywhere(index, urgency), 1)[index]
            # If the newest mode held as much as those before it, there may be many more.
            unreached = is_rival * ~chosen * (done * _newest_share(pool)).clamp_max(1)
            self.missed = self.missed.index_add(0, index, unreached.detach())
            (kept,) = chosen.nonzero(as_tuple=True)
            if not len(kept):
                return
            index, pool, start, is_rival = index[kept], pool[kept], start[kept], is_rival[kept]
            gaussians = _by_moments(pool) if refits else pool.components[0].gaussians
            if is_rival.any():
                (rivals,) = is_rival.nonzero(as_tuple=True)
                peaks = climb(pool.outcomes.take(rivals), start[rivals], 7, search=True)
                gaussians = gaussians.toward(rivals, peaks, torch.ones_like(peaks.mean[:, 0]))
            strength = torch.ones_like(start[:, 0])
            pool = pool.with_nodes(gaussians, *self._rule(index, 2, done), strength)
            self._offer(index, *pool.weighed, forced=is_rival)
            start, is_rival = self._rivals(pool, index, unseen)

    @torch.no_grad()
    def _rivals(self, pool: Pool, index: Tensor, unseen: Tensor) -> tuple[Tensor, Tensor]:
        """For each region, a shared node that may lie on another mode, and whether it does."""
        found = unseen[index] & ((pool.plain.concentration > 1 / 30) | (self.need[index] > 0))
        if not found.any():
            return pool.source, found
        scores, is_suspect = modes.suspects(pool)
        found &= is_suspect
        suspected = (self._everywhere(index, found).reshape_as(self.mass) * self.mass).sum(-1)
        found &= (suspected > 0.02)[index // self.mass.shape[1]]
        if not found.any():
            return pool.source, found
        (rows,) = found.nonzero(as_tuple=True)
        start = pool.source.index_put((rows,), pool.shared.z[scores[rows].argmax(-1)])
        return start, found.index_put((rows,), modes.lies_beyond_valley(pool, rows, start[rows]))


def _newest_share(pool: Pool) -> Tensor:
    local = pool.weighed[0].local
    assert local is not None
    return local[:, -pool.components[-1].size :].sum(-1)


def _by_moments(pool: Pool) -> Gaussians:
    """Match the weighted nodes, keeping the last Gaussian's shape where few of them count.

    The source has no say, so that it remains a fair test of the result.
    """
    posteriors = pool.weighed[0]
    mean, covariance = moments(*posteriors.points(pool.shared)[:2])
    dim, coarseness = mean.shape[1], posteriors.concentration[:, None, None]
    inertia = 1 / (1 + 1 / ((dim + 1) * coarseness))
    last = pool.components[-1]
    # If one node in m counts, the posterior fills about one m-th of the volume that was tried.
    shrink = (last.size * coarseness / 2).clamp_min(1) ** (-2 / dim)
    covariance = torch.lerp(covariance, last.gaussians.covariance * shrink, inertia)
    return Gaussians.from_covariance(mean, 1.3 * covariance)
