"""The allocations that are allowed: whole blocks, between limits, within a total."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from botorch_bfap.base.inputs import MAX_COUNT, as_tensor, as_whole
from botorch_bfap.design.checks import as_positive, counts_by_arm

Array = NDArray[np.float64]
#: Prices such as 0.1 must not miss their total by a rounding error.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Limits:
    """Blocks b of K arms are allowed if low <= b <= high and price . b <= total."""

    total: float
    price: Array
    low: Array
    high: Array
    block: int = 1

    @staticmethod
    def of(
        arms: Tensor, total: Any, costs: Any, minimum: Any, maximum: Any, block: Any, allowed: Any
    ) -> "Limits":
        """Check the user's constraints, and refuse impossible ones by name."""
        block = as_whole("block", block, 1, MAX_COUNT)
        least = counts_by_arm("minimum", minimum, arms).numpy()
        most = counts_by_arm("maximum", MAX_COUNT if maximum is None else maximum, arms).numpy()
        if allowed is not None:
            is_open = _open_arms(allowed, arms)
            # One minimum for all arms means all that are open.
            least = least * is_open if np.ndim(minimum) == 0 else least
            if least[~is_open].any():
                arm = np.flatnonzero(least * ~is_open)[0]
                raise ValueError(
                    f"minimum is {least[arm]:,} for arm {arm}, which allowed rules out. Pass 0."
                )
            most = most * is_open
        low, high = np.ceil(least / block), np.floor(most / block)
        if (low > high).any():
            arm = np.flatnonzero(low > high)[0]
            between = f", with no multiple of block={block} between them" if block > 1 else ""
            raise ValueError(
                f"minimum is {least[arm]:,} and maximum is {most[arm]:,} for arm {arm}{between}. "
                "Widen them."
            )
        if costs is None:
            total, price = as_whole("total", _plain(total), 1, MAX_COUNT), np.ones(len(arms))
            _refuse_leftover(total, int(high.sum()) * block, block)
        else:
            total, price = as_positive("total", total), _prices(costs, len(arms))
        limits = Limits(total, price * block, low, high, block)
        if limits.spare(low) < 0:
            raise ValueError(
                f"minimum takes {low @ limits.price:,.10g} in blocks of {block}, but total is "
                f"{total:,.10g}. Lower minimum or raise total."
            )
        if not low.any() and not limits.room(low).any():
            raise ValueError(
                f"total is {total:,.10g}, which at these costs buys no block of {block} that "
                "maximum allows. Raise total or maximum."
            )
        return limits

    def spare(self, blocks: Array) -> float:
        return self.total * (1 + ROUNDING) - float(blocks @ self.price)

    def room(self, blocks: Array) -> Array:
        """How many more blocks each arm could take, if no other did."""
        return np.minimum(self.high - blocks, np.floor(self.spare(blocks) / self.price))

    def scaled(self, shape: Array) -> Array:
        """The largest multiple of `shape` that the total covers, once cut to the limits."""
        # The cost is piecewise linear in the multiple, with a knot where an arm meets a limit.
        used = shape > 0
        knots = np.sort([0, *self.low[used] / shape[used], *self.high[used] / shape[used]])
        spent = np.clip(knots[:, None] * shape, self.low, self.high) @ self.price
        return np.clip(np.interp(self.total, spent, knots) * shape, self.low, self.high)

    def rounded(self, wanted: Array) -> Array:
        """Whole blocks near an allowed point. What is left goes to the largest remainders."""
        blocks = np.clip(np.floor(wanted * (1 + ROUNDING / 2)), self.low, self.high)
        while (room := self.room(blocks)).max() > 0:
            arm = np.where(room > 0, wanted - blocks, -np.inf).argmax()
            blocks[arm] += max(1, room[arm] // (2 * len(blocks)))
        return blocks

    def split(self, shape: Array | None = None) -> Array:
        """Whole blocks in proportion to `shape`, or equal, as nearly as the limits allow."""
        return self.rounded(self.scaled(np.ones_like(self.price) if shape is None else shape))

    def counts(self, blocks: Array) -> Tensor:
        return torch.from_numpy(blocks * self.block).long()


def _plain(value: Any) -> Any:
    """A Python number in place of a NumPy or torch one."""
    return value.item() if getattr(value, "shape", None) == () else value


def _open_arms(allowed: Any, arms: Tensor) -> NDArray[np.bool_]:
    mask = counts_by_arm("allowed", allowed, arms).numpy()
    if (mask > 1).any():
        raise ValueError(f"allowed holds {mask.max()}. Pass True or False for each arm.")
    if not mask.any():
        raise ValueError("allowed rules out every arm. There is nothing to allocate: stop instead.")
    return mask == 1


def _prices(costs: Any, arms: int) -> Array:
    price = as_tensor("costs", costs, torch.float64, torch.device("cpu")).detach().numpy()
    if price.shape not in ((), (arms,)) or (price <= 0).any():
        raise ValueError(
            f"costs is {price.tolist()}. Pass a positive cost for each of {arms} arms."
        )
    return np.broadcast_to(price, arms)


def _refuse_leftover(total: int, capacity: int, block: int) -> None:
    if total % block:
        raise ValueError(
            f"total is {total:,}, which is not a multiple of block={block}. "
            f"Pass {total - total % block + block:,}, or change block."
        )
    if capacity < total:
        raise ValueError(
            f"maximum leaves room for {capacity:,} subjects in blocks of {block}, but total is "
            f"{total:,}. Raise maximum or lower total."
        )
