"""The finest partition of a small discrete batch: every outcome is a region, of known mass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.base.numerics import arange, in_blocks, log_weight
from botorch_bfap.beliefs.root import Nodes, Root
from botorch_bfap.outcomes.law import Law
from botorch_bfap.partition.batch import Batch, log_likelihood
from botorch_bfap.partition.posteriors import Posteriors, reweight


@dataclass(frozen=True)
class Listing:
    records: Tensor  # B x R x k x S
    mass: Tensor  # B x R
    posteriors: Posteriors

    @staticmethod
    def of(root: Root, batch: Batch, shared: Nodes, *, rough: bool = False) -> "Listing":
        law, invalid = batch.law(root, shared)
        levels = law.levels(batch.counts)
        assert levels is not None
        records, log_base = list_outcomes(law, batch.counts, levels)
        table = log_likelihood(law, invalid, records, batch.counts, rough=rough)
        posteriors = reweight(table, shared.weights)
        log_mass = posteriors.log_evidence.reshape_as(log_base) + log_weight(log_base)
        return Listing(records, log_mass.softmax(-1), posteriors)


@torch.no_grad()
def count_outcomes(root: Root, batch: Batch, shared: Nodes, most: int) -> Tensor | None:
    """How many outcomes each batch has, if that is up to `most`. None if all clearly have more."""
    if 2 ** min(64, int(batch.counts.count_nonzero(-1).min())) > most:
        return None
    traits = root.likelihood.traits(batch.X)
    if traits.levels(batch.counts[:1, :1]) is None:
        return None

    def count(nodes: Nodes, own: Batch) -> Tensor:
        return own.law(root, nodes)[0].levels(own.counts).prod(-1)  # type: ignore[union-attr]

    # One node gives a lower bound, which rules out most batches.
    least = count(shared.take(slice(1), shared.weights[:1] + 1), batch)
    if not traits.levels_vary or least.min() > most:
        return least
    everyone = torch.arange(len(batch), device=least.device)
    cost = len(shared) * batch.X.shape[1]
    return in_blocks(lambda index: count(shared, batch[index]), everyone, cost)


def list_outcomes(law: Law, counts: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Every outcome of each batch: records, and `B x R` log base terms that are -inf in padding."""
    strides = levels.cumprod(-1)
    number = arange(int(strides[:, -1].max()), levels)
    digits = (number[:, None] // (strides / levels)[:, None]) % levels[:, None]
    records = law.from_levels(digits, counts)
    return records, law.log_base(records, counts).masked_fill(number >= strides[:, -1:], -torch.inf)
