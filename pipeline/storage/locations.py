"""Local folders and S3-compatible buckets, through pyarrow's file systems."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pyarrow import fs

from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.storage.local_files import atomic

# The pauses double from 50 ms, so a request outlasts an outage of about 50 seconds.
S3_RETRIES = 11
_S3_REFUSAL = re.compile(
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|NO_SUCH_BUCKET|ExpiredToken|HTTP status 4(?!08|29)"
)


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def absolute(location: str) -> str:
    """The same place from any working folder. Links are kept: their names may hold partitions."""
    if not is_remote(location):
        return os.path.normpath(Path(location.removeprefix("file://")).expanduser().absolute())
    scheme, _, path = location.partition("://")
    if scheme != "s3":
        raise InputError(f"{scheme}:// can't be read. Give a path, or s3://BUCKET/KEY.")
    if ":" in (bucket := path.partition("/")[0]) or "@" in bucket or not bucket:
        raise InputError(
            "An S3 location is s3://BUCKET/KEY, with no host or password. Set AWS_ENDPOINT_URL, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for those."
        )
    return location.rstrip("/")


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """A location's file system and path. Each process connects itself, so no job holds a key."""
    if not is_remote(location):
        return fs.LocalFileSystem(), location
    path = location.removeprefix("s3://")
    return _s3(path.partition("/")[0], *s3_settings()), path


def s3_settings() -> tuple[str | None, str | None]:
    """The S3 region and endpoint, from the environment."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return region, os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


@cache
def _s3(bucket: str, region: str | None, endpoint: str | None) -> fs.FileSystem:
    return fs.S3FileSystem(
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        endpoint_override=endpoint,
        retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_RETRIES),
        request_timeout=30,
        connect_timeout=5,
        allow_delayed_open=True,
    )


@contextmanager
def s3_errors(location: str) -> Iterator[None]:
    """Tells a refusal from an outage. Arrow raises OSError for both, with the cause in its text."""
    try:
        yield
    except OSError as error:
        if "AWS Error" not in str(error) or isinstance(error, FileNotFoundError):
            raise
        if _S3_REFUSAL.search(str(error)):
            raise InputError(
                f"{location} was refused ({error}). Check the bucket's name, AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY."
            ) from None
        raise OutageError(
            f"The object store doesn't answer for {location} ({error}). Check that it is up, "
            "and AWS_ENDPOINT_URL."
        ) from None


@dataclass(frozen=True)
class Folder:
    """A local folder or an S3 prefix. Reading a missing file raises FileNotFoundError."""

    location: str

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.location}/{name}")

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    def read(self, name: str) -> bytes:
        with self._open() as (store, path), store.open_input_file(f"{path}/{name}") as file:
            return file.read()

    def write(self, name: str, contents: bytes) -> None:
        """Writes a file atomically and durably."""
        with self._open() as (store, path):
            if is_remote(self.location):
                with store.open_output_stream(f"{path}/{name}", compression=None) as stream:
                    stream.write(contents)
            else:
                _write_durably(Path(path, name), contents)

    def names(self) -> list[str]:
        with self._open() as (store, path):
            found = store.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return sorted(info.base_name for info in found)

    def files(self) -> dict[str, fs.FileInfo]:
        """Every file at any depth, by its path relative to this folder."""
        with self._open() as (store, path):
            found = store.get_file_info(fs.FileSelector(path, True, recursive=True))
        return {info.path[len(path) + 1 :]: info for info in found if info.is_file}

    def download(self, into: Path) -> None:
        with self._open() as (store, _):
            for name, info in self.files().items():
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                fs.copy_files(info.path, str(into / name), source_filesystem=store)

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError), self._open() as (store, path):
            store.delete_file(f"{path}/{name}")

    def remove(self) -> None:
        with suppress(FileNotFoundError), self._open() as (store, path):
            store.delete_dir(path)

    @contextmanager
    def _open(self) -> Iterator[tuple[fs.FileSystem, str]]:
        with s3_errors(self.location):
            yield locate(self.location)


def _write_durably(path: Path, contents: bytes) -> None:
    try:
        with atomic(path) as scratch, scratch.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = " Free some space on that disk." if is_full else ""
        raise RunError(f"{path} can't be written: {error.strerror}.{fix}") from None
