"""A row group's encoded rows: from Parquet, or from a cache of earlier encodings."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.batch import Rows
from crossfuse.pipeline.data.derived import in_pieces
from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.split import Part, Split
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.files import atomic

UNUSED_DAYS = 7


@dataclass(frozen=True)
class EncodedParts:
    split: Split
    encoders: Encoders
    cache: str | None = None

    def read(self, part: Part, start: int, stop: int) -> Iterator[Rows]:
        """Rows `start` to `stop` of the part."""
        with part.file.named_in_errors():
            # Parquet can't seek within a row group: the rows before are decoded and dropped.
            chunks = self._cached(part, Path(self.cache)) if self.cache else self._raw(part, stop)
            position = 0
            while position < stop:
                chunk = next(chunks)
                first, position = position, position + len(chunk)
                if start < position:
                    chunk = chunk[max(start - first, 0) : stop - first]
                    # While this waits, it must hold one copy of the rows and no finished reader.
                    chunks = chunks if position < stop else iter(())
                    rows, chunk = Rows.of(chunk if self.cache else self._encode(chunk)), None
                    yield rows

    def _raw(self, part: Part, stop: int) -> Iterator[pa.RecordBatch]:
        roles = self.encoders.roles
        if "text" not in roles.values():
            stored_rows = -(-stop * part.file.group_rows[part.group] // part.rows)
            return self.split.read(part, list(roles), long_rows=stored_rows)
        chunks = self.split.read(part, list(roles))
        return (piece for chunk in chunks for piece in in_pieces(chunk, self.encoders.derived))

    def _encode(self, raw: pa.RecordBatch) -> pa.RecordBatch:
        encoded, target = self.encoders.encode(raw), self.split.target
        for values in (*target.all_labels(raw).T, target.weights(raw)):
            encoded = encoded.append_column(
                str(encoded.num_columns), pa.array(values, pa.float32())
            )
        return encoded

    def _cached(self, part: Part, folder: Path) -> Iterator[pa.RecordBatch]:
        """A file is named after everything that decides its contents, so none is ever stale."""
        source = part.file.path, part.file.footer_digest, part.file.modified(), part.group
        name = _digest((*source, part.label, self.split.holdout_of(part.file)))
        path = folder / self._recipe / f"{name}.arrow"
        with suppress(OSError, pa.ArrowInvalid):
            os.utime(path)
            return _mapped(path)
        chunks = map(self._encode, self._raw(part, part.rows))
        first = next(chunks)
        try:
            with atomic(path) as scratch, scratch.open("wb") as file:
                with pa.ipc.new_file(file, first.schema) as writer:
                    for chunk in chain([first], chunks):
                        writer.write_batch(chunk)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(
                f"The cache in {folder} can't be written: {error.strerror or error}. Make room "
                "there, or go on with another speed.cache or none."
            ) from None
        return _mapped(path)

    @cached_property
    def _recipe(self) -> str:
        _evict(Path(str(self.cache)))
        code = sorted(Path(__file__).parent.glob("*.py"))
        rows = self.split.target, self.split.held_out, self.split.keep_negatives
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
