"""L2 on the tables, added to their gradient. Fused weight decay does nothing on a CPU."""

import hashlib
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from crossfuse.models.inputs import padded_tokens
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.storage.mapped_files import LARGE_BYTES, shared_on_host
from crossfuse.pipeline.tables.lookups import DeviceBatch

PIECE_ROWS = 1 << 20


class TablePenalty:
    """Approximates `strength/2 · Σ‖row‖²` over the distinct rows that a global batch looks up.

    A row that is expected n times in a batch is in it with probability 1 − exp(−n), so each lookup
    pays `(1 − exp(−n))/n` of its row's penalty. That needs no communication, and sums to the same
    for any number of workers.

    A larger batch would make that penalty weigh more on rare rows. With `per_rows`, it is the
    penalty of a batch of that size, whatever the size of the real ones. The tables of the `exempt`
    columns pay nothing.
    """

    def __init__(
        self,
        encoders: Encoders,
        batch_size: int,
        per_rows: int | None,
        strength: float,
        device: torch.device,
        exempt: Container[str] = (),
    ) -> None:
        if per_rows:
            batch_size, strength = per_rows, strength * per_rows / batch_size
        tables = [
            (own.frequencies, strength * (own.column not in exempt)) for own in encoders.tables
        ]
        self._shares = torch.from_numpy(_all_shares(tables, batch_size)).to(device)
        sizes = torch.tensor([len(own) for own, _ in tables], dtype=torch.long, device=device)
        self._bags = encoders.shape.bags
        self._sizes = sizes[encoders.table_of_field]
        self._starts = (sizes.cumsum(0) - sizes)[encoders.table_of_field]

    def decays(self, batch: Batch) -> Tensor:
        """[rows, fields]: the penalty's gradient is this times the field's summed embeddings.

        A list's rows arrive summed. The sum's squared norm stands in for the sum of theirs, which
        it equals on average when they are uncorrelated.
        """
        fields = len(batch.lengths)
        if len(batch.ids) == fields * batch.rows:
            ids = batch.ids.view(fields, batch.rows)
            return self._shares[self._starts[:, None] + ids % self._sizes[:, None]].T
        bags, shares = self._of_each_id(batch)
        by_bag = shares.new_zeros(batch.lengths.numel()).index_add_(0, bags, shares)
        return by_bag.view_as(batch.lengths)[:, : batch.rows].T / batch.bag_sizes

    def token_decays(self, moved: DeviceBatch) -> Tensor:
        """`decays` for each token of the sequences: [rows, sequences, tokens, 1]."""
        if len(moved.counts) == self._bags:
            return self._shares.new_empty(moved.batch.rows, 0, 0, 1)
        shares = self._of_each_id(moved.batch)[1][sum(moved.counts[: self._bags]) :, None]
        padded = padded_tokens(shares, moved.batch.lengths[self._bags :], moved.longest)
        return padded[: moved.batch.rows]

    def _of_each_id(self, batch: Batch) -> tuple[Tensor, Tensor]:
        bags = torch.repeat_interleave(batch.lengths.flatten().long(), output_size=len(batch.ids))
        counts = batch.lengths.sum(1)
        starts, sizes = (
            by_field.repeat_interleave(counts, output_size=len(bags))
            for by_field in (self._starts, self._sizes)
        )
        return bags, self._shares.index_select(0, starts + batch.ids % sizes)


def _all_shares(tables: list[tuple[np.ndarray, float]], batch_size: int) -> np.ndarray:
    """What one lookup of each row pays, given each table's frequencies and strength."""

    def pieces() -> Iterator[np.ndarray]:
        for frequencies, strength in tables:
            for start in range(0, len(frequencies), PIECE_ROWS):
                expected = (frequencies[start : start + PIECE_ROWS] * batch_size).clip(min=1e-12)
                yield (strength * -np.expm1(-expected) / expected).astype(np.float32)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(piece.data for piece in pieces())

    if sum(frequencies.nbytes for frequencies, _ in tables) < LARGE_BYTES:
        return np.concatenate([np.empty(0, np.float32), *pieces()])
    key = [(hashlib.sha256(own.data).hexdigest(), strength) for own, strength in tables]
    return np.frombuffer(shared_on_host(f"penalty {key} {batch_size}", write), np.float32)
