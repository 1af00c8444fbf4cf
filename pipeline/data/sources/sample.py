"""A sample of a data set that costs little to read."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.sources.chunk_size import CHUNK_ROWS
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile

# Long cells, and files of a few rows and many columns, make the sample smaller.
SAMPLE_BYTES, SAMPLE_COLUMN_CHUNKS = 512 << 20, 100_000
LEAST_GROUPS = 32

Chunks = Iterator[tuple[DataFile, pa.RecordBatch]]


def sample_rows(dataset: Dataset, columns: list[str], rows: int) -> Chunks:
    """Chunks from row groups all over the data set, and from all over each group."""
    groups = dataset.groups()
    wanted = min(rows * len(groups) // dataset.rows, SAMPLE_COLUMN_CHUNKS // len(columns))
    count = min(len(groups), max(LEAST_GROUPS, wanted))
    quota = rows // count + 1
    for place in np.unique(np.linspace(0, len(groups) - 1, count).round().astype(int)):
        file, group = groups[place]
        # Decoding is what costs, so a huge group is sampled from its start only.
        span = left = min(file.group_rows[group], 16 * quota + CHUNK_ROWS)
        room = SAMPLE_BYTES // count
        for chunk in file.read(group, columns):
            fitting = room * len(chunk) // max(chunk.nbytes, 1) + 1
            kept = chunk.slice(0, min(-(-len(chunk) * quota // span), fitting))
            # A slice would keep all of the chunk's memory.
            yield file, kept if len(kept) == len(chunk) else pa.concat_batches([kept])
            left, room = left - len(chunk), room - kept.nbytes
            if min(left, room) <= 0:
                break
