"""The numbers behind each region's outcome.

An outcome is a function of uniform numbers: the first few draw a parameter, the source, and the
rest are the rows' noise. Cuts in those numbers therefore cut the outcome space, for any family,
and they do not move with X. The space is cut into a few slabs, and each slab into equal regions
that hold one Sobol point apiece. Points are numbered by taking the slabs in turn.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.noise import Stream, uniforms
from botorch_bfap.beliefs.root import Nodes, Root

#: The noise of the first regions is kept, for batches that need no more columns than this.
KEPT_COLUMNS = 512


@dataclass(frozen=True)
class Sources:
    """S points. The nodes' weights do not depend on how many there are."""

    nodes: Nodes
    noise: Tensor  # S x columns

    @staticmethod
    def at(root: Root, point: Tensor, slabs: int, columns: int, seed: int) -> "Sources":
        count = 1 << max(slabs - 1, int(point.max())).bit_length()
        used = root.dim + (len(root.mixture.weight) > 1)

        def draw() -> tuple[Nodes, Tensor]:
            first = uniforms(count, used, seed, Stream.OUTCOMES, root.like)
            order = (first[:, 0] * slabs).long().argsort(stable=True).reshape(slabs, -1).T.flatten()
            nodes = root.draw(first[order])
            ratio = (nodes.log_density - nodes.log_proposal).exp() * (nodes.weights > 0)
            weights = torch.ones_like(ratio) if root.is_finite else ratio
            return nodes.take(slice(None), weights), order

        nodes, order = root.cached(("sources", count, slabs, seed), draw)
        noise = uniforms(count, used + columns, seed, Stream.OUTCOMES, root.like, order[point])
        return Sources(nodes.take(point, nodes.weights[point]), noise[:, used:])

    @staticmethod
    def first(root: Root, count: int, slabs: int, columns: int, seed: int) -> "Sources":
        """The points from 0 up, with which every batch starts."""
        width = max(64, 1 << (columns - 1).bit_length())
        at = lambda width: Sources.at(
            root, torch.arange(count, device=root.like.device), slabs, width, seed
        )
        if width > KEPT_COLUMNS:
            return at(columns)
        kept = root.cached(("first sources", count, slabs, width, seed), lambda: at(width))
        return Sources(kept.nodes, kept.noise[:, :columns])
