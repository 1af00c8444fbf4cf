"""Divides the newest day into rows that train, rows that validate and rows for the gate."""

import logging
import zlib
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

import numpy as np

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.row_hashes import row_hashes
from crossfuse.pipeline.data.loader.holdout import RowRange, sample_times
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.errors import InputError

SAMPLE_ROWS = 100_000

log = logging.getLogger(__name__)


class DayRanges(NamedTuple):
    trained: RowRange
    untrained: RowRange
    valid: RowRange
    gate: RowRange


@dataclass(frozen=True)
class DaySplit:
    """Rows validate from `valid_from`, and go to the gate from `gate_from`.

    A run of one epoch has no best epoch to choose, so it trains on the validation rows too. In a
    lake table, whose files come and go, a random split is by the values of the `hashed` columns.
    """

    day: date
    time: str | None
    valid_from: float
    gate_from: float
    trains_valid: bool
    layout: int
    group: str | None = None
    hashed: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """A part of each candidate's stored key, so this text must never change."""
        return (
            f"Cut(day={self.day!r}, time={self.time!r}, valid_from={self.valid_from!r}, "
            f"gate_from={self.gate_from!r}, trains_valid={self.trains_valid}, layout={self.layout})"
            f"{self.group or ''}{self.hashed or ''}"
        )

    def fits(self, dataset: Dataset) -> bool:
        """Whether the split still picks the same rows. A random one depends on the files."""
        return self.time is not None or bool(self.hashed) or self.layout == _layout(dataset)

    def ranges(self, dataset: Dataset) -> DayRanges:
        every = RowRange(self.time, group=self.group, hashed=self.hashed)
        if self.group is not None:
            dataset = dataset.with_nulls_for([self.group])
            every = every.with_whole_groups(dataset, [self.valid_from, self.gate_from])
        end = self.gate_from if self.trains_valid else self.valid_from
        return DayRanges(
            replace(every, high=end),
            replace(every, low=end),
            replace(every, low=self.valid_from, high=self.gate_from),
            replace(every, low=self.gate_from),
        )


def split_day(day: date, dataset: Dataset, config: Config) -> DaySplit:
    """Splits by data.time where that divides the day finely enough, and otherwise at random."""
    most = config.gate.max_rows / dataset.rows
    gate, valid = min(config.gate.share, most), min(config.data.valid_share, most)
    shares, trains_valid = np.array([1 - gate - valid, 1 - gate]), config.train.epochs == 1
    time, edges = None, shares
    if config.data.time and (by_time := _time_edges(dataset, config.data.time, shares)) is not None:
        time, edges = config.data.time, by_time
    valid_from, gate_from = edges.tolist()
    is_table = dataset.files[0].stored.is_in_table
    hashed = _telling_columns(dataset, config) if is_table and time is None else ()
    layout, group = 0 if hashed else _layout(dataset), config.data.group
    return DaySplit(day, time, valid_from, gate_from, trains_valid, layout, group, hashed)


def _telling_columns(dataset: Dataset, config: Config) -> tuple[str, ...]:
    """The features, if they tell nearly all rows apart. Equal rows would all go to one side."""
    columns = [column for column in config.features or () if column in dataset.columns]
    chunks = sample_rows(dataset, columns, SAMPLE_ROWS) if columns else ()
    hashes = np.concatenate([np.empty(0, "u8"), *(row_hashes(raw, columns) for _, raw in chunks)])
    return (*columns,) if len(np.unique(hashes)) > len(hashes) / 2 else ()


def _time_edges(dataset: Dataset, time: str, shares: np.ndarray) -> np.ndarray | None:
    try:
        times = sample_times(dataset, time)
    except InputError as error:
        log.warning(f"The gate's rows are sampled at random: data.time is unusable. {error}")
        return None
    edges: np.ndarray = np.quantile(times, shares, method="higher")
    found = np.bincount(np.searchsorted(edges, times, "right"), minlength=3) / len(times)
    return edges if (np.abs(found / np.diff([0, *shares, 1]) - 1) < 0.5).all() else None


def _layout(dataset: Dataset) -> int:
    listing = "\n".join(f"{file.identity} {sum(file.group_rows)}" for file in dataset.files)
    return zlib.crc32(listing.encode())
