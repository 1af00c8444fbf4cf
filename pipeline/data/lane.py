"""One lane's rows for one epoch: streamed, encoded and shuffled."""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.split import Part, Split


class Shuffle(NamedTuple):
    seed: tuple[int, ...]
    window_rows: int
    # Lanes get first windows of different sizes, so that they don't all refill on the same step.
    first_window_rows: int


class _Piece(NamedTuple):
    part: Part
    start: int
    stop: int


class Lane:
    """Visits its row groups in a seeded order, and permutes their rows a window at a time.

    Row n of a lane is the same row wherever reading began, so a run can resume at any step.
    """

    def __init__(
        self,
        split: Split,
        encoders: Encoders,
        parts: Sequence[Part],
        span: tuple[int, int],
        shuffle: Shuffle | None,
    ) -> None:
        self._split = split
        self._encoders = encoders
        self._shuffle = shuffle
        self._rows = span[1] - span[0]
        pieces = list(_pieces(parts, *span))
        if shuffle is not None:
            order = np.random.default_rng([*shuffle.seed, 0]).permutation(len(pieces))
            pieces = [pieces[place] for place in order]
        self._pieces = pieces
        self._chunks: Generator[pa.RecordBatch, None, None] | None = None
        self._leftover: pa.RecordBatch | None = None
        self._streamed = 0
        self._window: pa.RecordBatch | None = None
        self._window_span = (0, 0)

    def take(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Encoded rows `start` to `stop`. Successive calls must move forward."""
        while start < stop:
            if start >= self._window_span[1]:
                self._fill_window(start, stop)
            assert self._window is not None
            rows = self._window.slice(start - self._window_span[0], stop - start)
            start += len(rows)
            yield rows

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()

    def _fill_window(self, start: int, stop: int) -> None:
        self._window = None
        if self._shuffle is None:
            self._window, self._window_span = self._stream(start, stop), (start, stop)
            return
        seed, size, first_size = self._shuffle
        number = (start - first_size) // size + 1
        stop = first_size + number * size
        start, stop = max(stop - size, 0), min(stop, self._rows)
        order = np.random.default_rng([*seed, 1 + number]).permutation(stop - start)
        self._window, self._window_span = self._stream(start, stop).take(order), (start, stop)

    def _stream(self, start: int, stop: int) -> pa.RecordBatch:
        """Rows `start` to `stop` before the windows are permuted."""
        if self._chunks is None:
            self._chunks, self._streamed = self._read_from(start), start
        gathered = []
        while self._streamed < stop:
            chunk = next(self._chunks) if self._leftover is None else self._leftover
            used = chunk.slice(0, stop - self._streamed)
            self._leftover = chunk.slice(len(used)) if len(used) < len(chunk) else None
            if self._streamed + len(used) > start:
                gathered.append(used.slice(max(start - self._streamed, 0)))
            self._streamed += len(used)
        if stop == self._rows:
            self.close()
        return pa.concat_batches(gathered)

    def _read_from(self, skip: int) -> Generator[pa.RecordBatch, None, None]:
        for part, start, stop in self._pieces:
            if skip < stop - start:
                with part.file.named_in_errors():
                    yield from self._read_piece(_Piece(part, start + skip, stop))
            skip = max(skip - (stop - start), 0)

    def _read_piece(self, piece: _Piece) -> Iterator[pa.RecordBatch]:
        target, position = self._split.target, 0
        # Parquet can't seek within a row group: rows before the piece are decoded and dropped.
        for chunk in self._split.read(
            piece.part, list(self._encoders.roles), keep_dictionaries=True
        ):
            start, stop = max(piece.start - position, 0), piece.stop - position
            position += len(chunk)
            if start < len(chunk):
                raw = chunk.slice(start, stop - start)
                yield (
                    self._encoders.encode(raw)
                    .append_column("label", pa.array(target.labels(raw).astype(np.float32)))
                    .append_column("weight", pa.array(target.weights(raw)))
                )
            if position >= piece.stop:
                return


def _pieces(parts: Sequence[Part], start: int, stop: int) -> Iterator[_Piece]:
    position = 0
    for part in parts:
        if position < stop and position + part.rows > start:
            yield _Piece(part, max(start - position, 0), min(stop - position, part.rows))
        position += part.rows
