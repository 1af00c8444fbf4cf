"""Chooses some rows of a data set, such as those that validate. A group's rows stay together."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import Keys, as_fractions, random_per_row, row_keys
from crossfuse.pipeline.data.features.key_index import find_sorted
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.row_hashes import row_hashes
from crossfuse.pipeline.data.features.times import as_days, time_order
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile, RowGroup
from crossfuse.pipeline.data.sources.scans import scan, scan_tasks
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError

TIME_SAMPLE_ROWS = 1 << 20
# Requests and sessions are short, so few of them span the edge between two splits.
MOST_SPANNING_SHARE = 0.1

_Times = tuple[Keys, NDArray[np.float64]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowRange:
    """The rows from `low` up to `high`: by their `time`, or else by a fixed number in [0, 1).

    That number comes from the row's `group`, or from its file and its place there, so more files
    change nothing. A row without a time is earlier than all others. The groups in `spanning` have
    rows on both sides of an edge, and take their times from `starts`. With `hashed` columns, the
    number comes from their values in place of the file.
    """

    time: str | None
    low: float = -np.inf
    high: float = np.inf
    group: str | None = None
    in_days: bool = False
    spanning: tuple[int, ...] = ()
    starts: tuple[float, ...] = ()
    hashed: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.time, self.group, *self.hashed]))

    def holds(self, file: DataFile, first_row: int, raw: pa.RecordBatch) -> NDArray[np.bool_]:
        if self.time is None:
            places = random_per_row(file.identity, first_row, len(raw))
            if self.hashed:
                places = as_fractions(row_hashes(raw, self.hashed))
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
        groups = dataset.groups()
        newest = self.newest_times(dataset)
        late = [rows for rows, time in zip(groups, newest, strict=True) if time >= min(edges)]
        keys, ends = _latest_of_all(scan_tasks(partial(self._group_ends, min(edges)), late))
        starts = ends.copy()
        for places, times in scan_tasks(partial(self._group_starts, keys), groups):
            starts[places] = np.minimum(starts[places], times)
        first, last = (np.searchsorted(sorted(edges), side, "right") for side in (starts, ends))
        if (spans := first != last).sum() > MOST_SPANNING_SHARE * len(keys):
            log.warning(
                f"{spans.mean():.0%} of the held-out values of {self.group!r} began earlier, so "
                "their rows go to the earlier split. data.group is for requests or sessions."
            )
        return replace(self, spanning=(*keys[spans].tolist(),), starts=(*starts[spans].tolist(),))

    def newest_times(self, dataset: Dataset) -> list[float]:
        """Of each row group."""
        return scan(self._newest, dataset.groups(), lambda _: f"newest {self.time} {self.in_days}")

    def _newest(self, rows: RowGroup) -> float:
        with rows.file.named_in_errors():
            return max(float(self.times(raw).max()) for raw in rows.chunks(self.columns[:1]))

    def _group_ends(self, edge: float, pieces: list[RowGroup]) -> _Times:
        """The groups that have a row from `edge` on, and their latest times."""
        found = self._keys_and_times(pieces)
        return _latest_of_all(
            (k[late], t[late]) for k, t in found for late in [(t >= edge) & (k != 0)]
        )

    def _group_starts(self, keys: Keys, pieces: list[RowGroup]) -> _Times:
        """The places among `keys` of the groups that these rows have, and their earliest times."""
        found = ((*find_sorted(keys, own), times) for own, times in self._keys_and_times(pieces))
        places, negated = _latest_of_all(
            (at[is_in].astype("u8"), -t[is_in]) for at, is_in, t in found
        )
        return places, -negated

    def _keys_and_times(self, pieces: list[RowGroup]) -> Iterator[_Times]:
        assert self.group is not None
        for rows in pieces:
            with rows.file.named_in_errors():
                for raw in rows.chunks(self.columns):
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


class _PlacedGroup(NamedTuple):
    """A row group that follows `before` rows of its data set."""

    before: int
    group: RowGroup
    stored: StoredFile
    rows: int
    key: None = None


def sample_times(dataset: Dataset, time: str, in_days: bool = False) -> NDArray[np.float64]:
    """Some rows' times, with minus infinity for null."""
    check_columns(dataset, {time: "time"})
    groups, every = dataset.groups(), RowRange(time, in_days=in_days)
    starts = accumulate((rows.rows for rows in groups), initial=0)
    placed = [_PlacedGroup(n, g, g.stored, g.rows) for n, g in zip(starts, groups, strict=False)]
    sample = partial(_sampled_times, every, TIME_SAMPLE_ROWS / dataset.rows)
    return np.concatenate([*scan_tasks(sample, placed)])


def _sampled_times(every: RowRange, rate: float, pieces: list[_PlacedGroup]) -> NDArray[np.float64]:
    # Each row has its own draw of one sequence, whichever task it falls to.
    random, found = np.random.Generator(np.random.PCG64(0).advance(pieces[0].before)), []
    for rows in (piece.group for piece in pieces):
        with rows.file.named_in_errors():
            for raw in rows.chunks(every.columns):
                found.append(every.times(raw)[random.random(len(raw)) < rate])
    return np.concatenate(found)


def last_day(dataset: Dataset, time: str) -> float:
    """The start of the newest row's day, in days since 1970."""
    check_columns(dataset, {time: "time"})
    newest = max(RowRange(time, in_days=True).newest_times(dataset))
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


def _latest_of_all(pieces: Iterable[_Times]) -> _Times:
    merged, waiting = [(np.empty(0, np.uint64), np.empty(0))], 0
    for piece in pieces:
        merged.append(_latest(*piece))
        if (waiting := waiting + len(merged[-1][0])) > len(merged[0][0]):
            merged, waiting = [_latest(*map(np.concatenate, zip(*merged, strict=True)))], 0
    return _latest(*map(np.concatenate, zip(*merged, strict=True)))


def _latest(keys: Keys, times: NDArray[np.float64]) -> tuple[Keys, NDArray[np.float64]]:
    """The distinct keys in ascending order, and the latest time of each."""
    distinct, places = np.unique(keys, return_inverse=True)
    latest = np.full(len(distinct), -np.inf)
    np.maximum.at(latest, places, times)
    return distinct, latest
