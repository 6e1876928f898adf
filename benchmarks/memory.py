"""Time and peak memory on huge pools. Each case runs in a process of its own."""

import json
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import Rows, duration, figure, table, timed, where
from benchmarks.regressions import features, regressions
from botorch_bfap import ParametricModel, qBFAPInformationGain, score_pool, select_batch


def _pending(model: ParametricModel, pool: Tensor) -> qBFAPInformationGain:
    return qBFAPInformationGain(model, X_pending=pool[:15])


TASKS: dict[str, Callable[[ParametricModel, Tensor], object]] = {
    "select_batch, q=16": lambda m, X: select_batch(qBFAPInformationGain(m), X, 16, progress=False),
    "score_pool, 15 pending": lambda m, X: score_pool(_pending(m, X), X, progress=False),
    "acqf(pool[:, None]), 15 pending": lambda m, X: _pending(m, X)(X[:, None]),
}


def peak_bytes() -> int:
    # On Linux, getrusage carries the parent's peak over into a new program.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
def measure(task: str, sizes: list[int]) -> Rows:
    """Sizes must rise, so that the peak so far is the latest one's."""
    model, rows = regressions()["logistic"].fit(), []
    TASKS[task](model, features(500, 5, 99))
    for size in sizes:
        pool = features(size, 5, 100)
        seconds = timed(lambda pool=pool: TASKS[task](model, pool), 2)[1]  # type: ignore[misc]
        rows.append({"task": task, "size": size, "warm": seconds, "peak": peak_bytes()})
    return rows


def run(quick: bool) -> Rows:
    rows, sizes = [], ["100", "1000"] if quick else ["100000", "1000000"]
    for task in list(TASKS)[: 1 if quick else None]:
        command = [sys.executable, "-m", __name__, task, *sizes]
        rows += json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent))
    return rows


def report(rows: Rows) -> str:
    lines = []
    for task in TASKS:
        if own := where(rows, task=task):
            small, large = (row["warm"] for row in own)
            peak = f"{own[1]['peak'] / 1e9:.2f} GB"
            lines.append([task, duration(small), duration(large), figure(large / small, 3), peak])
    sizes = (f"{row['size']:,} rows" for row in rows[:2])
    return table(["Task", *sizes, "Ratio", "Peak of the process"], lines)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], list(map(int, sys.argv[2:])))))
