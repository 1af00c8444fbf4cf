"""The order of an epoch, as arithmetic on row counts. It reads no data.

Each stratum is cut into equal runs of consecutive rows, called lanes. A global batch takes the next
few rows of every lane in turn. That depends on the data, the batch size and the number of lanes,
but not on the workers, who only divide each batch among them, mostly by whole lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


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
        first_lane = rank * self.lanes // workers
        last_lane = -(-(rank + 1) * self.lanes // workers)
        spans = zip(self._drawn(step), self._drawn(step + 1), strict=True)
        for stratum, (before, after) in enumerate(spans):
            for lane in range(first_lane, last_lane):
                start = (before + self.lanes - 1 - lane) // self.lanes
                rows = (after + self.lanes - 1 - lane) // self.lanes - start
                # The worker's part of this lane, in `workers`-ths of a lane.
                low = max(rank * self.lanes - lane * workers, 0)
                high = min((rank + 1) * self.lanes - lane * workers, workers)
                draw = Draw(stratum, lane, *(start + rows * n // workers for n in (low, high)))
                if draw.stop > draw.start:
                    yield draw

    def largest_share(self, step: int, workers: int) -> int:
        return max(
            sum(draw.stop - draw.start for draw in self.draws(step, rank, workers))
            for rank in range(workers)
        )

    def _drawn(self, steps: int) -> Iterator[int]:
        """How many rows each stratum has given after `steps` steps."""
        remaining = sum(self.stratum_rows)
        drawn = min(steps * self.batch_size, remaining)
        for rows in self.stratum_rows:
            share = drawn * rows // remaining
            yield share
            drawn -= share
            remaining -= rows
