"""The order of an epoch, as arithmetic on row counts. It reads no data.

Each stratum is cut into equal runs of consecutive rows, called lanes. A global batch takes the next
few rows of every lane in turn. That depends on the data, the batch size and the number of lanes,
but not on the workers, who only divide each batch among them, mostly by whole lanes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Draw(NamedTuple):
    """Rows `start` to `stop` of what a lane gives in an epoch."""

    stratum: int
    lane: int
    start: int
    stop: int


@dataclass(frozen=True)
class Order:
    stratum_rows: Sequence[int]
    batch_size: int
    lanes: int

    @property
    def steps(self) -> int:
        return -(-sum(self.stratum_rows) // self.batch_size)

    def lane_span(self, stratum: int, lane: int) -> tuple[int, int]:
        """Where a lane starts and stops among its stratum's rows."""
        each, extra = divmod(self.stratum_rows[stratum], self.lanes)
        start = lane * each + min(lane, extra)
        return start, start + each + (lane < extra)

    def draws(self, step: int, rank: int = 0, workers: int = 1) -> Iterator[Draw]:
        """A worker's share of the global batch of `step`."""
        lanes = np.arange(rank * self.lanes // workers, -(-(rank + 1) * self.lanes // workers))
        starts, stops = self._runs(step, np.array(rank), lanes, workers)
        for stratum, runs in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            for lane, start, stop in zip(lanes.tolist(), *runs, strict=True):
                if stop > start:
                    yield Draw(stratum, lane, start, stop)

    def largest_share(self, step: int, workers: int) -> int:
        ranks = np.arange(workers)[:, None, None]
        starts, stops = self._runs(step, ranks, np.arange(self.lanes), workers)
        return int((stops - starts).sum((1, 2)).max())

    def usual_shares(self, rank: int, workers: int) -> set[int]:
        """The most common sizes of a worker's batches."""
        steps = range(min(max(self.steps - 1, 1), 64))
        sizes = (sum(d.stop - d.start for d in self.draws(step, rank, workers)) for step in steps)
        return {size for size, _ in Counter(filter(None, sizes)).most_common(4)}

    def share_spread(self, workers: int) -> int:
        """The most that a worker's shares of full batches differ: a row for each of its lanes."""
        if len(self.stratum_rows) == 1 and self.batch_size % self.lanes == 0:
            return 0
        return len(self.stratum_rows) * (self.lanes // workers + 2)

    def _runs(
        self, step: int, rank: np.ndarray, lanes: np.ndarray, workers: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where a worker's draws start and stop: [..., strata, lanes]."""
        before, after = (
            (np.array([*self._drawn(steps)])[:, None] + self.lanes - 1 - lanes) // self.lanes
            for steps in (step, step + 1)
        )
        # The worker's part of each lane, in `workers`-ths of a lane.
        low, high = ((n * self.lanes - lanes * workers).clip(0, workers) for n in (rank, rank + 1))
        rows = after - before
        return before + rows * low // workers, before + rows * high // workers

    def _drawn(self, steps: int) -> Iterator[int]:
        """How many rows each stratum has given after `steps` steps."""
        remaining = sum(self.stratum_rows)
        drawn = min(steps * self.batch_size, remaining)
        for rows in self.stratum_rows:
            share = drawn * rows // remaining
            yield share
            drawn -= share
            remaining -= rows
