"""Writes and reads safetensors without a second copy of the arrays, which its library makes."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from crossfuse.pipeline.storage.mapped_files import LARGE_BYTES, mapped

_DTYPES = {"U64": "<u8", "F64": "<f8", "F32": "<f4"}


def as_safetensors(arrays: dict[str, np.ndarray]) -> bytes | memoryview:
    if sum(array.nbytes for array in arrays.values()) < LARGE_BYTES:
        return safetensors.numpy.save(arrays)
    with tempfile.TemporaryDirectory() as scratch:
        safetensors.numpy.save_file(arrays, path := Path(scratch, "arrays"))
        return mapped(path)


def header_of(contents: bytes | memoryview) -> dict[str, Any]:
    """Each array's `dtype` and `shape`, and its `start` and `stop` in the file."""
    first = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(bytes(contents[8:first]))
    header.pop("__metadata__", None)
    for entry in header.values():
        entry["start"], entry["stop"] = (first + offset for offset in entry["data_offsets"])
    return dict(header)


def arrays_in(contents: bytes | memoryview) -> Mapping[str, np.ndarray]:
    if len(contents) < LARGE_BYTES:
        return safetensors.numpy.load(bytes(contents))
    view = memoryview(contents)
    return {
        key: np.frombuffer(view[e["start"] : e["stop"]], _DTYPES[e["dtype"]]).reshape(e["shape"])
        for key, e in header_of(view).items()
    }
