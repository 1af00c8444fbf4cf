"""Encoded rows as tensors."""

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from crossfuse.models.options import RowShape


@dataclass(frozen=True)
class Batch:
    """One worker's rows.

    TorchRec needs the same batch size on every worker, so `lengths` is padded with empty bags.
    They look nothing up, and their outputs are cut off before the towers.
    """

    ids: Tensor  # table rows, field by field
    lengths: Tensor  # [fields, padded rows]
    numbers: Tensor  # [rows, numbers, 2]: the value or 0, and whether it is null
    labels: Tensor  # [rows], or empty when scoring
    weights: Tensor  # likewise

    @property
    def rows(self) -> int:
        return len(self.numbers)

    @property
    def bag_sizes(self) -> Tensor:
        """[rows, fields]"""
        return self.lengths[:, : self.rows].T

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(getattr(self, field.name).to(device) for field in fields(self)))


def make_batch(encoded: pa.RecordBatch | None, shape: RowShape, padded_rows: int) -> Batch:
    """`encoded` is None for a worker that has no rows in this step."""
    rows = 0 if encoded is None else len(encoded)
    ids = [np.empty(0, np.int32)]
    lengths = np.zeros((shape.lookups, padded_rows), np.int32)
    numbers = np.zeros((rows, shape.numbers, 2), np.float32)
    labels = weights = np.empty(0, np.float32)
    if encoded is not None:
        for field, column in enumerate(encoded.columns[: shape.lookups]):
            is_list = pa.types.is_large_list(column.type)
            ids.append((column.flatten() if is_list else column).to_numpy())
            lengths[field, :rows] = np.diff(column.offsets.to_numpy()) if is_list else 1
        for place in range(shape.numbers):
            values = encoded.column(shape.lookups + place).to_numpy()
            numbers[:, place, 0] = np.nan_to_num(values)
            numbers[:, place, 1] = np.isnan(values)
        if "label" in encoded.column_names:
            labels, weights = (encoded[name].to_numpy().copy() for name in ("label", "weight"))
    return Batch(*map(torch.from_numpy, (np.concatenate(ids), lengths, numbers, labels, weights)))
