"""L2 on the tables, added to their gradient. Fused weight decay does nothing on a CPU."""

from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from crossfuse.models.inputs import padded_tokens
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.tables.lookups import DeviceBatch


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
        frequencies = [encoder.frequencies for encoder in encoders.tables]
        expected = np.concatenate([np.empty(0, np.float32), *frequencies]) * batch_size
        expected = expected.clip(min=1e-12)
        shares = strength * -np.expm1(-expected) / expected
        is_exempt = np.array([encoder.column in exempt for encoder in encoders.tables], bool)
        shares[is_exempt.repeat([len(own) for own in frequencies])] = 0
        self._shares = torch.from_numpy(shares).to(device)
        sizes = torch.tensor([len(f) for f in frequencies], dtype=torch.long, device=device)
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
