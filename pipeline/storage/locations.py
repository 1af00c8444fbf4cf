"""Local folders and buckets, through pyarrow's file systems."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pyarrow import fs

from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.storage.local_files import atomic
from crossfuse.pipeline.storage.mapped_files import LARGE_BYTES, mapped, shared_on_host
from crossfuse.pipeline.storage.stores import file_system

CATALOG_SCHEME = "iceberg://"
DOWNLOAD_BYTES = 16 << 20
_SPELLINGS = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfss": "abfs"}
# For each store: the mark of its errors in Arrow's text, and the settings to check.
_STORES = {
    "s3": ("AWS Error", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"),
    "gs": ("google::cloud", "GOOGLE_APPLICATION_CREDENTIALS", "the network"),
    "abfs": ("Azure Error|Connection|http", "the AZURE_STORAGE_* variables", "the account's name"),
}
_REFUSAL = re.compile(
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|NO_SUCH_BUCKET|ExpiredToken|HTTP status 4(?!08|29)"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|Authenticat|Authoriz|ContainerNotFound"
)


def is_remote(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def absolute(location: str) -> str:
    """The same place from any working folder. Links are kept: their names may hold partitions."""
    if not is_remote(location):
        path = re.sub("^file:(//|(?=/))", "", location)
        return os.path.normpath(Path(path).expanduser().absolute())
    if location.startswith(CATALOG_SCHEME):
        return location
    scheme, _, path = location.partition("://")
    if (scheme := _SPELLINGS.get(scheme, scheme)) not in _STORES:
        raise InputError(f"{scheme}:// can't be read. Give a path, or an s3://, gs:// or abfs://.")
    if (
        ":" in (bucket := path.partition("/")[0])
        or ("@" in bucket and scheme != "abfs")
        or not bucket
    ):
        raise InputError(
            f"Such a location is {scheme}://BUCKET/KEY, with no host or password. Set "
            f"{_STORES[scheme][1]} for those, and any endpoint in its own variable."
        )
    return f"{scheme}://{path.rstrip('/')}"


def locate(location: str, waits_for_writes: bool = False) -> tuple[fs.FileSystem, str]:
    """A location's file system and path. Each process connects itself, so no job holds a key."""
    if not is_remote(location):
        return fs.LocalFileSystem(), location
    if location.startswith(CATALOG_SCHEME):
        raise InputError(f"{location} names a table to read, and no file or folder.")
    scheme, _, path = location.partition("://")
    authority, slash, key = path.partition("/")
    bucket = authority.partition("@")[0]
    return file_system(scheme, authority, waits_for_writes), bucket + slash + key


def lists_subfolders(store: fs.FileSystem) -> bool:
    """On Google's store, Arrow shows a subfolder only if an object marks it."""
    return bool(store.type_name != "gcs")


def located(beside: str, path: str) -> str:
    """The location of a path that the file system of `beside` gave."""
    if not is_remote(beside):
        return path
    return "/".join([*beside.split("/")[:3], *path.split("/")[1:]])


@contextmanager
def store_errors(location: str) -> Iterator[None]:
    """Tells a refusal from an outage. Arrow raises OSError for both, with the cause in its text."""
    try:
        yield
    except OSError as error:
        scheme = location.partition("://")[0]
        mark, keys, address = _STORES.get(_SPELLINGS.get(scheme, scheme), _STORES["s3"])
        if not re.search(mark, str(error)) or isinstance(error, FileNotFoundError):
            raise
        if _REFUSAL.search(str(error)):
            raise InputError(
                f"{location} was refused ({error}). Check the bucket's name, {keys}."
            ) from None
        raise OutageError(
            f"The object store doesn't answer for {location} ({error}). Check that it is up, "
            f"and {address}."
        ) from None


@dataclass(frozen=True)
class Folder:
    """A local folder or a prefix in a bucket. Reading a missing file raises FileNotFoundError."""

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

    def map(self, name: str) -> bytes | memoryview:
        """Like `read`, but a large file is mapped: from a bucket, through one copy a host."""
        with self._open() as (store, path):
            info = store.get_file_info(f"{path}/{name}")
            if (info.size or 0) < LARGE_BYTES:
                return self.read(name)
            if not is_remote(self.location):
                return mapped(Path(info.path))
            return shared_on_host(
                f"{self}/{name} {info.size} {info.mtime_ns}",
                partial(_download, store, info.path),
            )

    def write(self, name: str, contents: bytes | memoryview) -> None:
        """Writes a file atomically and durably."""
        with self._open(waits_for_writes=isinstance(contents, memoryview)) as (store, path):
            if is_remote(self.location):
                with store.open_output_stream(f"{path}/{name}", compression=None) as stream:
                    stream.write(contents)
            else:
                _write_durably(Path(path, name), contents)

    def names(self, folders: bool = False) -> list[str]:
        with self._open() as (store, path):
            if not lists_subfolders(store):
                return sorted({name.partition("/")[0] for name in self.files()})
            found = store.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return sorted(info.base_name for info in found if not (folders and info.is_file))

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
    def _open(self, waits_for_writes: bool = False) -> Iterator[tuple[fs.FileSystem, str]]:
        with store_errors(self.location):
            yield locate(self.location, waits_for_writes)


def _download(store: fs.FileSystem, path: str, copy: Path) -> None:
    with store.open_input_stream(path, compression=None) as source, copy.open("wb") as file:
        shutil.copyfileobj(source, file, DOWNLOAD_BYTES)


def _write_durably(path: Path, contents: bytes | memoryview) -> None:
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
