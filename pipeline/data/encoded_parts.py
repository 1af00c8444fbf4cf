"""A row group's encoded rows: from Parquet, or from a cache of earlier encodings."""

import hashlib
import os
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
from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.split import Part, Split
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.files import atomic


@dataclass(frozen=True)
class EncodedParts:
    split: Split
    encoders: Encoders
    cache: str | None = None

    def read(self, part: Part, start: int, stop: int) -> Iterator[Rows]:
        """Rows `start` to `stop` of the part."""
        with part.file.named_in_errors():
            # Parquet can't seek within a row group: the rows before are decoded and dropped.
            chunks = self._cached(part, Path(self.cache)) if self.cache else self._raw(part)
            position = 0
            while position < stop:
                chunk = next(chunks)
                first, position = position, position + len(chunk)
                if start < position:
                    chunk = chunk[max(start - first, 0) : stop - first]
                    # While this waits, it must hold one copy of the rows and not three.
                    rows, chunk = Rows.of(chunk if self.cache else self._encode(chunk)), None
                    yield rows

    def _raw(self, part: Part) -> Iterator[pa.RecordBatch]:
        return self.split.read(part, list(self.encoders.roles), keep_dictionaries=True)

    def _encode(self, raw: pa.RecordBatch) -> pa.RecordBatch:
        target = self.split.target
        return (
            self.encoders.encode(raw)
            .append_column("label", pa.array(target.labels(raw).astype(np.float32)))
            .append_column("weight", pa.array(target.weights(raw)))
        )

    def _cached(self, part: Part, folder: Path) -> Iterator[pa.RecordBatch]:
        """A file is named after everything that decides its contents, so none is ever stale."""
        source = part.file.path, part.file.footer_digest, part.file.modified(), part.group
        name = _digest((*source, part.label, self.split.holdout_of(part.file)))
        path = folder / self._recipe / f"{name}.arrow"
        with suppress(OSError, pa.ArrowInvalid):
            return _mapped(path)
        chunks = map(self._encode, self._raw(part))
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
        code = sorted(Path(__file__).parent.glob("*.py"))
        rows = self.split.target, self.split.held_out, self.split.keep_negatives
        return _digest((self.encoders, *rows, *map(Path.read_bytes, code)))


def _mapped(path: Path) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    return map(reader.get_batch, range(reader.num_record_batches))


def _digest(value: Any) -> str:
    if is_dataclass(value):
        value = type(value).__name__, *(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        value = [*map(_digest, value)]
    contents = value.data if isinstance(value, np.ndarray) else repr(value).encode()
    return hashlib.sha256(contents).hexdigest()[:32]
