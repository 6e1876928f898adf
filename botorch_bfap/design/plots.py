"""Pictures of gains, allocations and partitions. Each returns the axes that it drew on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from botorch_bfap.base.inputs import as_tensor
from botorch_bfap.design.allocation import Allocation
from botorch_bfap.design.answers import Answer
from botorch_bfap.design.checks import as_arms, counts_by_arm
from botorch_bfap.design.limits import Array
from botorch_bfap.design.text import row_labels
from botorch_bfap.estimation.estimate import Estimate

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter
except ImportError as error:
    raise ImportError("The plots need matplotlib: pip install 'botorch_bfap[plot]'.") from error

__all__ = ["plot_allocation", "plot_gains", "plot_partition", "plot_sample_size"]

GAIN = "Information gain (nats)"
MAIN, MUTED = "tab:blue", "0.7"
#: More candidates than this are drawn as a curve with a band, or left without a tick each.
MANY = 30
UNLABELLED = r"(_child\d+|_container\d+|_nolegend_|None)$"


def plot_gains(
    candidates: Any,
    gains: Estimate | Answer,
    *,
    allowed: Any = None,
    xlabel: str = "Candidate",
    ylabel: str = GAIN,
    ax: Axes | None = None,
) -> Axes:
    """The gain of each of K candidates with its error, and a star on the best that is allowed.

    Args:
        candidates: `K` positions, such as doses, or `K` names.
        gains: An estimate of `K` values.
        allowed: A mask. The other candidates are greyed out.
    """
    names = list(candidates) if all(isinstance(each, str) for each in candidates) else None
    rows = as_arms("candidates", candidates if names is None else range(len(names)))
    if rows.shape[1] > 1:
        names = row_labels(rows)
    x = rows[:, 0].numpy() if names is None else np.arange(len(rows))
    value, error = _bars("gains", gains, len(x))
    is_open = counts_by_arm("allowed", allowed, rows).numpy() > 0
    ax = _axes(ax, xlabel, ylabel)
    if names is None:
        order = x.argsort()
        ax.plot(x[order], value[order], color=MUTED, linewidth=1)
    else:
        _name_ticks(ax, names)
    size = 5 if len(x) <= MANY else 2
    for shown, colour, label in ((is_open, MAIN, None), (~is_open, MUTED, "Not allowed")):
        if shown.any():
            ax.errorbar(
                x[shown], value[shown], error[shown], fmt="o", ms=size, c=colour, label=label
            )
    if is_open.any():
        best = np.where(is_open, value, -np.inf).argmax()
        label = "Best" if is_open.all() else "Best allowed"
        ax.plot(x[best], value[best], "*", color="tab:orange", ms=15, zorder=3, label=label)
    _legend(ax)
    return ax


def plot_sample_size(
    sizes: Any,
    designs: Mapping[str, Estimate | Answer],
    *,
    goal: float | None = None,
    ylabel: str = GAIN,
    ax: Axes | None = None,
) -> Axes:
    """Gains, or any other answers, against the number of subjects, with their errors as bands.

    Args:
        sizes: `n` numbers of subjects.
        designs: For each design by name, an estimate of `n` values.
        goal: A level to mark.
    """
    if not isinstance(designs, Mapping):
        raise TypeError(f"designs is a {type(designs).__name__}. Pass a dict from names to those.")
    x = _numbers("sizes", sizes).ravel()
    bars = {name: _bars(f"designs[{name!r}]", each, len(x)) for name, each in designs.items()}
    ax, order = _axes(ax, "Subjects", ylabel), x.argsort()
    for name, (value, error) in bars.items():
        (line,) = ax.plot(x[order], value[order], "o-", ms=4, label=str(name))
        low, high = (value - error)[order], (value + error)[order]
        ax.fill_between(x[order], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if goal is not None:
        ax.axhline(goal, color="0.4", linestyle="--", linewidth=1, label="Goal")
    if 0 < 20 * x.min() < x.max():
        ax.set_xscale("log")
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _legend(ax)
    return ax


def plot_allocation(
    allocation: Allocation,
    *,
    names: Sequence[str] | None = None,
    xlabel: str = "Arm",
    ax: Axes | None = None,
) -> Axes:
    """Each arm's subjects, on top of those pending, with a mark at the equal split."""
    names = row_labels(allocation.arms) if names is None else list(names)
    if len(names) != len(allocation.arms):
        raise ValueError(
            f"names has {len(names)} entries. Pass {len(allocation.arms)}, one an arm."
        )
    ax = _axes(ax, xlabel, "Subjects")
    x, pending = np.arange(len(names)), allocation.pending.numpy()
    if pending.any():
        ax.bar(x, pending, 0.7, color=MUTED, label="Pending")
    ax.bar(x, allocation.counts.numpy(), 0.7, bottom=pending, color=MAIN, label="Allocated")
    equal = pending + allocation.equal_counts.numpy()
    ax.hlines(equal, x - 0.42, x + 0.42, color="black", label="Equal split")
    _name_ticks(ax, names)
    ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _legend(ax)
    return ax


def plot_partition(
    estimate: Estimate,
    *,
    outcomes: tuple[int, int] | None = None,
    label: str = GAIN,
    ax: Axes | None = None,
) -> Axes:
    """The regions behind one batch's gain.

    Each region is a bar as wide as its mass and as high as its gain. With `outcomes`, the
    positions of two rows of the batch, it is a dot at their outcomes instead, with an area in
    proportion to its mass and its gain as a colour.
    """
    if estimate.value.numel() != 1:
        raise ValueError(f"estimate holds {estimate.value.numel()} batches. Estimate one alone.")
    partition = estimate.partition
    mass, gain = _numbers("mass", partition.mass).ravel(), _numbers("gain", partition.gain).ravel()
    if outcomes is None:
        ax = _axes(ax, f"Probability, over {(mass > 1e-12).sum():,} regions", label)
        order = (-gain).argsort()
        edges = np.concatenate([[0], mass[order].cumsum()])
        style = {"align": "edge", "edgecolor": "white", "linewidth": min(1, 40 / len(mass))}
        ax.bar(edges[:-1], gain[order], mass[order], color=MAIN, **style)  # type: ignore[arg-type]
        ax.axhline(float(estimate.value), color="tab:orange", label="Expected gain")
        ax.set_xlim(0, 1)
        _legend(ax)
        return ax
    points = _numbers("outcomes", partition.outcomes).reshape(len(mass), -1)
    if len(outcomes) != 2 or not all(0 <= each < points.shape[1] for each in outcomes):
        raise ValueError(f"outcomes is {outcomes}. Pass two positions below {points.shape[1]}.")
    ax = _axes(ax, *(f"Outcome of row {each}" for each in outcomes))
    area = mass * min(6000, 400 / mass.max())
    dots = ax.scatter(points[:, outcomes[0]], points[:, outcomes[1]], area, gain, linewidths=0)
    ax.figure.colorbar(dots, ax=ax).set_label(label, parse_math=False)
    return ax


def _numbers(name: str, value: Any) -> Array:
    return as_tensor(name, value, torch.float64).detach().cpu().numpy()


def _bars(name: str, estimate: Estimate | Answer, size: int) -> tuple[Array, Array]:
    if not hasattr(estimate, "error"):
        raise TypeError(f"{name} is a {type(estimate).__name__}. Pass acqf.estimate(...).")
    if estimate.value.numel() != size:
        raise ValueError(f"{name} holds {estimate.value.numel()} values. Pass {size}.")
    return _numbers(name, estimate.value).ravel(), _numbers(name, estimate.error).ravel()


# Users' text is never parsed as maths: "$5 off, $10 off" must stay as it is written.


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(figsize=(6.4, 3.8), layout="constrained")[1]
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _name_ticks(ax: Axes, names: Sequence[str]) -> None:
    shown = range(0, len(names), -(-len(names) // MANY))
    labels = [str(names[index]) for index in shown]
    crowded = len(labels) * (max(map(len, labels)) + 1) > 64
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(shown, labels, parse_math=False, **slant)  # type: ignore[arg-type]


def _legend(ax: Axes) -> None:
    """A legend above the axes, where it can hide nothing."""
    # Left to itself, matplotlib drops every label that starts with an underscore.
    drawn: list[Any] = [*ax.lines, *ax.collections, *ax.containers]
    handles = [each for each in drawn if not re.match(UNLABELLED, str(each.get_label()))]
    labels = [each.get_label() for each in handles]
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 3, "frameon": False}
    for text in ax.legend(handles, labels, **place).get_texts():  # type: ignore[call-overload]
        text.set_parse_math(False)
