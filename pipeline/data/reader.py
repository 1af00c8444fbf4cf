"""Streams one worker's share of each global batch."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from crossfuse.pipeline.data.batch import Batch, Rows, make_batch
from crossfuse.pipeline.data.encoded_parts import EncodedParts
from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.lane import Cursor, Shuffle, Threads, open_lane, pieces_of
from crossfuse.pipeline.data.order import Draw, Order
from crossfuse.pipeline.data.split import Split

READ_AHEAD_BYTES = 1 << 30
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
    threads: int = 1
    cache: str | None = None

    @property
    def order(self) -> Order:
        return Order(self.split.stratum_rows, self.batch_size, self.lanes)

    def batches(self, epoch: int = 0, first_step: int = 0) -> Iterator[Batch]:
        return prefetch(self._read(epoch, first_step), PREFETCH_BATCHES)

    @cached_property
    def _source(self) -> EncodedParts:
        return EncodedParts(self.split, self.encoders, self.cache)

    def _read(self, epoch: int, first_step: int) -> Generator[Batch, None, None]:
        order, shape = self.order, self.encoders.shape
        lanes: dict[tuple[int, int], Cursor] = {}
        threads = self._start_threads()
        try:
            for step in range(first_step, order.steps):
                draws = list(order.draws(step, self.rank, self.workers))
                for draw in draws:
                    if draw[:2] not in lanes:
                        lanes[draw[:2]] = self._open_lane(order, epoch, draw, threads)
                pieces = [rows for draw in draws for rows in lanes[draw[:2]].take(*draw[2:])]
                rows = Rows.joined(pieces) if pieces else None
                yield make_batch(
                    rows,
                    shape,
                    order.largest_share(step, self.workers),
                    len(self.split.target.each),
                )
        finally:
            for pool in threads[:2] if threads else ():
                pool.shutdown(cancel_futures=True)

    def _start_threads(self) -> Threads | None:
        if self.threads == 1:
            return None
        # With a lane for every thread, the windows alone keep them all busy.
        lanes = -(-self.lanes // self.workers)
        depth = -(-self.threads // lanes) if self.threads > lanes else 0
        windows, reads = (ThreadPoolExecutor(self.threads, "reader") for _ in range(2))
        at_once = max(depth, 1) * lanes * len(self.split.strata)
        return Threads(windows, reads, depth, READ_AHEAD_BYTES // at_once)

    def _open_lane(self, order: Order, epoch: int, draw: Draw, threads: Threads | None) -> Cursor:
        stratum, lane, start, _ = draw
        span = order.lane_span(stratum, lane)
        shuffle = None
        if self.shuffle_rows:
            rows = span[1] - span[0]
            window = max(self.shuffle_rows * rows // sum(order.stratum_rows), 1)
            first_window = window if window >= rows else -(-window * (lane + 1) // self.lanes)
            shuffle = Shuffle((self.seed, epoch, stratum, lane), window, first_window)
        pieces = pieces_of(self.split.strata[stratum], *span)
        return open_lane(self._source, pieces, shuffle, start, threads)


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
