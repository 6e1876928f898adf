"""How many subjects to put where, and what that buys over an equal split."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from botorch_bfap.acquisition.information_gain import qBFAPInformationGain
from botorch_bfap.acquisition.model import ParametricModel
from botorch_bfap.design.answers import Answer
from botorch_bfap.design.checks import as_arms, counts_by_arm
from botorch_bfap.design.limits import Array, Limits
from botorch_bfap.design.search import ascend, exchange, first_reaching, remembered
from botorch_bfap.design.text import row_labels, table
from botorch_bfap.estimation.estimate import Estimate
from botorch_bfap.partition.plan import DEFAULT_BUDGET
from botorch_bfap.targets.target import Target

#: With more blocks than this, no estimate can tell where a single one belongs.
FEW_BLOCKS = 60
#: An equal split this many times as large is the last that is tried as a match.
MAX_MATCH = 100


@dataclass(frozen=True, repr=False)
class Allocation:
    """Subjects for each of K arms, beside an equal split. Gains are beyond the pending subjects.

    Attributes:
        arms: The `K x d` rows.
        counts: The `K` new subjects.
        gain: What they will reveal, in nats or in the target's own units.
        equal_counts: The most even split that the constraints allow.
        equal_gain: What that would reveal.
        advantage: The difference between the two gains, with its own error.
        equal_size: The subjects that an equal split needs to match `gain`. It is None if a
            hundred times the total would not do, or the maximum counts do not allow it.
        pending: The `K` subjects whose outcomes are still to come.
    """

    arms: Tensor
    counts: Tensor
    gain: Answer
    equal_counts: Tensor
    equal_gain: Answer
    advantage: Answer
    equal_size: int | None
    pending: Tensor

    def __repr__(self) -> str:
        numbers = {"subjects": self.counts, "equal split": self.equal_counts}
        if self.pending.any():
            numbers["pending"] = self.pending
        columns = {name: [f"{n:,}" for n in counts.tolist()] for name, counts in numbers.items()}
        if not self.advantage.value > self.advantage.error:
            verdict = "There is no clear advantage over an equal split."
        elif self.equal_size is None:
            verdict = "No equal split within reach matches this."
        else:
            verdict = (
                f"An equal split needs {self.equal_size:,} subjects to match these "
                f"{int(self.counts.sum()):,}."
            )
        return (
            f"{table({'arm': row_labels(self.arms), **columns})}\n"
            f"Gain {self.gain}, against {self.equal_gain} for an equal split: "
            f"a difference of {self.advantage}.\n{verdict}"
        )


def allocate(
    model: ParametricModel,
    arms: Any,
    total: float,
    *,
    target: Target | None = None,
    costs: Any = None,
    minimum: Any = 0,
    maximum: Any = None,
    block: int = 1,
    allowed: Any = None,
    pending: Any = 0,
    budget: int = DEFAULT_BUDGET,
    seed: int = 0,
) -> Allocation:
    """Split subjects over arms, in whole numbers, to learn the most about a target.

    Args:
        model: What is known so far.
        arms: `K x d` rows, or `K` doses or arm numbers.
        total: The number of new subjects or, with `costs`, the most to spend on them.
        target: What to learn about. By default, all of the parameters.
        costs: The cost of a subject on each arm.
        minimum: The fewest new subjects: one number for all allowed arms, or one for each.
        maximum: The most new subjects, likewise.
        block: Every count is a multiple of this.
        allowed: A mask of the arms that may be used, such as `safe_doses(...).allowed`.
        pending: The subjects already on each arm whose outcomes are not in yet.
        budget: The most region updates to spend on a reported gain.
        seed: The same seed gives the same allocation.
    """
    arms = as_arms("arms", arms)
    limits = Limits.of(arms, total, costs, minimum, maximum, block, allowed)
    pending = counts_by_arm("pending", pending, arms)
    judge = qBFAPInformationGain(model, target=target, budget=budget, seed=seed)
    rows = model.rows(arms, "arms")
    enrolled = lambda blocks: limits.counts(blocks) + pending

    # The search has random numbers of its own, so that its luck does not flatter the report.
    few = limits.total / limits.price.mean() <= FEW_BLOCKS
    effort = judge.budget if few else min(judge.budget, max(256, 2 * judge.budget // len(arms)))
    scout = qBFAPInformationGain(model, target=target, budget=effort, seed=judge.seed ^ 1)
    objective = remembered(lambda b: scout(rows, counts=enrolled(b)).double().cpu().numpy())
    even = limits.split()
    blocks = ascend(objective, limits, even)
    if few:
        blocks = exchange(objective, limits, blocks)

    ours = equal = judge.estimate(rows, counts=enrolled(even))
    if (blocks != even).any():
        ours = judge.estimate(rows, counts=enrolled(blocks))
    if not ours.value > equal.value:
        blocks, ours = even, equal
    base = judge.estimate(rows, counts=pending) if pending.any() else None
    gain, equal_gain, advantage = _beyond(ours, base), _beyond(equal, base), _beyond(ours, equal)

    size: int | None = int(limits.counts(even).sum())
    if ours is not equal:
        excess = lambda split: float(judge(rows, counts=enrolled(split)) - ours.value)
        size = _matching_size(excess, limits)
    return Allocation(
        arms, limits.counts(blocks), gain, limits.counts(even), equal_gain, advantage, size, pending
    )


def _beyond(estimate: Estimate, base: Estimate | None) -> Answer:
    gain = estimate if base is None else estimate - base
    return Answer(gain.value, gain.error)


def _matching_size(excess: Callable[[Array], float], limits: Limits) -> int | None:
    """The fewest subjects, split evenly, for which `excess` is not negative."""
    size = int(limits.split().sum())
    unpriced = replace(limits, price=np.ones_like(limits.price))
    evenly = lambda n: replace(unpriced, total=size + n).split()
    most = int(min(limits.high.sum(), MAX_MATCH * size)) - size
    more = first_reaching(lambda n: excess(evenly(n)), size // 2 + 1, most, 0.02) if most else None
    return None if more is None else (size + more) * limits.block
