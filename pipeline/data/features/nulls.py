"""Reads an array's nulls from its buffers. Arrow's own functions take three times as long."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def from_one(integers: pa.Array) -> NDArray[np.int64]:
    """Each integer plus 1, and 0 for a null."""
    stored = pa.Array.from_buffers(
        integers.type, len(integers), [None, integers.buffers()[1]], 0, integers.offset
    )
    places = stored.to_numpy().astype(np.int64)
    places += 1
    places *= present(integers)
    return places


def present(values: pa.Array) -> NDArray[np.bool_] | bool:
    """Which values aren't null, or True if none is."""
    if not values.null_count:
        return True
    bits = np.unpackbits(np.frombuffer(values.buffers()[0], np.uint8), bitorder="little")
    return bits[values.offset :][: len(values)].view(bool)


def where_present(values: pa.Array, entries: np.ndarray) -> np.ndarray:
    """Of an entry for each value, those whose value isn't null."""
    return entries[present(values)] if values.null_count else entries
