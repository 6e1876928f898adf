"""One entry point for the gain of any batches, with any rows pending."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from botorch_bfap.beliefs.root import Root
from botorch_bfap.estimation.pool import Pool
from botorch_bfap.estimation.scorer import Scorer
from botorch_bfap.estimation.tally import Tally, Term, added, combine
from botorch_bfap.estimation.whole import Whole
from botorch_bfap.partition.batch import Batch
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.step import can_step
from botorch_bfap.targets.target import Difference, Lens, Target


class Engine(Protocol):
    """Computes gains for one model, target, budget and seed."""

    def tally(
        self,
        batch: Batch,
        pending: Batch | None,
        *,
        incremental: bool = False,
        audit: bool = False,
        tolerance: float | None = None,
    ) -> Tally:
        """The joint gain of each batch with the pending rows or, if `incremental`, beyond them.

        With `audit`, the tally also has what an error bar needs.
        """

    def rebuilt(self, budget: int, seed: int) -> "Engine":
        """The same engine with another budget and seed."""


def build_engine(root: Root, target: Target | None, budget: int, seed: int) -> Engine:
    with torch.inference_mode(False), torch.no_grad():
        bound = None if target is None else target.bind(root, budget)
    if isinstance(bound, Difference):
        return _Differenced(root, bound.rows, budget, seed)
    return Estimator(root, bound, budget, seed)


class Estimator:
    """The partition engine. It remembers the partition of the latest pending rows."""

    def __init__(self, root: Root, lens: Lens | None, budget: int, seed: int) -> None:
        self.root, self.lens = root, lens
        rough = (lens is None or lens.rough) and not root.is_finite
        plan = Plan(budget, seed, root.dim, lens.detail if lens else 1, rough=rough)
        self.whole = Whole(root, Scorer(root, lens, plan), plan, audit=False)
        self._pools: dict[tuple[bool, bool], tuple[Batch | None, Pool]] = {}

    def rebuilt(self, budget: int, seed: int) -> "Estimator":
        return Estimator(self.root, self.lens, budget, seed)

    def _pool(self, pending: Batch | None, batch: Batch, audit: bool) -> Pool:
        # What is built in inference mode cannot serve gradients.
        key = audit, torch.is_inference_mode_enabled()
        if key not in self._pools or not Batch.same(self._pools[key][0], pending):
            with torch.no_grad():
                own, whole = pending and pending.clone(), replace(self.whole, audit=audit)
                self._pools[key] = own, Pool.of(whole, own, batch.X)
        return self._pools[key][1]

    def tally(
        self,
        batch: Batch,
        pending: Batch | None,
        *,
        incremental: bool = False,
        audit: bool = False,
        tolerance: float | None = None,
    ) -> Tally:
        whole = replace(self.whole, audit=True, tolerance=tolerance) if audit else self.whole
        if audit or (batch.X.requires_grad and torch.is_grad_enabled()):
            return self._tally(whole, batch, pending, incremental)
        # Small tensors are faster without the records that autograd keeps even under no_grad.
        with torch.inference_mode():
            value = self._tally(whole, batch, pending, incremental).value
        return Tally(value.clone())

    def _tally(self, whole: Whole, batch: Batch, pending: Batch | None, incremental: bool) -> Tally:
        steps = (not self.lens or self.lens.is_cheap) and can_step(self.root, batch)
        if not steps and not pending:
            return whole(batch)
        step = trust = base = None
        is_single = batch.counts[:, 0] == 1
        singles = int(is_single.count_nonzero()) * steps
        if singles:
            pool, is_all = self._pool(pending, batch, whole.audit), singles == len(batch)
            step, trust = pool(batch.X[:, 0] if is_all else batch.X[is_single, 0])
            base = None if incremental else pool.base
            if trust is None and is_all and not whole.audit:
                return Tally(step.value + base.value) if base else step
        rest = torch.ones_like(batch.counts[:, 0])
        terms: list[Term] = []
        if step:
            (single,) = is_single.nonzero(as_tuple=True)
            trust = rest[single] if trust is None else trust
            terms.append((single, trust, step))
            rest = rest.index_put((single,), 1 - trust)
            if base:
                terms.append((single, trust, base.repeated(len(single))))
        (others,) = rest.nonzero(as_tuple=True)
        if len(others):
            own = batch if len(others) == len(batch) else batch[others]
            terms.append((others, rest[others], whole(own.after(pending) if pending else own)))
            if pending and incremental:
                terms.append((others, -rest[others], whole(pending).repeated(len(others))))
        return combine(len(batch), terms)


class _Differenced:
    """I(y; y*) = I(theta; y) - I(theta; y | y*), for target outcomes y* too rich to list."""

    def __init__(self, root: Root, rows: Tensor, budget: int, seed: int) -> None:
        self.root, self.rows = root, rows
        self.without, self.given = (
            Estimator(root, None, max(1, budget // 3), seed) for _ in range(2)
        )

    def rebuilt(self, budget: int, seed: int) -> "_Differenced":
        return _Differenced(self.root, self.rows, budget, seed)

    def tally(
        self,
        batch: Batch,
        pending: Batch | None,
        *,
        incremental: bool = False,
        audit: bool = False,
        tolerance: float | None = None,
    ) -> Tally:
        targets = Batch(self.rows[None], self.rows.new_ones(1, len(self.rows)))
        known = pending.after(targets) if pending else targets
        terms = [
            (
                sign,
                engine.tally(
                    batch, rows, incremental=incremental, audit=audit, tolerance=tolerance
                ),
            )
            for sign, engine, rows in ((1.0, self.without, pending), (-1.0, self.given, known))
        ]
        if not incremental:
            alone = replace(self.given.whole, audit=audit)(targets)
            terms.append((1.0, alone))
        tally = added(*terms)
        if tally.audit is None:
            return tally
        work = sum(part.audit.work for _, part in terms if part.audit)
        return Tally(tally.value, replace(tally.audit, work=work))  # type: ignore[arg-type]
