"""Streams one worker's share of each global batch: read, encoded, and shuffled in its lane."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.derived import small_chunks
from crossfuse.pipeline.data.features.encoded_rows import EncodedRows
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.loader.batch import Batch, make_batch
from crossfuse.pipeline.data.loader.cache import MemoryCache, RowCache
from crossfuse.pipeline.data.loader.order import Draw, Order
from crossfuse.pipeline.data.loader.split import Part, Split
from crossfuse.pipeline.system.read_ahead import read_ahead

READ_AHEAD_BYTES = 1 << 30
PREFETCH_BATCHES, PREFETCH_BYTES = 8, 64 << 20

Item = TypeVar("Item")


class Threads(NamedTuple):
    """Two pools: `windows` shuffles each lane's next window, and `reads` decodes row groups.

    A window waits for its reads, so one pool could deadlock. A lane reads `depth` row groups ahead,
    and up to `read_bytes` of each.
    """

    windows: Executor
    reads: Executor
    depth: int
    read_bytes: int


class Span(NamedTuple):
    """Rows `start` to `stop` of a part."""

    part: Part
    start: int
    stop: int


class Cursor:
    """Hands out runs of rows from chunks of any size. Successive calls must move forward."""

    def __init__(self, chunks: Iterator[EncodedRows], position: int) -> None:
        self._chunks = chunks
        self._chunk: EncodedRows | None = None
        self._first = self._end = position

    def take(self, start: int, stop: int) -> Iterator[EncodedRows]:
        while start < stop:
            while start >= self._end:
                self._chunk = None
                self._chunk = next(self._chunks)
                self._first, self._end = self._end, self._end + len(self._chunk)
            assert self._chunk is not None
            yield self._chunk[start - self._first : stop - self._first]
            start = self._end


@dataclass(frozen=True)
class Reader:
    """Every worker gets a batch on every step, even an empty one, so no collective can hang.

    The reader's position is (epoch, step), and means the same rows for any number of workers.
    With `has_groups`, batches carry the key of each row's group. One that `is_reread` keeps its
    rows in memory, if they are few.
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
    has_groups: bool = False
    is_reread: bool = False

    @property
    def order(self) -> Order:
        return Order(self.split.stratum_rows, self.batch_size, self.lanes)

    def batches(self, epoch: int = 0, first_step: int = 0) -> Iterator[Batch]:
        """An epoch's batches from `first_step` on, made ahead of time by a background thread."""
        thread, batches = ThreadPoolExecutor(1, "reader"), self._read(epoch, first_step)
        batch_bytes = max(self.batch_size * self.encoders.row_bytes / self.workers, 1)
        ahead = int(np.clip(PREFETCH_BYTES / batch_bytes, 2, PREFETCH_BATCHES))
        try:
            yield from _in_background(batches, thread, ahead)
        finally:
            thread.shutdown(cancel_futures=True)
            batches.close()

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
                rows = EncodedRows.joined(pieces) if pieces else None
                padded_rows = order.largest_share(step, self.workers)
                yield make_batch(rows, shape, padded_rows, len(self.split.target.each))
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
        """A lane visits its row groups in a seeded order, and shuffles a window of rows at a time.

        Row n of a lane is the same row wherever reading began, so a run can resume at any step.
        """
        stratum, lane, start, _ = draw
        first_row, end_row = order.lane_span(stratum, lane)
        spans, rows = _spans(self.split.strata[stratum], first_row, end_row), end_row - first_row
        if self.shuffle_rows:
            seed = self.seed, epoch, stratum, lane
            size = max(self.shuffle_rows * rows // sum(order.stratum_rows), 1)
            # First windows differ in size, so that the lanes don't all refill on the same step.
            first_size = size if size >= rows else -(-size * (lane + 1) // self.lanes)
            number = (start - first_size) // size + 1
            start = max(first_size + (number - 1) * size, 0)
            spans = [spans[n] for n in np.random.default_rng([*seed, 0]).permutation(len(spans))]
            ends = enumerate(range(first_size + number * size, rows + size, size), number)
            windows = ((n, max(end - size, 0), min(end, rows)) for n, end in ends)
            chunks = _shuffled(Cursor(self._stream(spans, start, threads), start), seed, windows)
        else:
            chunks = self._stream(spans, start, threads)
        return Cursor(_in_background(chunks, threads.windows, 1) if threads else chunks, start)

    def _stream(
        self, spans: list[Span], skip: int, threads: Threads | None
    ) -> Iterator[EncodedRows]:
        """The spans' rows, after the first `skip`."""
        starts = accumulate((span.stop - span.start for span in spans), initial=0)
        reads = (
            self._encoded(part, start + max(skip - before, 0), stop)
            for (part, start, stop), before in zip(spans, starts, strict=False)
            if skip - before < stop - start
        )
        if threads is None or not threads.depth:
            yield from chain.from_iterable(reads)
            return
        begun = (threads.reads.submit(_read_start, threads.read_bytes, read) for read in reads)
        for chunks, rest in read_ahead(begun, threads.depth):
            while chunks:
                yield chunks.popleft()
            yield from rest

    def _encoded(self, part: Part, start: int, stop: int) -> Iterator[EncodedRows]:
        """Rows `start` to `stop` of the part."""
        chunks, span = self._from_disk(part, start, stop), Span(part, start, stop)
        return self._memory.read(span, stop - start, chunks) if self._memory else chunks

    def _from_disk(self, part: Part, start: int, stop: int) -> Iterator[EncodedRows]:
        with part.file.named_in_errors():
            # Parquet can't seek within a row group: the rows before are decoded and dropped.
            if self._cache:
                chunks = self._cache.read(
                    part, lambda: map(self._encode, self._raw(part, part.rows))
                )
            else:
                chunks = self._raw(part, stop)
            position = 0
            while position < stop:
                chunk = next(chunks)
                first, position = position, position + len(chunk)
                if start < position:
                    chunk = chunk[max(start - first, 0) : stop - first]
                    # While this waits, it must hold one copy of the rows and no finished reader.
                    chunks = chunks if position < stop else iter(())
                    rows = EncodedRows.of(chunk if self._cache else self._encode(chunk))
                    del chunk
                    yield rows

    def _raw(self, part: Part, stop: int) -> Iterator[pa.RecordBatch]:
        roles = self.encoders.roles
        if "text" not in roles.values():
            stored_rows = -(-stop * part.file.group_rows[part.group] // part.rows)
            return self.split.read(part, list(roles), long_rows=stored_rows)
        chunks = self.split.read(part, list(roles))
        return (piece for chunk in chunks for piece in small_chunks(chunk, self.encoders.derived))

    def _encode(self, raw: pa.RecordBatch) -> pa.RecordBatch:
        encoded, target = self.encoders.encode(raw), self.split.target
        for values in (*target.all_labels(raw).T, self.split.weights(raw)):
            name = str(encoded.num_columns)
            encoded = encoded.append_column(name, pa.array(values, pa.float32()))
        if self.has_groups:
            encoded = encoded.append_column("group", pa.array(target.groups(raw)))
        return encoded

    @cached_property
    def _memory(self) -> MemoryCache | None:
        is_wanted = self.is_reread and not self.cache
        own_lanes = -(-self.lanes // self.workers)
        return MemoryCache(self.split.rows * own_lanes // self.lanes) if is_wanted else None

    @cached_property
    def _cache(self) -> RowCache | None:
        if not self.cache:
            return None
        return RowCache(Path(self.cache), self.split, self.encoders, self.has_groups)


def _spans(parts: Sequence[Part], start: int, stop: int) -> list[Span]:
    spans, position = [], 0
    for part in parts:
        if position < stop and position + part.rows > start:
            spans.append(Span(part, max(start - position, 0), min(stop - position, part.rows)))
        position += part.rows
    return spans


def _read_start(
    room: int, read: Iterator[EncodedRows]
) -> tuple[deque[EncodedRows], Iterator[EncodedRows]]:
    chunks: deque[EncodedRows] = deque()
    while room > 0 and (chunk := next(read, None)) is not None:
        chunks.append(chunk)
        room -= chunk.nbytes
    return chunks, read


def _shuffled(
    stream: Cursor, seed: tuple[int, ...], windows: Iterator[tuple[int, int, int]]
) -> Iterator[EncodedRows]:
    for number, start, stop in windows:
        order = np.random.default_rng([*seed, 1 + number]).permutation(stop - start)
        yield EncodedRows.joined(list(stream.take(start, stop))).take(order)


def _in_background(items: Iterator[Item], pool: Executor, depth: int) -> Iterator[Item]:
    """Advances `items` on the pool. A `depth` above 1 needs a pool of one thread."""
    coming: Iterator[Any] = (pool.submit(next, items, None) for _ in count())
    return takewhile(lambda item: item is not None, read_ahead(coming, depth))
