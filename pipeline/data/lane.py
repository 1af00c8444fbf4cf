"""One lane's rows for one epoch: streamed, encoded and shuffled."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from crossfuse.pipeline.data.batch import Rows
from crossfuse.pipeline.data.encoded_parts import EncodedParts
from crossfuse.pipeline.data.split import Part


class Threads(NamedTuple):
    """`windows` makes each lane's next window. `reads` decodes its next `depth` row groups.

    They are two pools, since a window waits for its reads. Past `read_bytes`, the rest of a row
    group waits for its turn.
    """

    windows: Executor
    reads: Executor
    depth: int
    read_bytes: int


class Shuffle(NamedTuple):
    seed: tuple[int, ...]
    window_rows: int
    # Lanes get first windows of different sizes, so that they don't all refill on the same step.
    first_window_rows: int


class Piece(NamedTuple):
    part: Part
    start: int
    stop: int


class Cursor:
    """Hands out runs of rows from chunks of any size. Successive calls must move forward."""

    def __init__(self, chunks: Iterator[Rows], position: int) -> None:
        self._chunks = chunks
        self._chunk: Rows | None = None
        self._first = self._end = position

    def take(self, start: int, stop: int) -> Iterator[Rows]:
        while start < stop:
            while start >= self._end:
                self._chunk = None
                self._chunk = next(self._chunks)
                self._first, self._end = self._end, self._end + len(self._chunk)
            assert self._chunk is not None
            yield self._chunk[start - self._first : stop - self._first]
            start = self._end


def open_lane(
    source: EncodedParts,
    pieces: Sequence[Piece],
    shuffle: Shuffle | None,
    start: int,
    threads: Threads | None,
) -> Cursor:
    """Visits its row groups in a seeded order, and permutes their rows a window at a time.

    Row n of a lane is the same row wherever reading began, so a run can resume at any step.
    With `threads`, the next window is made while this one is used.
    """
    if shuffle is None:
        chunks = _stream(source, pieces, start, threads)
    else:
        seed, size, first_size = shuffle
        order = np.random.default_rng([*seed, 0]).permutation(len(pieces))
        number = (start - first_size) // size + 1
        start = max(first_size + (number - 1) * size, 0)
        stream = Cursor(_stream(source, [pieces[place] for place in order], start, threads), start)
        rows = sum(piece.stop - piece.start for piece in pieces)
        chunks = _windows(stream, shuffle, number, rows)
    return Cursor(chunks if threads is None else _ahead(chunks, threads.windows), start)


def pieces_of(parts: Sequence[Part], start: int, stop: int) -> list[Piece]:
    pieces, position = [], 0
    for part in parts:
        if position < stop and position + part.rows > start:
            pieces.append(Piece(part, max(start - position, 0), min(stop - position, part.rows)))
        position += part.rows
    return pieces


def _stream(
    source: EncodedParts, pieces: Sequence[Piece], skip: int, threads: Threads | None
) -> Iterator[Rows]:
    reads = _reads(source, pieces, skip)
    if threads is None or not threads.depth:
        yield from chain.from_iterable(reads)
        return
    begun = (threads.reads.submit(_begun, threads.read_bytes, read) for read in reads)
    ahead = deque(islice(begun, threads.depth))
    while ahead:
        chunks, rest = ahead.popleft().result()
        ahead.extend(islice(begun, 1))
        while chunks:
            yield chunks.popleft()
        yield from rest


def _reads(source: EncodedParts, pieces: Sequence[Piece], skip: int) -> Iterator[Iterator[Rows]]:
    for part, start, stop in pieces:
        if skip < stop - start:
            yield source.read(part, start + skip, stop)
        skip = max(skip - (stop - start), 0)


def _begun(room: int, read: Iterator[Rows]) -> tuple[deque[Rows], Iterator[Rows]]:
    chunks: deque[Rows] = deque()
    while room > 0 and (chunk := next(read, None)) is not None:
        chunks.append(chunk)
        room -= sum(part.nbytes for part in (chunk.ids, chunk.floats, *chunk.lists.values()))
    return chunks, read


def _windows(stream: Cursor, shuffle: Shuffle, first: int, rows: int) -> Iterator[Rows]:
    seed, size, first_size = shuffle
    for number, end in enumerate(range(first_size + first * size, rows + size, size), first):
        start, stop = max(end - size, 0), min(end, rows)
        order = np.random.default_rng([*seed, 1 + number]).permutation(stop - start)
        yield Rows.joined(list(stream.take(start, stop))).take(order)


def _ahead(chunks: Iterator[Rows], pool: Executor) -> Iterator[Rows]:
    """Starts at once, so that all of the lanes fill their first windows together."""
    coming = pool.submit(next, chunks, None)

    def arrivals() -> Generator[Rows, None, None]:
        nonlocal coming
        while (chunk := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield chunk

    return arrivals()
