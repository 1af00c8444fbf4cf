"""One worker's encoded rows for one step, as tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from crossfuse.models.options import RowShape
from crossfuse.pipeline.data.features.encoded_rows import EncodedRows


@dataclass(frozen=True)
class Batch:
    """One worker's rows.

    TorchRec needs the same batch size on every worker, so `lengths` is padded with empty bags.
    They look nothing up, and their outputs are cut off before the towers.
    """

    ids: Tensor  # table rows, field by field
    lengths: Tensor  # [fields, padded rows]
    numbers: Tensor  # [rows, numbers + ramps, 2]: the value or 0, and whether it is null
    labels: Tensor  # [rows, labels], or empty when scoring
    weights: Tensor  # [rows], likewise
    # Each row's group in an evaluation. It stays on the host.
    groups: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def bag_sizes(self) -> Tensor:
        """[rows, fields]"""
        return self.lengths[:, : self.rows].T

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.ids, self.lengths, self.numbers, self.labels, self.weights

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        ids, lengths, numbers, labels, weights = map(change, self.tensors)
        return Batch(ids, lengths, numbers, labels, weights, self.groups)


def make_batch(
    rows: EncodedRows | None, shape: RowShape, padded_rows: int, labels: int = 1
) -> Batch:
    """`rows` is None for a worker that has none in this step."""
    floats = shape.numbers + len(shape.ramps)
    if rows is None:
        no_floats = np.empty((floats + labels + 1, 0), np.float32)
        rows = EncodedRows(np.empty((0, 0), np.int32), {}, no_floats, np.empty((0, 0), np.uint64))
    lengths = np.zeros((shape.bags + shape.sequences, padded_rows), np.int32)
    lengths[:, : len(rows)] = 1
    ids = rows.ids.reshape(-1)
    if rows.lists:
        by_field = list(rows.ids)
        for place, column in rows.lists.items():
            by_field.insert(place, column.flatten().to_numpy())
            lengths[place, : len(rows)] = np.diff(column.offsets.to_numpy())
        ids = np.concatenate(by_field)
    values, target = rows.floats[:floats].T, rows.floats[floats:]
    tensors = ids, lengths, with_null_flags(values), target[:-1].T, target[-1:].reshape(-1)
    return replace(Batch(*map(torch.from_numpy, tensors)), groups=rows.groups.reshape(-1))  # type: ignore[arg-type]


def with_null_flags(values: np.ndarray) -> np.ndarray:
    """From [rows, numbers] with NaN for null, to `Batch.numbers`."""
    is_null = np.isnan(values)
    return np.stack([np.where(is_null, 0, values), is_null], axis=2)
