"""Results as plain text."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor


def plus_minus(value: float, error: float) -> str:
    """A value and its error, to the error's second digit and no more than the value's sixth."""
    if not 0 < error < math.inf:
        return f"{value:,g} ± {error:g}"
    digits = max(0, 1 - math.floor(math.log10(max(error, 1e-4 * abs(value)))))
    return f"{value:,.{digits}f} ± {error:,.{digits}f}"


def plus_minus_each(values: Tensor, errors: Tensor) -> str:
    shown = ", ".join(map(plus_minus, values.flatten().tolist(), errors.flatten().tolist()))
    return f"[{shown}]" if values.dim() else shown


def row_labels(rows: Tensor) -> list[str]:
    return [", ".join(f"{x:g}" for x in row) for row in rows.tolist()]


def table(columns: Mapping[str, Sequence[str]]) -> str:
    """Right-aligned columns under their headings."""
    cells = [[heading, *column] for heading, column in columns.items()]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded))
