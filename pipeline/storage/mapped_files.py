"""Holds large arrays in mapped files, whose pages a host's processes share and can give back."""

import fcntl
import hashlib
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.storage.local_files import atomic

LARGE_BYTES = 32 << 20
LEFTOVER_SECONDS = 3600


def mapped(path: Path) -> memoryview:
    """The file's contents. Writing to them leaves the file as it is."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def scratch_array(size: int, dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`. A large one lies in a temporary file."""
    if (length := size * np.dtype(dtype).itemsize) < LARGE_BYTES:
        return np.empty(size, dtype)
    with tempfile.TemporaryFile() as file:
        # Writing to a mapped page that the disk has no room for would kill the process.
        try:
            os.posix_fallocate(file.fileno(), 0, length)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise RunError(f"{folder} can't be written: {error.strerror}. Set TMPDIR.") from None
        return np.frombuffer(mmap.mmap(file.fileno(), length), dtype)


def shared_on_host(key: str, write: Callable[[Path], object]) -> memoryview:
    """The contents that `key` stands for. The first of a host's processes to ask writes them."""
    folder = Path(tempfile.gettempdir(), f"crossfuse-mapped-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RunError(f"{folder} is another user's. Remove it, or set TMPDIR.")
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.mapped"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A mapping outlives its file's name, so removing that is always safe.
        for other in folder.glob("*.mapped*"):
            with suppress(FileNotFoundError):
                if time.time() - other.stat().st_mtime > LEFTOVER_SECONDS:
                    other.unlink()
        with suppress(FileNotFoundError):
            return mapped(path)
        with atomic(path) as scratch:
            write(scratch)
            contents = mapped(scratch)
    weakref.finalize(contents.obj, path.unlink, missing_ok=True)
    return contents
