"""Give more nodes to the regions whose posteriors the shared nodes do not resolve."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.numerics import moments, ramp
from botorch_bfap.beliefs.root import Nodes
from botorch_bfap.partition import ridges
from botorch_bfap.partition.batch import Outcomes
from botorch_bfap.partition.gaussians import Gaussians, climb, height, rule
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.pooling import Pool
from botorch_bfap.partition.posteriors import Posteriors

MAX_COMPONENTS = 24
#: Shared nodes that are examined as starts towards another mode.
SCOUTS = 32


@dataclass
class Stage:
    """Posteriors for some regions. A region's shares sum to one over the stages."""

    index: Tensor
    share: Tensor
    posteriors: Posteriors


class Sharpening:
    """The posteriors of `B x R` regions, refined best-first within an allowance of updates.

    A new posterior fades in over a range of the test that calls for it, so that the result is
    continuous in X.
    """

    def __init__(
        self,
        outcomes: Outcomes,
        shared: Nodes,
        plain: Posteriors,
        sources: Tensor,
        turn: Tensor,
        mass: Tensor,
        allowance: Tensor,
        plan: Plan,
    ) -> None:
        """Sources are `P x d`; turn and mass are `B x R`; the allowance is `B`."""
        self.plan, self.turn, self.mass = plan, turn.flatten(), mass
        self.left = allowance
        everywhere = torch.arange(mass.numel(), device=mass.device)
        ones = torch.ones_like(plain.log_evidence)
        self.stages = [Stage(everywhere, ones, plain)]
        #: Each region's sum of squared weights, with its source counted as a node.
        self.coarseness = torch.zeros_like(ones)
        #: The source's weight beyond what the nodes' own weights lead one to expect.
        self.missed = torch.zeros_like(ones)
        if outcomes.root.is_finite:
            return
        self.coarseness = plain.concentration
        strength = ramp(plain.concentration / shared.weights.square().sum(), 2.0, 3.5)
        if not strength.any():
            return
        pool = Pool(outcomes, shared, plain, sources)
        pool = pool.with_nodes(climb(outcomes, sources, 2), *self._rule(everywhere, 1), strength)
        posteriors, doubt = pool.weighed
        self.stages = [Stage(everywhere, ones, posteriors)]
        self.coarseness = posteriors.concentration + doubt.square()
        self.missed = doubt - posteriors.concentration
        unseen = self._follow_ridges(pool)
        self._add_components(pool, everywhere, unseen)

    def _rule(self, index: Tensor, times: int, shift: int = 0) -> tuple[Tensor, Tensor]:
        plan = self.plan
        return rule(times * plan.local, plan.dim, plan.seed, self.turn[index] + shift, self.mass)

    def _need(self) -> Tensor:
        """From 0 to 1, how badly each region lacks effective nodes."""
        return ramp(self.coarseness * self.plan.local, 2.0, 2.8)

    def _afford(self, urgency: Tensor, cost: int) -> Tensor:
        """Pay for the regions of greatest impact that each batch can afford, and mark them."""
        impact = urgency.detach().reshape_as(self.mass) * self.mass.detach()
        rank = impact.argsort(dim=-1, descending=True, stable=True).argsort(-1)
        chosen = (impact > 0) & (rank < (self.left // cost)[:, None])
        self.left = self.left - cost * chosen.sum(-1)
        return chosen.flatten()

    def _offer(
        self, index: Tensor, posteriors: Posteriors, doubt: Tensor, forced: Tensor | None = None
    ) -> Tensor:
        """Let new posteriors take over where they are needed and better. Return their share."""
        coarseness, before = posteriors.concentration + doubt.square(), self.coarseness[index]
        share = self._need()[index] * ramp(before / coarseness, 0.7, 1.0).nan_to_num()
        if forced is not None:
            share = share.masked_fill(forced, 1.0)
        taken = torch.zeros_like(self.coarseness).index_put((index,), share)
        for stage in self.stages:
            stage.share = stage.share * (1 - taken[stage.index])
        self.stages.append(Stage(index, share, posteriors))
        missed = torch.lerp(self.missed[index], doubt - posteriors.concentration, share)
        self.missed = self.missed.index_put((index,), missed)
        self.coarseness = self.coarseness.index_put((index,), before.lerp(coarseness, share))
        return taken

    def _follow_ridges(self, pool: Pool) -> Tensor:
        """Return which regions are still to be searched for other modes."""
        need = self._need()
        index = need.nonzero()[:, 0]
        if not len(index):
            return need == 0
        gaussians = pool.components[0].gaussians
        thin = torch.zeros_like(need).index_put((index,), ridges.is_thin(gaussians[index]).to(need))
        index = self._afford(thin * self.coarseness, 2).nonzero()[:, 0]
        if not len(index):
            return need >= 0
        outcomes, source = pool.outcomes.take(index), pool.source[index]
        found = ridges.follow(outcomes, gaussians[index], source, *self._rule(index, 4))
        return self._offer(index, *found) < 0.5

    def _add_components(self, pool: Pool, index: Tensor, unseen: Tensor) -> None:
        """Add a Gaussian a round: at another mode if one shows, or else at the weighted moments."""
        for done in range(1, MAX_COMPONENTS):
            start, is_rival = _rivals(pool, unseen[index])
            urgency = (self._need() * self.coarseness)[index] + is_rival
            if not urgency.any():
                return
            chosen = self._afford(torch.zeros_like(self.missed).index_put((index,), urgency), 1)
            chosen = chosen[index]
            # A mode that was seen and not reached may hold as much as the newest one.
            unreached = is_rival * ~chosen * _newest_share(pool)
            self.missed = self.missed.index_add(0, index, unreached.detach())
            kept = chosen.nonzero()[:, 0]
            if not len(kept):
                return
            index, pool, start, is_rival = index[kept], pool[kept], start[kept], is_rival[kept]
            gaussians = _by_moments(pool)
            if is_rival.any():
                (rivals,) = is_rival.nonzero(as_tuple=True)
                modes = climb(pool.outcomes.take(rivals), start[rivals], 7, search=True)
                gaussians = Gaussians(
                    gaussians.mean.index_put((rivals,), modes.mean),
                    gaussians.factor.index_put((rivals,), modes.factor),
                )
            pool = pool.with_nodes(
                gaussians, *self._rule(index, 2, done), torch.ones_like(start[:, 0])
            )
            self._offer(index, *pool.weighed, forced=is_rival)


def _newest_share(pool: Pool) -> Tensor:
    local = pool.weighed[0].local
    assert local is not None
    return local[:, -pool.components[-1].size :].sum(-1)


def _by_moments(pool: Pool) -> Gaussians:
    """Match the weighted nodes and the source. Where few count, close in on them instead."""
    posteriors, doubt = pool.weighed
    weights, z = posteriors.points(pool.shared)
    weights = torch.cat([weights * (1 - doubt[:, None]), doubt[:, None]], 1)
    mean, covariance = moments(weights, torch.cat([z, pool.source[:, None]], 1))
    coarseness = weights.square().sum(-1)[:, None, None]
    inertia = 1 / (1 + 1 / ((mean.shape[1] + 1) * coarseness))
    before = pool.components[-1].gaussians.covariance
    shrink = (pool.components[-1].size * coarseness / 2).clamp_min(1) ** (-2 / mean.shape[1])
    return Gaussians.from_covariance(mean, 1.2 * torch.lerp(covariance, before * shrink, inertia))


@torch.no_grad()
def _rivals(pool: Pool, unseen: Tensor) -> tuple[Tensor, Tensor]:
    """For each region, a shared node that may lie on another mode, and whether it does.

    Such a node fits the outcome about as well as any, the Gaussians so far say that it should
    not, and a valley parts it from the nearest of them.
    """
    log_likelihood, shared = pool.plain.shared_log_likelihood, pool.shared
    assert log_likelihood is not None
    found = unseen & (pool.plain.concentration > 1 / 30)
    if not found.any():
        return pool.source, found
    tops, within = log_likelihood.unflatten(1, (SCOUTS, -1)).max(-1)
    scouts = within + torch.arange(0, len(shared), len(shared) // SCOUTS, device=tops.device)
    z, level = shared.z[scouts], tops + shared.log_density[scouts]
    first = pool.components[0].gaussians
    deficit = pool.weighed[0].log_evidence[:, None] + first.log_peak - level
    distances = torch.stack([part.gaussians.distance(z) for part in pool.components])
    distance, nearest = distances.min(0)
    plausible = deficit < 6 * deficit.amin(-1, keepdim=True).clamp_min(0) + 4
    deficit = deficit.masked_fill(~plausible | (deficit > 0.3 * distance - 3), torch.inf)
    lowest, best = deficit.min(-1)
    rows = torch.arange(len(z), device=z.device)
    start, found = z[rows, best], found & lowest.isfinite()
    (suspects,) = found.nonzero(as_tuple=True)
    if len(suspects):
        means = torch.stack([part.gaussians.mean for part in pool.components])
        mode, way = means[nearest[rows, best], rows], z.new_tensor([[0.15], [0.3], [0.5], [0.7]])
        path = torch.lerp(start[suspects, None], mode[suspects, None], way)
        along = torch.cat(
            [level[rows, best][suspects, None], height(pool.outcomes.take(suspects), path)], 1
        )
        found[suspects] = (along.cummax(-1).values - along).amax(-1) > 1
    return start, found
