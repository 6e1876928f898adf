"""How a budget is spent."""

import math
from dataclasses import dataclass

DEFAULT_BUDGET = 2048
MAX_BUDGET = 2**20


@dataclass(frozen=True)
class Plan:
    """The sizes that a budget buys.

    The budget counts posterior updates of regions, for each batch. A larger one also buys more
    nodes for each update, so that every part of the error shrinks.
    """

    budget: int
    seed: int
    dim: int
    #: How many times the usual local nodes the target needs.
    detail: int = 1
    #: Whether tables over the shared nodes may be float32.
    rough: bool = False
    #: If False, all regions are split and sharpened alike. It exists to measure the difference.
    best_first: bool = True

    def _scaled(self, default: int, power: float) -> int:
        """The power of two nearest to default x (relative budget)^power."""
        exponent = math.log2(default) + power * math.log2(self.budget / DEFAULT_BUDGET)
        return 2 ** max(0, math.floor(exponent + 0.5))

    @property
    def coarse(self) -> int:
        """Regions in the first partition."""
        return min(self._scaled(128, 0.75), self.budget)

    @property
    def shared(self) -> int:
        return self._scaled(1024, 0.2) * min(2, self.detail)

    @property
    def shared_alone(self) -> int:
        """Shared nodes, where there are no local ones to help."""
        return max(256, self._scaled(2048, 0.75))

    @property
    def effective(self) -> int:
        """Local nodes in few dimensions, against which a region's effective nodes are judged."""
        return 32 * self._scaled(1, 0.2) * self.detail

    @property
    def local(self) -> int:
        return self.effective * max(8, math.ceil(1.25 * self.dim)) // 8

    def block(self, numbers: int) -> int:
        """Regions of a batch to survey at once, given the numbers kept for each local node."""
        most = 2**23 // (self.local * (numbers + self.dim**2 // 4) + self.shared)
        return max(16, min(1 << most.bit_length() >> 1, max(256, self.pool_regions)))

    @property
    def strictness(self) -> float:
        """The factor on a target's accuracy goal."""
        return (self.budget / DEFAULT_BUDGET) ** -0.375

    @property
    def pool_regions(self) -> int:
        """Regions under which each candidate of a pool is scored."""
        return min(self.coarse, self._scaled(64, 0.6))

    @property
    def pool_nodes(self) -> int:
        """Nodes for each of those regions."""
        return max(12, 2 * self.dim + 2) * self._scaled(1, 0.4)
