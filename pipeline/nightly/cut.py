"""Divides the newest day into rows that train, rows that validate and rows for the gate."""

from dataclasses import dataclass
from datetime import date

import numpy as np

from crossfuse.pipeline.config import Config
from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.holdout import RowRange, sample_times


@dataclass(frozen=True)
class Cut:
    """Rows validate from `valid_from`, and go to the gate from `gate_from`.

    A run of one epoch has no best epoch to choose, so it trains on the validation rows too.
    """

    day: date
    time: str | None
    valid_from: float
    gate_from: float
    trains_valid: bool

    @property
    def trained(self) -> RowRange:
        return RowRange(self.time, high=self.owed.low)

    @property
    def owed(self) -> RowRange:
        return RowRange(self.time, low=self.gate_from if self.trains_valid else self.valid_from)

    @property
    def valid(self) -> RowRange:
        return RowRange(self.time, self.valid_from, self.gate_from)

    @property
    def gate(self) -> RowRange:
        return RowRange(self.time, low=self.gate_from)


def choose_cut(day: date, dataset: Dataset, config: Config) -> Cut:
    """By data.time where that divides the day finely enough, and otherwise by lot."""
    most = config.gate.max_rows / dataset.rows
    gate, valid = min(config.gate.share, most), min(config.data.valid_share, most)
    shares, trains_valid = np.array([1 - gate - valid, 1 - gate]), config.train.epochs == 1
    if (time := config.data.time) is not None:
        times = np.nan_to_num(sample_times(dataset, time), nan=-np.inf)
        edges = np.quantile(times, shares, method="higher")
        found = np.bincount(np.searchsorted(edges, times, "right"), minlength=3) / len(times)
        if (np.abs(found / [shares[0], valid, gate] - 1) < 0.5).all():
            return Cut(day, time, float(edges[0]), float(edges[1]), trains_valid)
    return Cut(day, None, float(shares[0]), float(shares[1]), trains_valid)
