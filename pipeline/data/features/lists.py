"""Lists that are stored as text, and lists of numbers that are vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import distinct_ids
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.errors import InputError


def list_items(lists: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """The items of all the lists, and each list's length. A null list is empty."""
    if pa.types.is_null(lists.type):
        return pa.nulls(0), np.zeros(len(lists), np.int64)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lists.flatten(), lengths


def split_lists(column: str, values: pa.Array, separator: str) -> pa.Array:
    """Splits delimited text into lists. Items are trimmed, and empty ones are dropped."""
    texts, places = distinct_ids(column, values)
    pieces = pc.split_pattern(texts, separator)
    check_sizes(column, pieces)
    items = pc.replace_substring_regex(pieces.flatten(), r"^\s+|\s+$", "")
    is_kept = pc.binary_length(items).to_numpy() > 0
    owners = pc.list_parent_indices(pieces).to_numpy()[is_kept]
    offsets = owners.searchsorted(np.arange(len(texts) + 1))
    return pa.LargeListArray.from_arrays(offsets, items.filter(is_kept)).take(places)


def as_vectors(column: str, values: pa.Array, length: int) -> NDArray[np.float64]:
    """Lists of numbers as a [length, rows] matrix. A null or empty list is all NaN."""
    items, lengths = list_items(values)
    if len(others := lengths[(lengths != length) & (lengths > 0)]):
        raise InputError(
            f"column {column!r} has a list of {others[0]} numbers, and its vectors have {length}."
        )
    vectors = np.full((length, len(values)), np.nan)
    vectors[:, lengths > 0] = as_floats(column, items).reshape(-1, length).T
    return vectors
