"""Stored files with checksums, so that damage is noticed when they are read."""

import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import TypeAdapter

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import Folder

FORMAT = 1

Value = TypeVar("Value")
Contents = TypeVar("Contents", bound=bytes | memoryview)


class DamagedError(Exception):
    """A stored file is missing, or is not what was written."""


def read_checked(folder: Folder, name: str, crc32: int) -> bytes:
    return _checked(_read(folder.read, folder, name), folder, name, crc32)


def map_checked(folder: Folder, name: str, crc32: int) -> bytes | memoryview:
    return _checked(_read(folder.map, folder, name), folder, name, crc32)


def _checked(contents: Contents, folder: Folder, name: str, crc32: int) -> Contents:
    if zlib.crc32(contents) != crc32:
        raise DamagedError(f"{folder}/{name} fails its checksum")
    return contents


def write_checksummed(folder: Folder, name: str, value: Any) -> None:
    folder.write(name, with_checksum(value))


def read_checksummed(folder: Folder, name: str, kind: type[Value]) -> Value:
    return parse_checksummed(_read(folder.read, folder, name), f"{folder}/{name}", kind)


def with_checksum(value: Any) -> bytes:
    """A dataclass as JSON, with the format's version and a checksum."""
    body = TypeAdapter(type(value)).dump_python(value, mode="json")
    return json.dumps({"format": FORMAT, "crc32": _checksum(FORMAT, body), "body": body}).encode()


def parse_checksummed(contents: bytes, path: str, kind: type[Value]) -> Value:
    try:
        stored = json.loads(contents)
        is_whole = stored["crc32"] == _checksum(stored["format"], stored["body"])
    except (ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise DamagedError(f"{path} fails its checksum")
    if stored["format"] != FORMAT:
        raise InputError(
            f"{path} has format {stored['format']}, and this release reads format {FORMAT}. "
            "Upgrade crossfuse."
        )
    return TypeAdapter(kind).validate_python(stored["body"])


def _checksum(version: int, body: Any) -> int:
    return zlib.crc32(json.dumps([version, body]).encode())


def _read(read: Callable[[str], Contents], folder: Folder, name: str) -> Contents:
    try:
        return read(name)
    except FileNotFoundError:
        raise DamagedError(f"{folder}/{name} is missing") from None


def digest(values: object) -> str:
    """A short name for some settings. Stored folders carry it, so it must never change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
