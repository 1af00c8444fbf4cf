"""A lock on a local folder or an S3 prefix, so that one nightly run at a time has a model."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.storage.locations import Folder, is_remote, s3_settings

LOCK_FILE = "lock"
SETTLE_SECONDS = 1.0
_FREE = b"free"
# A 409 means that another conditional write was under way.
_LOST_RACE = (404, 409, 412)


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
    """A lock object in a bucket, taken by conditional writes, which pyarrow can't make.

    Its holder rewrites it often. One that has not been rewritten for its holder's `seconds`, by the
    store's own clock, is free.
    """

    def __init__(self, folder: Folder, seconds: float) -> None:
        import boto3

        region, endpoint = s3_settings()
        self._client = boto3.client("s3", region_name=region, endpoint_url=endpoint)
        bucket, _, key = f"{folder}/{LOCK_FILE}".removeprefix("s3://").partition("/")
        self._folder, self._place = folder, {"Bucket": bucket, "Key": key}
        self._seconds, self._holder = seconds, uuid.uuid4().hex.encode()
        self._writing, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> "_Lease":
        condition = {"IfNoneMatch": "*"}
        if found := self._read():
            contents, age, tag = found
            if contents != _FREE and age <= float(contents.split()[1]):
                raise LockHeldError
            condition = {"IfMatch": tag}
        self._write(self._claim(), condition)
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
                self._write(_FREE, {"IfMatch": tag})

    def renew(self) -> None:
        with self._writing:
            if self._ended.is_set():
                return
            if tag := self._own_tag():
                self._write(self._claim(), {"IfMatch": tag})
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
        found = self._read()
        return found[2] if found and found[0].startswith(self._holder) else None

    def _read(self) -> tuple[bytes, float, str] | None:
        if (answer := self._request("get_object")) is None:
            return None
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return answer["Body"].read(), (now - answer["LastModified"]).total_seconds(), answer["ETag"]

    def _write(self, contents: bytes, condition: dict[str, str]) -> None:
        self._request("put_object", Body=contents, **condition)

    def _request(self, operation: str, **arguments: Any) -> Any:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return getattr(self._client, operation)(**self._place, **arguments)
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status in _LOST_RACE and error.response["Error"]["Code"] != "NoSuchBucket":
                return None
            kind = InputError if status < 500 else OutageError
            raise kind(f"The lock in {self._folder} was refused ({error}).") from None
        except BotoCoreError as error:
            raise OutageError(f"The lock in {self._folder} can't be reached ({error}).") from None
