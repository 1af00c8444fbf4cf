"""Opens a Parquet file and reads its footer, in as few requests to a bucket as may be."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import is_remote, locate, store_errors

# A remote file up to this size is fetched whole. Of a larger one, this much holds most footers.
SMALL_FILE_BYTES, REMOTE_TAIL_BYTES = 2 << 20, 256 << 10
MOST_COPIED_BYTES = 8 << 30
ARROW_ERRORS = OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError


class OpenFile(NamedTuple):
    """`footer` ends with its length and Parquet's mark."""

    source: pa.NativeFile
    footer: bytes
    is_remote: bool


class LocalCopies:
    """Keeps small remote files on disk between the passes of preparation.

    Of a larger one it keeps the footer and the handle, since opening one takes a request.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int, str | None], tuple[pa.NativeFile | None, Path]] = {}
        self._folder = Path(tempfile.gettempdir(), f"crossfuse-{uuid.uuid4().hex}")
        self._bytes = 0

    def open(self, file: StoredFile) -> OpenFile:
        if (key := (file.path, file.size, file.stamp)) in self._kept:
            handle, copy = self._kept[key]
            contents = copy.read_bytes()
        else:
            handle, contents = _fetch(file.path)
            # A full disk only costs more requests.
            with suppress(OSError):
                self._folder.mkdir(0o700, exist_ok=True)
                if self._bytes < min(MOST_COPIED_BYTES, shutil.disk_usage(self._folder).free):
                    (copy := self._folder / uuid.uuid4().hex).write_bytes(contents)
                    self._kept[key], self._bytes = (handle, copy), self._bytes + len(contents)
        return _as_open_file(handle, contents)

    def clear(self) -> None:
        self._kept, self._bytes = {}, 0
        shutil.rmtree(self._folder, ignore_errors=True)


_COPIES: ContextVar[LocalCopies | None] = ContextVar("copies", default=None)


@contextmanager
def keeping_copies(copies: LocalCopies) -> Iterator[LocalCopies]:
    token = _COPIES.set(copies)
    try:
        yield copies
    finally:
        _COPIES.reset(token)


@contextmanager
def open_file(file: StoredFile) -> Iterator[OpenFile]:
    """Arrow's errors in the block become errors that name the file."""
    path = file.path
    try:
        with store_errors(path):
            if is_remote(path):
                copies = _COPIES.get()
                yield copies.open(file) if copies else _as_open_file(*_fetch(path))
            else:
                with locate(path)[0].open_input_file(path) as source:
                    yield OpenFile(source, _footer(source, 8), False)
    except (FileNotFoundError, PermissionError) as error:
        vacuumed = " The table's old files may have been removed." if file.is_in_table else ""
        raise InputError(f"{path} can't be opened: {error}{vacuumed}") from None
    except ARROW_ERRORS as error:
        if re.search(r"\.(csv|tsv|txt|jsonl?|ndjson)(\.\w+)?$", path.lower()):
            raise InputError(f"{path} is not Parquet. Run `crossfuse convert` first.") from None
        raise InputError(
            f"{path} is truncated, damaged or not Parquet ({cause_of(error)}). "
            "Write it again, or leave it out of the data set. For CSV or JSON Lines, run "
            "`crossfuse convert` first."
        ) from None


def cause_of(error: Exception) -> str:
    return str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")


def _fetch(path: str) -> tuple[pa.NativeFile | None, bytes]:
    """A small file's contents, or else a handle and the footer."""
    filesystem, inner = locate(path)
    source = filesystem.open_input_file(inner)
    if source.size() <= SMALL_FILE_BYTES:
        return None, source.read()
    return source, _footer(source, REMOTE_TAIL_BYTES)


def _as_open_file(handle: pa.NativeFile | None, contents: bytes) -> OpenFile:
    if handle is not None:
        return OpenFile(handle, contents, True)
    return OpenFile(source := pa.BufferReader(contents), _footer(source, 8), False)


def _footer(source: pa.NativeFile, guess: int) -> bytes:
    size = source.size()
    tail: bytes = source.read_at(min(guess, size), max(size - guess, 0))
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or length > size:
        raise OSError("its footer is encrypted" if tail.endswith(b"PARE") else "it has no footer")
    return tail[-length:] if length <= len(tail) else source.read_at(length, size - length)
