"""Time one step over a million candidates on a GPU, and compare its values with the CPU's."""

from collections.abc import Callable

import torch

from benchmarks.measure import duration, figure, table, timed
from benchmarks.regressions import Regression, features, regressions
from botorch_bfap import qBFAPInformationGain, score_pool, select_batch

PENDING, COMPARED = 15, 2000


def _warm(fn: Callable[[], object], device: str) -> str:
    def finished() -> None:
        fn()
        torch.get_device_module(device).synchronize()

    finished()
    return duration(timed(finished, 2)[1])


def _line(model: Regression, device: str, size: int) -> list[str]:
    host, fitted = features(size, model.width, 100), model.fit(device)
    pool, alone = host.to(device), qBFAPInformationGain(fitted)
    here, on_cpu = (
        qBFAPInformationGain(m, X_pending=host[:PENDING]) for m in (fitted, model.fit())
    )
    expected = on_cpu.estimate(host[:COMPARED, None])
    gap = (score_pool(here, host[:COMPARED]) - expected.value).abs() / expected.error
    return [
        model.name,
        _warm(lambda: score_pool(here, pool, progress=False), device),
        _warm(lambda: score_pool(here, host, progress=False), device),
        _warm(lambda: select_batch(alone, pool, 16, progress=False), device),
        figure(float(gap.max())),
    ]


@torch.no_grad()
def report(device: str, size: int) -> str:
    """A table of warm times, and of the largest gap from the CPU as a share of the error bar."""
    header = ["Model", "One step", "With the pool on the host", "Select 16", "Gap over error bar"]
    return table(header, [_line(model, device, size) for model in regressions().values()])


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, 1,000,000 candidates\n\n{report('cuda', 10**6)}")
    else:
        print("torch sees no CUDA device, so there is nothing to time.")
