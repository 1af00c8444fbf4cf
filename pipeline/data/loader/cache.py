"""Keeps encoded rows for later epochs: in memory if they are few, or on disk with `speed.cache`."""

import hashlib
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.encoded_rows import EncodedRows
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.loader.split import Part, Split
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.storage.local_files import atomic

UNUSED_DAYS = 7
MEMORY_BYTES = 256 << 20


class MemoryCache:
    """Holds all of a worker's `rows` of one split, or none once they look too large."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._chunks: dict[Hashable, list[EncodedRows]] = {}
        self._seen_rows = self._seen_bytes = 0
        self._fits = True

    def read(
        self, key: Hashable, rows: int, chunks: Iterator[EncodedRows]
    ) -> Iterator[EncodedRows]:
        """The `rows` that are held under this key, or else `chunks`."""
        if held := self._chunks.get(key):
            return iter(held)
        own: list[EncodedRows] = []

        def kept(chunk: EncodedRows) -> EncodedRows:
            self._seen_rows += len(chunk)
            self._seen_bytes += chunk.nbytes
            self._fits &= self._seen_bytes / self._seen_rows * self._rows <= MEMORY_BYTES
            own.append(chunk)
            if not self._fits:
                own.clear()
                self._chunks.clear()
            elif sum(map(len, own)) == rows:
                self._chunks[key] = own
            return chunk

        return map(kept, chunks)


@dataclass(frozen=True)
class RowCache:
    folder: Path
    split: Split
    encoders: Encoders
    has_groups: bool

    def read(
        self, part: Part, encode: Callable[[], Iterator[pa.RecordBatch]]
    ) -> Iterator[pa.RecordBatch]:
        """The stored rows, or else those that `encode` gives, which it stores.

        A file is named after everything that decides its contents, so none is ever stale.
        """
        source = part.file.view, part.file.modified(), part.group
        name = _digest((*source, part.label, self.split.range_of(part.file)))
        path = self.folder / self._recipe / f"{name}.arrow"
        with suppress(OSError, pa.ArrowInvalid):
            os.utime(path)
            return _mapped(path)
        first = next(chunks := encode())
        try:
            with atomic(path) as scratch, scratch.open("wb") as file:
                with pa.ipc.new_file(file, first.schema) as writer:
                    for chunk in chain([first], chunks):
                        writer.write_batch(chunk)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(
                f"The cache in {self.folder} can't be written: {error.strerror or error}. Make "
                "room there, or go on with another speed.cache or none."
            ) from None
        return _mapped(path)

    @cached_property
    def _recipe(self) -> str:
        _evict(self.folder)
        code = sorted(Path(__file__).parents[1].rglob("*.py"))
        rows = self.split.target, self.split.recency, self.split.keep_negatives, self.has_groups
        return _digest((self.encoders, *rows, *map(Path.read_bytes, code)))


def _evict(folder: Path) -> None:
    for path in folder.glob("/".join(["[0-9a-f]" * 32] * 2) + ".arrow"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86_400:
                path.unlink()
                path.parent.rmdir()


def _mapped(path: Path) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    return map(reader.get_batch, range(reader.num_record_batches))


def _digest(value: Any) -> str:
    if is_dataclass(value):
        names = (field.name for field in fields(value) if field.name != "frequencies")
        value = type(value).__name__, *(getattr(value, name) for name in names)
    if isinstance(value, tuple):
        value = [*map(_digest, value)]
    contents = value.data if isinstance(value, np.ndarray) else repr(value).encode()
    return hashlib.sha256(contents).hexdigest()[:32]
