"""Knows a row by its values, since compacting a lake table moves it. Nights store these hashes."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.ids import GOLDEN, Keys, mix, row_keys
from crossfuse.pipeline.data.features.lists import list_items
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.features.times import time_order
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import RowGroup
from crossfuse.pipeline.data.sources.scans import scan
from crossfuse.pipeline.data.sources.schema import family


def row_hashes(raw: pa.RecordBatch, columns: Sequence[str]) -> Keys:
    """A null adds nothing, so a new column leaves the older rows' hashes as they were."""
    hashes = np.zeros(len(raw), np.uint64)
    for column in columns:
        own, (salt,) = value_hashes(column, raw[column]), row_keys(column, pa.array([column]))
        hashes += np.where(own == 0, 0, mix(own + salt))
    return mix(hashes)


def contents_fingerprint(dataset: Dataset, names: Iterable[str]) -> str:
    """The same for the same values of these columns, in any files and any order of rows."""
    columns = sorted(names)
    sums = scan(partial(_summed, columns), dataset.groups(), lambda _: f"row hashes {columns}")
    return f"{dataset.rows}-{sum(sums) % 2**64:016x}"


def _summed(columns: list[str], rows: RowGroup) -> int:
    return sum(int(row_hashes(raw, columns).sum()) for raw in rows.chunks(columns))


def value_hashes(column: str, values: pa.Array) -> Keys:
    stored = family(values.type)
    if stored.startswith("list"):
        items, lengths = list_items(values)
        rows, sums = np.repeat(np.arange(len(values)), lengths), np.zeros(len(values), np.uint64)
        places = (np.arange(len(items)) - (lengths.cumsum() - lengths)[rows]).astype(np.uint64)
        np.add.at(sums, rows, mix(value_hashes(column, items) + places * GOLDEN))
        return sums
    if stored in ("float", "timestamp"):
        numbers = (as_floats if stored == "float" else time_order)(column, values)
        return np.where(np.isnan(numbers), 0, mix(numbers.view(np.uint64) + GOLDEN))
    return row_keys(column, values)
