"""The pool path of a GP classifier: what one more label adds, for many candidates at once.

The pending labels are partitioned once, and each region's posterior is replaced by the Gaussian
with its moments. Under a Gaussian, the probit link gives the law of a label in closed form, and
that of two labels by a short integral.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from botorch_bfap.base.numerics import arange, block_size, eye, invert_lower, moments, safe_log
from botorch_bfap.beliefs.root import Root
from botorch_bfap.estimation.pool import Pool
from botorch_bfap.estimation.scorer import Scorer
from botorch_bfap.estimation.tally import Audit, Partition, Tally, Term, combine
from botorch_bfap.estimation.whole import Whole
from botorch_bfap.gp.channels import ProbitChannel, normal_cdf
from botorch_bfap.gp.engine import Pending, ProcessEngine, Request, added
from botorch_bfap.gp.latent import LatentEngine, LatentTargetEngine, whitened_rows
from botorch_bfap.gp.process import Moments
from botorch_bfap.partition.batch import Batch
from botorch_bfap.partition.plan import DEFAULT_BUDGET, Plan

#: From this budget on, rows are scored whole, since no budget removes the Gaussians' error.
WHOLE_BUDGET = 8 * DEFAULT_BUDGET


@dataclass(frozen=True)
class _Regions:
    """R regions of the p pending labels, with the moments of theta in each."""

    whiten: Tensor  # p x p: turns covariances with the pending rows into loadings on theta
    mass: Tensor  # R
    labels: Tensor  # R x p
    mean: Tensor  # R x p
    learnt: Tensor  # R x p x p, the drop in theta's covariance
    targets: Tensor  # p x T, the targets' loadings on theta

    @staticmethod
    def whole_space(like: Tensor, targets: int) -> "_Regions":
        """The one region that there is with nothing pending."""
        shapes = (1, 0), (1, 0), (1, 0, 0), (0, targets)
        return _Regions(like.new_zeros(0, 0), like.new_ones(1), *map(like.new_zeros, shapes))

    @staticmethod
    def of(own: Moments, counts: Tensor, root: Root, plan: Plan) -> "_Regions":
        rows = Batch(whitened_rows(own), counts)
        # Only the first regions are used, so the loosest tolerance saves splitting them further.
        whole = Whole(root, Scorer(root, None, plan), plan, audit=False, tolerance=1e9)
        beliefs = Pool.of(whole, rows, rows).beliefs
        assert beliefs.records is not None
        labels = beliefs.records[..., 0] / counts.clamp_min(1)
        mean, covariance = moments(beliefs.weights, beliefs.theta["z"][:, None])
        learnt = eye(root.dim, mean) - covariance.flatten(0, 1)
        whiten, mass = invert_lower(rows.X[0, :, 1:]), beliefs.mass.flatten()
        return _Regions(whiten, mass, labels, mean.flatten(0, 1), learnt, whiten @ own.cross[0, 0])

    def loadings(self, own: Moments) -> Tensor:
        """The `p x C` loadings of single rows on theta."""
        return self.whiten @ own.cross[0, :, 0, : len(self.whiten)].T

    def scaled(self, mean: Tensor, variance: Tensor, loadings: Tensor) -> tuple[Tensor, Tensor]:
        """For n rows with `p x n` loadings, the `R x n` probits of a one, and their scales."""
        scale = (1 + variance - ((self.learnt @ loadings) * loadings).sum(1)).rsqrt()
        return (mean + self.mean @ loadings) * scale, scale


@dataclass
class _State:
    """The pending rows, and what single rows have needed of them so far."""

    batch: Batch | None
    pending: Pending
    regions: _Regions | None = None
    #: The pending rows' own gain, with and without an audit.
    base: dict[bool, Tally] = field(default_factory=dict)


class ProbitEngine(ProcessEngine[_State]):
    """Scores single rows by one step, and hands every other batch to a whole-batch engine."""

    def _bind(self) -> Tensor | None:
        kind = LatentEngine if self.target is None else LatentTargetEngine
        self.whole = kind(self.process, self.target, self.budget, self.seed)
        return self.whole.anchors

    def _prepare(self, pending: Batch | None) -> _State:
        return _State(pending, self._with_anchors(pending))

    def _tally(self, batch: Batch, state: _State, request: Request) -> Tally:
        can_step = batch.X.shape[1] == 1 and self.budget < WHOLE_BUDGET
        is_step, terms = (batch.counts[:, 0] == 1) & can_step, list[Term]()
        if len(others := (~is_step).nonzero()[:, 0]):
            tally = self.whole.tally(batch[others], state.batch, **vars(request))
            terms.append((others, 1.0, tally))
        if len(single := is_step.nonzero()[:, 0]):
            own, audit = self.process.at(batch.X[single], state.pending.anchors), request.audit
            state.regions = state.regions or self._partition(state.pending)
            tally = self._steps(own, state.regions, audit)
            if state.batch is not None and not request.incremental:
                if audit not in state.base:
                    state.base[audit] = self.whole.tally(state.batch, None, audit=audit)
                tally = added((1.0, tally), (1.0, state.base[audit]))
            terms.append((single, 1.0, tally))
        return combine(len(batch), terms)

    @torch.no_grad()
    def _partition(self, pending: Pending) -> _Regions:
        if pending.moments is None or pending.counts is None:
            targets = 0 if self.anchors is None else len(self.anchors)
            return _Regions.whole_space(self.process.like, targets)
        root = self.whole.whitened.root(pending.counts.shape[1])
        plan = Plan(self.budget, self.seed, root.dim)
        return _Regions.of(pending.moments, pending.counts, root, plan)

    def _steps(self, own: Moments, regions: _Regions, audit: bool) -> Tally:
        about = self._about_latent if self.target is None else self._about_targets
        known, width = regions.mean.shape[1], own.cross.shape[-1]
        blocks = own.split(block_size(regions.mass, 16 * len(regions.mass) * (1 + width)))
        gain = torch.cat([about(block, regions) for block in blocks])
        value = gain @ regions.mass
        if not audit:
            return Tally(value)
        gain, size, variance = gain.detach(), value.detach(), own.covariance.detach().flatten()
        is_listed = len(regions.mass) == 2**known
        noise = 2 * regions.mass * (gain - size[:, None]) * (not is_listed)
        # Labels skew a latent value the more, the wider it is and the closer to their own.
        explained = regions.loadings(own).detach().square().sum(0)
        slack = (0.1 if self.target is None else 0.6) * explained / (4 + variance)
        bias = size * (slack + 1e-3) + 64 * torch.finfo(size.dtype).eps
        work, mass = torch.full_like(size, len(regions.mass)), regions.mass.clamp_min(0)
        partition = lambda index: Partition(mass / mass.sum(), gain[index], regions.labels)
        return Tally(value, Audit(noise, bias, work, partition))

    def _about_latent(self, own: Moments, regions: _Regions) -> Tensor:
        """I(f; y | pending labels) = I(f; y) - I(y; pending labels), as `C x R` terms."""
        mean, variance = own.mean[0], own.covariance[0, :, 0]
        probit = regions.scaled(mean.T, variance.T, regions.loadings(own))[0].T
        after, mass = normal_cdf(torch.stack([probit, -probit])), regions.mass.abs()
        before = (after @ mass / mass.sum())[..., None]
        shared = (after * (safe_log(after) - safe_log(before))).sum(0)
        return label_information(mean, variance) - shared

    def _about_targets(self, own: Moments, regions: _Regions) -> Tensor:
        """The mean of I(y*; y) over the targets in each region: `C x R`."""
        assert isinstance(self.whole, LatentTargetEngine)
        channel, ours = self.whole.channel, regions.loadings(own)
        assert isinstance(channel, ProbitChannel)
        to_targets, theirs = own.cross[0, :, 0, len(ours) :], regions.targets
        h, scale = regions.scaled(own.mean[0].T, own.covariance[0, :, 0].T, ours)
        k, target_scale = regions.scaled(channel.mean, channel.sd.square(), theirs)
        covariance = to_targets - (ours.T @ regions.learnt) @ theirs
        correlation = covariance * scale[..., None] * target_scale[:, None]
        return (pair_information(h[..., None], k[:, None], correlation) @ channel.weights).T


def label_information(mean: Tensor, variance: Tensor) -> Tensor:
    """I(f; y) for `C x 1` latent values f ~ N(mean, variance) and y ~ Bernoulli(Phi(f))."""
    grid = (arange(41, mean) - 20) * 0.35
    # A label's entropy is nearly a Gaussian bump in f, and the grid follows it times f's density.
    shrink = 1 / (1 + 0.8 * variance)
    sd = variance.clamp_min(torch.finfo(mean.dtype).tiny ** 0.5).sqrt()
    z = -0.8 * mean * sd * shrink + grid * shrink.sqrt()
    mass = (-z.square() / 2).exp() * shrink.sqrt() * (0.35 / math.sqrt(2 * math.pi))
    within = (mass * _entropy(mean + sd * z)).sum(-1, keepdim=True)
    return _entropy(mean * (1 + variance).rsqrt()) - within


def _entropy(probit: Tensor) -> Tensor:
    rare = normal_cdf(-probit.abs())
    return -rare * safe_log(rare) - (1 - rare) * torch.log1p(-rare)


def pair_information(h: Tensor, k: Tensor, correlation: Tensor) -> Tensor:
    """The information between the signs of two correlated unit normals, with means h and k.

    The signs' covariance is the integral of the bivariate density over the correlation.
    """
    angle, squares, product = correlation.asin(), (h * h + k * k) / 2, h * k
    covariance = torch.zeros_like(angle)
    for node, weight in zip(*np.polynomial.legendre.leggauss(3)):
        sine = (angle * ((node + 1) / 2)).sin()
        exponent = (product * sine - squares) / (1 - sine * sine)
        covariance = covariance + weight * exponent.clamp_min(-80).exp()
    covariance = covariance * angle / (4 * math.pi)
    total = torch.zeros_like(angle)
    for a, b in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        apart = normal_cdf(a * h) * normal_cdf(b * k) + 1e-18
        change = (a * b * covariance / apart).clamp_min(1e-6 - 1)
        total = total + apart * ((1 + change) * change.log1p() - change)
    return total
