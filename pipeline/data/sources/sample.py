"""A sample of a data set that costs little to read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.sources.chunk_size import CHUNK_ROWS
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.stored_file import StoredFile

# Long cells, and files of a few rows and many columns, make the sample smaller.
SAMPLE_BYTES, SAMPLE_COLUMN_CHUNKS = 512 << 20, 100_000
LEAST_GROUPS = 32

Chunks = Iterator[tuple[DataFile, pa.RecordBatch]]


class SampledGroup(NamedTuple):
    """About `rows` rows from all over a row group, in about `room` bytes at most."""

    file: DataFile
    group: int
    rows: int
    room: int
    key: None = None

    @property
    def stored(self) -> StoredFile:
        return self.file.stored

    def chunks(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        # Decoding is what costs, so a huge group is sampled from its start only.
        span = left = min(self.file.group_rows[self.group], 16 * self.rows + CHUNK_ROWS)
        room = self.room
        for chunk in self.file.read(self.group, columns):
            fitting = room * len(chunk) // max(chunk.nbytes, 1) + 1
            kept = chunk.slice(0, min(-(-len(chunk) * self.rows // span), fitting))
            # A slice would keep all of the chunk's memory.
            yield kept if len(kept) == len(chunk) else pa.concat_batches([kept])
            left, room = left - len(chunk), room - kept.nbytes
            if min(left, room) <= 0:
                break


def sampled_groups(dataset: Dataset, columns: list[str], rows: int) -> list[SampledGroup]:
    """Row groups from all over the data set."""
    groups = dataset.groups()
    wanted = min(rows * len(groups) // dataset.rows, SAMPLE_COLUMN_CHUNKS // len(columns))
    count = min(len(groups), max(LEAST_GROUPS, wanted))
    places = np.unique(np.linspace(0, len(groups) - 1, count).round().astype(int))
    return [SampledGroup(*groups[n], rows // count + 1, SAMPLE_BYTES // count) for n in places]


def sample_rows(dataset: Dataset, columns: list[str], rows: int) -> Chunks:
    groups = sampled_groups(dataset, columns, rows)
    return ((group.file, raw) for group in groups for raw in group.chunks(columns))
