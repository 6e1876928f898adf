"""Where accuracy ends: posterior MI against closed forms, as parameters are added.

Run `python -m benchmarks.accuracy`.
"""

import time

import torch
from scipy import special

from botorch_bfap import UnresolvedError
from tests import known

SEEDS = range(2)


def linear(dim: int) -> tuple:
    X = known.rows(2 * dim, dim)
    return known.unknown_variance(dim - 1), X[:, 1:], None, known.unknown_variance_gain(X[:, 1:])


def logistic(dim: int) -> tuple:
    nodes, weights = known.normal_grid(1, 2001)
    each = known.table_gain(known.binary_table(special.expit(3 * nodes.T)), weights)
    return known.logistic(dim, 3.0), torch.linalg.qr(known.rows(dim, dim))[0], None, dim * each


def rates(dim: int) -> tuple:
    return known.arms(dim), torch.eye(dim), [100] * dim, dim * known.beta_binomial_gain(100)


def row(problem, dim: int) -> str:
    spec, X, counts, truth = problem(dim)
    start = time.perf_counter()
    try:
        found = [known.acquisition(spec, seed=s).estimate(X, counts=counts) for s in SEEDS]
    except UnresolvedError:
        return f"| {problem.__name__} | {dim} | {truth:.2f} | refused | | | |"
    seconds = (time.perf_counter() - start) / len(found)
    miss = torch.stack([e.value - truth for e in found]).square().mean().sqrt()
    bar = torch.stack([e.error for e in found]).mean()
    figures = f"{truth:.2f} | {miss:.3f} | {0.005 + 0.005 * truth:.3f} | {bar:.3f} | {seconds:.2f}"
    return f"| {problem.__name__} | {dim} | {figures} |"


if __name__ == "__main__":
    print("| Model | Parameters | Gain | Error | Aim | Error bar | Seconds |\n" + "|---" * 7 + "|")
    for problem in (linear, logistic, rates):
        for dim in (10, 20, 30, 50):
            print(row(problem, dim), flush=True)
