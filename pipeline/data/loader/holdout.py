"""Chooses some rows of a data set, such as those that validate. A group's rows stay together."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import Keys, as_fractions, random_per_row, row_keys
from crossfuse.pipeline.data.features.key_index import find_sorted
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.times import as_days, time_order
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.errors import InputError

TIME_SAMPLE_ROWS = 1 << 20
# Requests and sessions are short, so few of them span the edge between two splits.
MOST_SPANNING_SHARE = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowRange:
    """The rows from `low` up to `high`: by their `time`, or else by a fixed number in [0, 1).

    That number comes from the row's `group`, or from its file and its place there, so more files
    change nothing. A row without a time is earlier than all others. The groups in `spanning` have
    rows on both sides of an edge, and take their times from `starts`.
    """

    time: str | None
    low: float = -np.inf
    high: float = np.inf
    group: str | None = None
    in_days: bool = False
    spanning: tuple[int, ...] = ()
    starts: tuple[float, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.time, self.group]))

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        if self.time is None:
            places = random_per_row(file.identity, first_row, len(raw))
            if self.group is not None:
                keys = row_keys(self.group, raw[self.group])
                places = np.where(keys == 0, places, as_fractions(keys))
        else:
            places = self.times(raw)
            if self.group is not None and self.spanning:
                keys = row_keys(self.group, raw[self.group])
                at, is_spanning = find_sorted(np.array(self.spanning, np.uint64), keys)
                places = np.where(is_spanning, np.take(self.starts, at), places)
        return (places >= self.low) & (places < self.high)

    def times(self, raw: pa.RecordBatch) -> NDArray[np.float64]:
        assert self.time is not None
        times = (as_days if self.in_days else time_order)(self.time, raw[self.time])
        return np.where(np.isnan(times), -np.inf, times)

    def with_whole_groups(self, dataset: Dataset, edges: Sequence[float]) -> "RowRange":
        """Gives a group that spans one of these `edges` in time to the side where it starts."""
        if self.time is None or self.group is None or not edges:
            return self
        keys, ends, pending = np.empty(0, np.uint64), np.empty(0), []
        pending_keys = 0
        for own, times in self._keys_and_times(dataset):
            is_late = (times >= min(edges)) & (own != 0)
            pending.append(_latest(own[is_late], times[is_late]))
            if (pending_keys := pending_keys + len(pending[-1][0])) > len(keys):
                keys, ends = _latest(*map(np.concatenate, zip((keys, ends), *pending, strict=True)))
                pending, pending_keys = [], 0
        keys, ends = _latest(*map(np.concatenate, zip((keys, ends), *pending, strict=True)))
        starts = ends.copy()
        for own, times in self._keys_and_times(dataset):
            at, is_found = find_sorted(keys, own)
            np.minimum.at(starts, at[is_found], times[is_found])
        first, last = (np.searchsorted(sorted(edges), side, "right") for side in (starts, ends))
        if (spans := first != last).sum() > MOST_SPANNING_SHARE * len(keys):
            log.warning(
                f"{spans.mean():.0%} of the held-out values of {self.group!r} began earlier, so "
                "their rows go to the earlier split. data.group is for requests or sessions."
            )
        return replace(self, spanning=(*keys[spans].tolist(),), starts=(*starts[spans].tolist(),))

    def _keys_and_times(self, dataset: Dataset) -> Iterator[tuple[Keys, NDArray[np.float64]]]:
        assert self.group is not None
        for file, raw in dataset.chunks(self.columns):
            with file.named_in_errors():
                yield row_keys(self.group, raw[self.group]), self.times(raw)


@dataclass(frozen=True)
class ChosenRows:
    """Holds out a range of rows of some files, by path, and every row of the other files."""

    ranges: Mapping[str, RowRange]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted({column for rows in self.ranges.values() for column in rows.columns}))

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        if (rows := self.ranges.get(file.path)) is None:
            return np.ones(len(raw), bool)
        return rows.holds(file, first_row, raw)


Holdout = RowRange | ChosenRows


def sample_times(dataset: Dataset, time: str, in_days: bool = False) -> NDArray[np.float64]:
    """Some rows' times, with minus infinity for null."""
    check_columns(dataset, {time: "time"})
    random, rate = np.random.default_rng(0), TIME_SAMPLE_ROWS / dataset.rows
    every, pieces = RowRange(time, in_days=in_days), []
    for file, chunk in dataset.chunks([time]):
        with file.named_in_errors():
            pieces.append(every.times(chunk)[random.random(len(chunk)) < rate])
    return np.concatenate(pieces)


def last_day(dataset: Dataset, time: str) -> float:
    """The start of the newest row's day, in days since 1970."""
    check_columns(dataset, {time: "time"})
    every, newest = RowRange(time, in_days=True), -np.inf
    for file, chunk in dataset.chunks([time]):
        with file.named_in_errors():
            newest = every.times(chunk).max(initial=newest)
    if newest == -np.inf:
        raise InputError(f"{dataset.name}: the time column {time!r} is null in every row.")
    return float(np.floor(newest))


def start_of_latest(sample: NDArray[np.float64], share: float, time: str, source: str) -> float:
    """The time from which about this share of the rows lie. Rows of one time stay together."""
    times, counts = np.unique(sample[sample > -np.inf], return_counts=True)
    if len(times) < 2:
        raise InputError(
            f"{source}: the time column {time!r} has no earlier and later rows. "
            "Remove data.time, or set data.valid."
        )
    share_from = np.cumsum(counts[::-1])[::-1] / len(sample)
    return float(times[1:][np.abs(share_from[1:] - share).argmin()])


def _latest(keys: Keys, times: NDArray[np.float64]) -> tuple[Keys, NDArray[np.float64]]:
    """The distinct keys in ascending order, and the latest time of each."""
    distinct, places = np.unique(keys, return_inverse=True)
    latest = np.full(len(distinct), -np.inf)
    np.maximum.at(latest, places, times)
    return distinct, latest
