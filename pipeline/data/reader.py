"""Streams one worker's share of each global batch."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from crossfuse.pipeline.data.batch import Batch, make_batch
from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.lane import Lane, Shuffle
from crossfuse.pipeline.data.order import Order
from crossfuse.pipeline.data.split import Split

PREFETCH_BATCHES = 8

Item = TypeVar("Item")


@dataclass(frozen=True)
class Reader:
    """Every worker gets a batch on every step, even an empty one, so no collective can hang.

    The reader's position is (epoch, step), and means the same rows for any number of workers.
    """

    split: Split
    encoders: Encoders
    batch_size: int
    lanes: int
    shuffle_rows: int = 0
    seed: int = 0
    rank: int = 0
    workers: int = 1

    @property
    def order(self) -> Order:
        rows = [sum(part.rows for part in parts) for parts in self.split.strata]
        return Order(rows, self.batch_size, self.lanes)

    def batches(self, epoch: int = 0, first_step: int = 0) -> Iterator[Batch]:
        return prefetch(self._read(epoch, first_step), PREFETCH_BATCHES)

    def _read(self, epoch: int, first_step: int) -> Generator[Batch, None, None]:
        order = self.order
        lanes: dict[tuple[int, int], Lane] = {}
        try:
            for step in range(first_step, order.steps):
                pieces: list[pa.RecordBatch] = []
                for stratum, lane, start, stop in order.draws(step, self.rank, self.workers):
                    if (stratum, lane) not in lanes:
                        lanes[stratum, lane] = self._open_lane(order, epoch, stratum, lane)
                    pieces += lanes[stratum, lane].take(start, stop)
                encoded = pa.concat_batches(pieces) if pieces else None
                yield make_batch(
                    encoded, self.encoders.shape, order.largest_share(step, self.workers)
                )
        finally:
            for opened in lanes.values():
                opened.close()

    def _open_lane(self, order: Order, epoch: int, stratum: int, lane: int) -> Lane:
        span = order.lane_span(stratum, lane)
        shuffle = None
        if self.shuffle_rows:
            rows = span[1] - span[0]
            window = max(self.shuffle_rows * rows // sum(order.stratum_rows), 1)
            first_window = window if window >= rows else -(-window * (lane + 1) // self.lanes)
            shuffle = Shuffle((self.seed, epoch, stratum, lane), window, first_window)
        return Lane(self.split, self.encoders, self.split.strata[stratum], span, shuffle)


def prefetch(items: Generator[Item, None, None], depth: int) -> Iterator[Item]:
    """Runs a generator ahead of its consumer, on one other thread. No item may be None."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="reader")
    try:
        ahead = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
        items.close()
