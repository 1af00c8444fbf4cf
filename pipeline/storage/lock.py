"""A lock on a local folder or in a bucket, so that one nightly run at a time has a model."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.storage.locations import Folder, is_remote
from crossfuse.pipeline.storage.lock_objects import lock_object

LOCK_FILE = "lock"
SETTLE_SECONDS = 1.0
_FREE = b"free"


class LockHeldError(Exception):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Folder, seconds: float) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if the lock has since been lost."""
    if is_remote(folder.location):
        with _Lease(folder, seconds) as lease:
            yield lease.renew
        return
    try:
        Path(folder.location).mkdir(parents=True, exist_ok=True)
        descriptor = os.open(Path(folder.location, LOCK_FILE), os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(
            f"{folder} can't be written: {error.strerror}. Set another checkpoint.path."
        ) from None
    # The system lets go of it when this process ends, however that happens.
    with os.fdopen(descriptor) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockHeldError from None
        yield lambda: None


class _Lease:
    """A lock object in a bucket, taken by conditional writes.

    Its holder rewrites it often. One that has not been rewritten for its holder's `seconds`, by the
    store's own clock, is free.
    """

    def __init__(self, folder: Folder, seconds: float) -> None:
        self._object = lock_object(f"{folder}/{LOCK_FILE}")
        self._seconds, self._holder = seconds, uuid.uuid4().hex.encode()
        self._writing, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> "_Lease":
        found = self._object.read()
        if found and found.contents != _FREE and found.age <= float(found.contents.split()[1]):
            raise LockHeldError
        self._object.write(self._claim(), found.tag if found else None)
        # Some stores let two racing conditional writes through. The later one then wins.
        time.sleep(SETTLE_SECONDS)
        if not self._own_tag():
            raise LockHeldError
        threading.Thread(target=self._keep_renewing, name="lock", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with self._writing, suppress(RunError, InputError):
            if tag := self._own_tag():
                self._object.write(_FREE, tag)

    def renew(self) -> None:
        with self._writing:
            if self._ended.is_set():
                return
            if tag := self._own_tag():
                self._object.write(self._claim(), tag)
            if not self._own_tag():
                raise RunError("This run's lock expired and another run took it, so it stops.")

    def _keep_renewing(self) -> None:
        while not self._ended.wait(self._seconds / 5):
            with suppress(RunError, InputError):
                self.renew()

    def _claim(self) -> bytes:
        """New contents for the lock. Each differs, since an object's ETag is a hash of them."""
        return self._holder + f" {self._seconds} {uuid.uuid4().hex}".encode()

    def _own_tag(self) -> str | None:
        """The lock's ETag, if we hold it. It reads, since a write's answer can be lost."""
        found = self._object.read()
        return found.tag if found and found.contents.startswith(self._holder) else None
