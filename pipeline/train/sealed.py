"""Stored files that show when they are damaged."""

import json
import zlib
from typing import Any, TypeVar

from pydantic import TypeAdapter

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage import Folder

FORMAT = 1

Value = TypeVar("Value")


class DamagedError(Exception):
    """A stored file is missing, or is not what was written."""


def read_checked(folder: Folder, name: str, crc32: int) -> bytes:
    contents = _read(folder, name)
    if zlib.crc32(contents) != crc32:
        raise DamagedError(f"{folder}/{name} fails its checksum")
    return contents


def write_sealed(folder: Folder, name: str, value: Any) -> None:
    folder.write(name, seal(value))


def read_sealed(folder: Folder, name: str, kind: type[Value]) -> Value:
    return unseal(_read(folder, name), f"{folder}/{name}", kind)


def seal(value: Any) -> bytes:
    """A dataclass as JSON, with the format's version and a checksum."""
    body = TypeAdapter(type(value)).dump_python(value, mode="json")
    return json.dumps({"format": FORMAT, "crc32": _checksum(FORMAT, body), "body": body}).encode()


def unseal(contents: bytes, path: str, kind: type[Value]) -> Value:
    try:
        sealed = json.loads(contents)
        is_whole = sealed["crc32"] == _checksum(sealed["format"], sealed["body"])
    except (ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise DamagedError(f"{path} fails its checksum")
    if sealed["format"] != FORMAT:
        raise InputError(
            f"{path} has format {sealed['format']}, and this release reads format {FORMAT}. "
            "Upgrade crossfuse."
        )
    return TypeAdapter(kind).validate_python(sealed["body"])


def _checksum(version: int, body: Any) -> int:
    return zlib.crc32(json.dumps([version, body]).encode())


def _read(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except FileNotFoundError:
        raise DamagedError(f"{folder}/{name} is missing") from None
