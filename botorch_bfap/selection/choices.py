"""A pool of candidate rows, which is read a chunk at a time and never copied whole."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from botorch_bfap.base.inputs import as_rows, as_tensor


class Choices:
    """`n x d` rows in a tensor or an array, which may be memory-mapped or on another device.

    Positions in the pool are always held on the CPU.
    """

    def __init__(self, source: Any) -> None:
        if not isinstance(source, Tensor | np.ndarray):
            source = as_rows("choices", source, torch.float64, torch.device("cpu"))
        if isinstance(source, Tensor):
            source = source.detach()
        if source.ndim not in (1, 2) or 0 in source.shape:
            raise ValueError(
                f"choices has shape {tuple(source.shape)}. Pass n x d rows, one for each "
                "candidate, with at least one row."
            )
        self._source = source[:, None] if source.ndim == 1 else source
        self.width: int = self._source.shape[1]
        #: The dtype of rows and gains that go back to the caller.
        self.dtype = torch.float64
        self.device = torch.device("cpu")
        if isinstance(source, Tensor):
            self.dtype = source.dtype if source.is_floating_point() else self.dtype
            self.device = source.device

    def __len__(self) -> int:
        return len(self._source)

    @property
    def everyone(self) -> Tensor:
        return torch.arange(len(self), device="cpu")

    def __getitem__(self, index: Tensor) -> Tensor:
        """A finite copy of the rows at these positions, in single precision or better."""
        rows = self._source[index if isinstance(self._source, Tensor) else index.numpy()]
        dtype = torch.promote_types(self.dtype, torch.float32)
        try:
            return as_tensor("choices", rows, dtype)
        except ValueError:
            # Name the row by its place in the pool, not in this chunk.
            for place, row in zip(index.tolist(), rows):
                as_tensor(f"choices[{place}]", row, dtype)
            raise

    def column(self, name: str, value: Any) -> Tensor:
        """One finite number for each row."""
        column = as_tensor(name, value, torch.float64, torch.device("cpu")).detach()
        if column.shape not in ((len(self),), (len(self), 1)):
            raise ValueError(
                f"{name} has shape {tuple(column.shape)}, but choices has {len(self):,} rows. "
                "Pass one entry for each row."
            )
        return column.flatten()
