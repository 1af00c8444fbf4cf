"""Encoded rows as matrices, which are cheap to cut, join and shuffle."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import Keys


@dataclass(frozen=True)
class EncodedRows:
    """Encoded rows as [columns, rows] matrices. `lists` are keyed by their field's place."""

    ids: NDArray[np.int32]
    lists: dict[int, pa.LargeListArray]
    floats: NDArray[np.float32]  # the scaled numbers and positions, then any labels and the weight
    groups: Keys  # one column or none

    @classmethod
    def of(cls, encoded: pa.RecordBatch) -> "EncodedRows":
        plain: dict[pa.DataType, list[np.ndarray]] = {
            pa.int32(): [],
            pa.float32(): [],
            pa.uint64(): [],
        }
        lists = {}
        for place, column in enumerate(encoded.columns):
            if isinstance(column, pa.LargeListArray):
                lists[place] = column
            else:
                plain[column.type].append(column.to_numpy())
        ids, floats, groups = (
            np.array(columns, dtype).reshape(len(columns), len(encoded))
            for columns, dtype in zip(plain.values(), ("i4", "f4", "u8"), strict=True)
        )
        return cls(ids, lists, floats, groups)

    @classmethod
    def joined(cls, pieces: Sequence["EncodedRows"]) -> "EncodedRows":
        return cls(
            np.concatenate([piece.ids for piece in pieces], axis=1),
            {n: pa.concat_arrays([piece.lists[n] for piece in pieces]) for n in pieces[0].lists},
            np.concatenate([piece.floats for piece in pieces], axis=1),
            np.concatenate([piece.groups for piece in pieces], axis=1),
        )

    @property
    def nbytes(self) -> int:
        matrices = self.ids.nbytes + self.floats.nbytes + self.groups.nbytes
        return matrices + sum(column.nbytes for column in self.lists.values())

    def __len__(self) -> int:
        return self.ids.shape[1]

    def __getitem__(self, run: slice) -> "EncodedRows":
        lists = {place: column[run] for place, column in self.lists.items()}
        return EncodedRows(self.ids[:, run], lists, self.floats[:, run], self.groups[:, run])

    def take(self, order: NDArray[np.int64]) -> "EncodedRows":
        lists = {place: column.take(order) for place, column in self.lists.items()}
        ids, floats = self.ids.take(order, axis=1), self.floats.take(order, axis=1)
        return EncodedRows(ids, lists, floats, self.groups.take(order, axis=1))
