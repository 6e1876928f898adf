"""The GPU gives the CPU's answers, within their error bars."""

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf_discrete

from benchmarks.models import CASES
from benchmarks.regressions import features
from botorch_bfap import (
    Decision,
    MaxValue,
    Predictions,
    Quantity,
    qBFAPInformationGain,
    score_pool,
    select_batch,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPU = "cuda"
TARGETS = {
    "predictions": Predictions(features(8, 5, 1)),
    "quantity": Quantity(lambda theta: theta["beta"][1]),
    "label": Quantity(lambda theta: theta["beta"].argmax()),
    "maximum": MaxValue(features(8, 5, 1)),
    "decision": Decision(lambda theta: theta["beta"]),
}


def pair(name="logistic", **options):
    """The same acquisition on the CPU and on the GPU."""
    return (qBFAPInformationGain(CASES[name].fit().to(d), **options) for d in ("cpu", GPU))


def assert_agree(on_cpu, on_gpu, X):
    expected, value = on_cpu.estimate(X), on_gpu(X.to(GPU))
    assert value.device.type == GPU
    assert ((value.cpu() - expected.value).abs() <= expected.error + 1e-6).all()


@pytest.mark.parametrize("name", CASES)
def test_whole_batches(name):
    assert_agree(*pair(name), CASES[name].batches(3, 12))


@pytest.mark.parametrize("name", ["logistic", "linear", "Poisson"])
@pytest.mark.parametrize("pending", [0, 3, 15])
def test_pools(name, pending):
    pool = CASES[name].rows(500, 0)
    assert_agree(*pair(name, X_pending=pool[:pending]), pool[:, None])


@pytest.mark.parametrize("name", TARGETS)
def test_targets(name):
    assert_agree(*pair(target=TARGETS[name]), CASES["logistic"].batches(3, 12))


@pytest.mark.parametrize("name", ["logistic", "linear"])
def test_gradients_with_a_repeated_row(name):
    X = CASES[name].batches(2, 4)[:, [0, 0, 1, 2, 3]].requires_grad_()
    on_cpu, on_gpu = (torch.autograd.grad(acqf(X).sum(), X)[0] for acqf in pair(name))
    torch.testing.assert_close(on_gpu, on_cpu, atol=5e-3, rtol=0.02)


def test_gaussian_process():
    X = torch.special.ndtr(features(30, 3, 0)[:, 1:])
    models = (SingleTaskGP(X[:10], X[:10, :1].sin()).to(device) for device in ("cpu", GPU))
    assert_agree(*map(qBFAPInformationGain, models), X[10:].unflatten(0, (4, 5)))


def test_pool_may_stay_on_the_host_or_on_disk(tmp_path):
    pool = features(50_000, 5, 0)
    np.save(tmp_path / "pool.npy", pool.numpy())
    _, acqf = pair(X_pending=pool[:15])
    expected = score_pool(acqf, pool.to(GPU))
    assert expected.device.type == GPU
    for source in (pool, np.load(tmp_path / "pool.npy", mmap_mode="r")):
        values = score_pool(acqf, source, chunk_size=20_000)
        torch.testing.assert_close(values, expected.cpu(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("where", ["cpu", GPU])
def test_searches_find_as_good_a_batch(where):
    (on_cpu, on_gpu), pool = pair(), features(5000, 5, 0)
    expected = select_batch(on_cpu, pool, 12).value
    for search in (select_batch, lambda acqf, X, q: optimize_acqf_discrete(acqf, q, X)):
        batch = search(on_gpu, pool.to(where), 12)[0]
        assert batch.device.type == where
        assert on_cpu(batch.cpu()) > expected - 0.04


def test_memory_is_bounded():
    pool = features(4_000_000, 5, 0)
    _, acqf = pair(X_pending=pool[:15])
    torch.cuda.reset_peak_memory_stats()
    score_pool(acqf, pool)
    assert torch.cuda.max_memory_allocated() < 4e9
