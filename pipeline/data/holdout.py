"""Sets some rows of a data set apart, such as those that validate."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.ids import row_lottery
from crossfuse.pipeline.data.numbers import as_floats
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.data.schema import check_columns, family
from crossfuse.pipeline.errors import InputError

TIME_SAMPLE_ROWS = 1 << 20


@dataclass(frozen=True)
class ShareHoldout:
    """A share of the rows, fixed by each row's file and place. More files leave it as it is."""

    share: float
    columns: tuple[str, ...] = ()

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        return row_lottery(file.identity, first_row, len(raw)) < self.share


@dataclass(frozen=True)
class TimeHoldout:
    """The rows from a time onwards. Rows without a time train."""

    columns: tuple[str]
    start: float

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        return as_times(self.columns[0], raw[self.columns[0]]) >= self.start


@dataclass(frozen=True)
class RowRange:
    """The rows from `low` up to `high`, by their `time` or, without one, by a lot in [0, 1)."""

    time: str | None
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True)
class ChosenRows:
    """A range of rows for some files, by path, and all of every other file."""

    ranges: Mapping[str, RowRange]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted({rows.time for rows in self.ranges.values() if rows.time}))

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        if (rows := self.ranges.get(file.path)) is None:
            return np.ones(len(raw), bool)
        if rows.time is None:
            places = row_lottery(file.identity, first_row, len(raw))
        else:
            places = np.nan_to_num(as_times(rows.time, raw[rows.time]), nan=-np.inf)
        return (places >= rows.low) & (places < rows.high)


Holdout = ShareHoldout | TimeHoldout | ChosenRows


def sample_times(dataset: Dataset, time: str) -> NDArray[np.float64]:
    check_columns(dataset, {time: "time"})
    random, rate = np.random.default_rng(0), TIME_SAMPLE_ROWS / dataset.rows
    pieces = []
    for file, group in dataset.groups():
        with file.named_in_errors():
            for chunk in file.read(group, [time]):
                pieces.append(as_times(time, chunk[time])[random.random(len(chunk)) < rate])
    return np.concatenate(pieces)


def choose_holdout(dataset: Dataset, share: float, time: str | None) -> Holdout:
    if time is None:
        return ShareHoldout(share)
    sample = sample_times(dataset, time)
    times, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if len(times) < 2:
        raise InputError(
            f"{dataset.name}: the time column {time!r} has no earlier and later rows. "
            "Remove data.time, or set data.valid."
        )
    # Rows of one time stay together, so take the boundary that comes nearest to the share.
    share_from = np.cumsum(counts[::-1])[::-1] / len(sample)
    return TimeHoldout((time,), float(times[1:][np.abs(share_from[1:] - share).argmin()]))


def as_times(column: str, values: pa.Array) -> NDArray[np.float64]:
    """Numbers that sort as the times do. Null becomes NaN."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if family(values.type) == "text":
        values = _parse_times(column, values.cast(pa.large_string()))
    if pa.types.is_temporal(values.type):
        zone = getattr(values.type, "tz", None)
        values = values.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    return as_floats(column, values)


def _parse_times(column: str, text: pa.Array) -> pa.Array:
    for dtype in (pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            return text.cast(dtype)
        except pa.ArrowInvalid:
            continue
    raise InputError(
        f"the time column {column!r} holds text such as {pc.drop_null(text)[0].as_py()!r} that is "
        "not all in ISO 8601, so its order is unclear. Store it as a timestamp or as 2026-01-31."
    )
