"""Encoded rows: as matrices that are cheap to cut and shuffle, and as one step's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossfuse.models.options import RowShape


@dataclass(frozen=True)
class Rows:
    """A matrix has a row for each column of the data. `lists` go by their place among lookups."""

    ids: NDArray[np.int32]
    lists: dict[int, pa.LargeListArray]
    floats: NDArray[np.float32]  # the scaled numbers, then any labels and the weight

    @classmethod
    def of(cls, encoded: pa.RecordBatch) -> "Rows":
        ids, floats, lists = [], [], {}
        for place, column in enumerate(encoded.columns):
            if isinstance(column, pa.Int32Array):
                ids.append(column.to_numpy())
            elif isinstance(column, pa.FloatArray):
                floats.append(column.to_numpy())
            else:
                lists[place] = column

        def matrix(columns: list[np.ndarray], dtype: type) -> np.ndarray:
            return np.array(columns, dtype).reshape(len(columns), len(encoded))

        return cls(matrix(ids, np.int32), lists, matrix(floats, np.float32))

    @classmethod
    def joined(cls, pieces: Sequence["Rows"]) -> "Rows":
        return cls(
            np.concatenate([piece.ids for piece in pieces], axis=1),
            {n: pa.concat_arrays([piece.lists[n] for piece in pieces]) for n in pieces[0].lists},
            np.concatenate([piece.floats for piece in pieces], axis=1),
        )

    def __len__(self) -> int:
        return self.ids.shape[1]

    def __getitem__(self, run: slice) -> "Rows":
        lists = {place: column[run] for place, column in self.lists.items()}
        return Rows(self.ids[:, run], lists, self.floats[:, run])

    def take(self, order: NDArray[np.int64]) -> "Rows":
        lists = {place: column.take(order) for place, column in self.lists.items()}
        return Rows(self.ids.take(order, axis=1), lists, self.floats.take(order, axis=1))


@dataclass(frozen=True)
class Batch:
    """One worker's rows.

    TorchRec needs the same batch size on every worker, so `lengths` is padded with empty bags.
    They look nothing up, and their outputs are cut off before the towers.
    """

    ids: Tensor  # table rows, field by field
    lengths: Tensor  # [fields, padded rows]
    numbers: Tensor  # [rows, numbers, 2]: the value or 0, and whether it is null
    labels: Tensor  # [rows, labels], or empty when scoring
    weights: Tensor  # [rows], likewise

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def bag_sizes(self) -> Tensor:
        """[rows, fields]"""
        return self.lengths[:, : self.rows].T

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*(change(getattr(self, field.name)) for field in fields(self)))


def make_batch(rows: Rows | None, shape: RowShape, padded_rows: int, labels: int = 1) -> Batch:
    """`rows` is None for a worker that has none in this step."""
    if rows is None:
        rows = Rows(
            np.empty((0, 0), np.int32), {}, np.empty((shape.numbers + labels + 1, 0), np.float32)
        )
    lengths = np.zeros((shape.bags + shape.sequences, padded_rows), np.int32)
    lengths[:, : len(rows)] = 1
    ids = rows.ids.reshape(-1)
    if rows.lists:
        by_field = list(rows.ids)
        for place, column in rows.lists.items():
            by_field.insert(place, column.flatten().to_numpy())
            lengths[place, : len(rows)] = np.diff(column.offsets.to_numpy())
        ids = np.concatenate(by_field)
    values, target = rows.floats[: shape.numbers].T, rows.floats[shape.numbers :]
    is_null = np.isnan(values)
    numbers = np.stack([np.where(is_null, 0, values), is_null], axis=2)
    tensors = ids, lengths, numbers, target[:-1].T, target[-1:].reshape(-1)
    return Batch(*map(torch.from_numpy, tensors))


def padded_tokens(values: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """From a row for each token [N, D], field by field, to [rows, fields, longest, D]."""
    counts, owners = lengths.flatten().long(), torch.arange(lengths.numel(), device=lengths.device)
    shifts = owners * longest - (counts.cumsum(0) - counts)
    places = shifts.repeat_interleave(counts, output_size=len(values))
    places += torch.arange(len(values), device=values.device)
    padded = values.new_zeros(len(counts) * longest, values.shape[1]).index_copy(0, places, values)
    return padded.view(*lengths.shape, longest, values.shape[1]).transpose(0, 1)
