"""Counts a body's rows from its punctuation, since parsed rows take many times their bytes."""

import numpy as np
from numpy.typing import NDArray

from crossfuse.pipeline.errors import InputError


class TooLargeError(InputError):
    """The request is past a limit."""


def check_rows(rows: int, most: int) -> None:
    if rows > most:
        raise TooLargeError(f"The request has {rows:,} rows, and the limit is {most:,}.")


def check_json(body: bytes, most: int, depth: int, unless_within: int = 0) -> None:
    """The rows are the items of an outermost list that lies at most `depth` brackets deep."""
    if body.count(b",") < max(most, unless_within):
        return
    marks = _unquoted(body.replace(b"\\\\", b"").replace(b'\\"', b""), b"[]{},")

    def depths(opening: bytes, closing: bytes) -> NDArray[np.int32]:
        steps = (marks == ord(opening)).astype(np.int8) - (marks == ord(closing))
        return steps.cumsum(dtype=np.int32)

    lists, objects = depths(b"[", b"]"), depths(b"{", b"}")
    # In an outermost list, and in no list within it.
    is_kept = (lists == 1) & ((marks == ord("[")) | (marks == ord(",")))
    is_start, objects = marks[is_kept] == ord("["), objects[is_kept]
    if is_start.any():
        owners = is_start.cumsum(dtype=np.int32) - 1
        is_row = (objects == objects[is_start][owners]) & (objects < depth) & (owners >= 0)
        rows = int(np.bincount(owners[is_row]).max(initial=0))
        check_rows(rows if rows > unless_within else 0, most)


def check_csv(body: bytes, most: int) -> None:
    if body.count(b"\n") > most:
        check_rows(len(_unquoted(body.strip(), b"\n")), most)


def _unquoted(body: bytes, wanted: bytes) -> NDArray[np.uint8]:
    """The `wanted` characters that lie outside double quotes."""
    others = bytes(set(range(256)) - {*wanted, ord('"')})
    marks = np.frombuffer(body.translate(None, others), np.uint8)
    is_quote = marks == ord('"')
    found: NDArray[np.uint8] = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    return found
