"""Quasi-random numbers from private, seeded streams."""

from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

# Sobol columns past this add nothing at our sample sizes, and scrambling them is slow.
SOBOL_COLUMNS = 96
COLUMN_BLOCK = 32


class Stream(IntEnum):
    """Uses of one seed that must be independent of each other."""

    FIT = 0
    REFERENCE = 1
    SHARED = 2
    OUTCOMES = 3
    LOCAL = 4
    TARGET = 5
    POOL = 6
    DRAWS = 7


def uniforms(rows: int, columns: int, seed: int, stream: Stream, like: Tensor) -> Tensor:
    """Return `rows x columns` points in (0, 1), with the dtype and device of `like`.

    An entry depends on neither size, so that batches of any length share their random numbers.
    """
    padded_rows = 1 << (rows - 1).bit_length()
    blocks = max(1, -(-columns // COLUMN_BLOCK))
    # Only the outcomes' stream is read at several widths, so only it needs one fixed scramble.
    sobol_columns = SOBOL_COLUMNS if stream is Stream.OUTCOMES else min(columns, SOBOL_COLUMNS)
    draw = _draw if padded_rows * blocks <= 2**16 else _draw.__wrapped__
    points = draw(padded_rows, max(1, sobol_columns), blocks, seed, stream)[:rows, :columns]
    margin = torch.finfo(like.dtype).eps
    return torch.from_numpy(points).to(like).clamp(margin, 1 - margin)


def normal_scores(uniform: Tensor) -> Tensor:
    """The standard normal quantile, several times faster than `torch.special.ndtri`."""
    return torch.erfinv(2 * uniform - 1) * 2**0.5


@lru_cache(maxsize=64)
def _draw(rows: int, sobol_columns: int, blocks: int, seed: int, stream: int) -> np.ndarray:
    engine = qmc.Sobol(sobol_columns, rng=np.random.default_rng([seed, stream]))
    parts = [engine.random(rows) + 2.0**-31]
    for block in range(SOBOL_COLUMNS // COLUMN_BLOCK, blocks):
        parts.append(np.random.default_rng([seed, stream, block]).random((rows, COLUMN_BLOCK)))
    return np.concatenate(parts, axis=1)
