"""A sample of a data set that costs little to read."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import CHUNK_ROWS, DataFile

Chunks = Iterator[tuple[DataFile, pa.RecordBatch]]


def sample_rows(dataset: Dataset, columns: list[str], rows: int) -> Chunks:
    """Chunks from row groups all over the data set, and from all over each group."""
    groups = dataset.groups()
    count = min(len(groups), max(32, rows * len(groups) // dataset.rows))
    quota = rows // count + 1
    for place in np.unique(np.linspace(0, len(groups) - 1, count).round().astype(int)):
        file, group = groups[place]
        # Decoding is what costs, so a huge group is sampled from its start only.
        span = min(file.group_rows[group], 16 * quota + CHUNK_ROWS)
        for chunk in islice(file.read(group, columns), -(-span // CHUNK_ROWS)):
            yield file, chunk.slice(0, -(-len(chunk) * quota // span))
