"""One version of a lake table."""

import datetime as dt
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError, RunError


@dataclass(frozen=True)
class LakeTable:
    """`pin` is a location that always means this version."""

    pin: str
    files: list[StoredFile]


@contextmanager
def reading_with(library: str, extra: str, kind: str, location: str) -> Iterator[None]:
    """Refuses a table whose library is missing, or can't read it."""
    if find_spec(library) is None:
        raise InputError(f"{location} is {kind} table. Run: pip install 'crossfuse[{extra}]'")
    try:
        yield
    except (InputError, RunError):
        raise
    # Neither library's errors have a base class.
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{location} is {kind} table that can't be read: {cause}") from None


def as_folder_value(value: Any) -> str | None:
    """A partition's value as a folder's name would spell it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, dt.date):
        return value.isoformat()
    return None if value is None else str(value)
