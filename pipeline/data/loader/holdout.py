"""Sets some rows of a data set apart, such as those that validate."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import random_per_row
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.times import time_order
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.errors import InputError

TIME_SAMPLE_ROWS = 1 << 20


@dataclass(frozen=True)
class ShareHoldout:
    """A share of the rows, fixed by each row's file and place. More files leave it as it is."""

    share: float
    columns: tuple[str, ...] = ()

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        return random_per_row(file.identity, first_row, len(raw)) < self.share


@dataclass(frozen=True)
class TimeHoldout:
    """The rows from a time onwards. Rows without a time train."""

    columns: tuple[str]
    start: float

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        return time_order(self.columns[0], raw[self.columns[0]]) >= self.start


@dataclass(frozen=True)
class RowRange:
    """The rows from `low` up to `high`: by their `time` or, without one, by `random_per_row`."""

    time: str | None
    low: float = -np.inf
    high: float = np.inf


@dataclass(frozen=True)
class ChosenRows:
    """Holds out a range of rows of some files, by path, and every row of the other files."""

    ranges: Mapping[str, RowRange]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted({rows.time for rows in self.ranges.values() if rows.time}))

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        if (rows := self.ranges.get(file.path)) is None:
            return np.ones(len(raw), bool)
        if rows.time is None:
            places = random_per_row(file.identity, first_row, len(raw))
        else:
            places = np.nan_to_num(time_order(rows.time, raw[rows.time]), nan=-np.inf)
        return (places >= rows.low) & (places < rows.high)


Holdout = ShareHoldout | TimeHoldout | ChosenRows


def sample_times(dataset: Dataset, time: str) -> NDArray[np.float64]:
    check_columns(dataset, {time: "time"})
    random, rate = np.random.default_rng(0), TIME_SAMPLE_ROWS / dataset.rows
    pieces = []
    for file, group in dataset.groups():
        with file.named_in_errors():
            for chunk in file.read(group, [time]):
                pieces.append(time_order(time, chunk[time])[random.random(len(chunk)) < rate])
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
