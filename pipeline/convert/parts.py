"""Writes rows as Parquet files of a good size, in one folder or in one for each day."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossfuse.pipeline.data.features.times import are_compact_times, as_timestamps
from crossfuse.pipeline.errors import InputError

GROUP_ROWS, HELD_BYTES, FILE_BYTES = 131_072, 64 << 20, 256 << 20
OPEN_FILES, MOST_DAYS = 256, 10_000
MARKER = "_SUCCESS"


class Parts:
    """Writes rows to each folder's files, in the order in which they came."""

    def __init__(self, root: Path, schema: pa.Schema, is_one_file: bool) -> None:
        self._root, self._schema, self._is_one_file = root, schema, is_one_file
        self._held: dict[str, list[pa.Table]] = defaultdict(list)
        self._held_bytes: Counter[str] = Counter()
        self._open: dict[str, pq.ParquetWriter] = {}
        self.files: Counter[str] = Counter()

    def write(self, folder: str, rows: pa.Table) -> None:
        self._held[folder].append(rows)
        self._held_bytes[folder] += rows.nbytes
        if len(self._held_bytes) > MOST_DAYS:
            raise InputError(f"--time gives over {MOST_DAYS:,} days. Check the column.")
        if sum(map(len, self._held[folder])) >= GROUP_ROWS:
            self._flush(folder)
        while self._held_bytes.total() > HELD_BYTES:
            self._flush(self._held_bytes.most_common(1)[0][0])

    def finish(self) -> None:
        for folder in [*self._held]:
            self._flush(folder)
        while self._open:
            self._open.popitem()[1].close()
        for folder in () if self._is_one_file else self.files:
            (self._root / folder / MARKER).touch()

    def _flush(self, folder: str) -> None:
        rows, self._held_bytes[folder] = pa.concat_tables(self._held.pop(folder)), 0
        writer = self._open.pop(folder, None) or self._begin(folder)
        writer.write_table(rows, len(rows))
        if Path(writer.where).stat().st_size > FILE_BYTES and not self._is_one_file:
            writer.close()
        else:
            self._open[folder] = writer

    def _begin(self, folder: str) -> pq.ParquetWriter:
        if len(self._open) == OPEN_FILES:
            self._open.pop(next(iter(self._open))).close()
        path = self._root / folder / f"part-{self.files[folder]:05}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.files[folder] += 1
        return pq.ParquetWriter(path, self._schema)


def by_day(rows: pa.Table, column: str, zone: str) -> Iterator[tuple[str, pa.Table]]:
    """Each day's folder and rows. A time with no zone is taken as it is written."""
    stored = rows[column].combine_chunks()
    if are_compact_times(stored):
        raise InputError(
            f"--time: {column!r} holds values such as {stored.drop_null()[0]}, which are Unix "
            "times or dates. Add their --date-format, such as '%Y%m%d%H'."
        )
    times = as_timestamps(column, stored)
    if times.null_count:
        raise InputError(f"Some rows have no {column!r}, and so belong to no day. Fill it in.")
    if getattr(stored.type, "tz", None) or not pa.types.is_temporal(stored.type):
        times = pc.local_timestamp(times.cast(pa.timestamp("us", zone)))
    days = times.cast(pa.date32()).to_numpy(zero_copy_only=False)
    order = np.argsort(days, kind="stable")
    distinct, starts = np.unique(days[order], return_index=True)
    for day, own in zip(distinct, np.split(order, starts[1:]), strict=True):
        yield f"date={day}", rows.take(own)
