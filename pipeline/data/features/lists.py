"""Lists: those stored as text, vectors, and the histories of a candidate."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import distinct_ids, row_keys
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.errors import InputError


def list_items(lists: pa.Array) -> tuple[pa.Array, NDArray[np.int64]]:
    """The items of all the lists, and each list's length. A null list is empty."""
    if pa.types.is_null(lists.type):
        return pa.nulls(0), np.zeros(len(lists), np.int64)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lists.flatten(), lengths


def latest_items(lists: pa.Array, most: int) -> pa.Array:
    """Up to `most` items from the end of each list, the last one first."""
    items, lengths = list_items(lists)
    kept = np.minimum(lengths, most)
    offsets = np.append(0, kept.cumsum())
    places = np.repeat(lengths.cumsum() - 1 + offsets[:-1], kept) - np.arange(offsets[-1])
    return pa.LargeListArray.from_arrays(offsets, items.take(places))


def matches(column: str, lists: pa.Array, target: str, ids: pa.Array) -> dict[str, pa.Array]:
    """How often each row's id is in its list, and how many items come after its last place.

    Either column may have one row, which stands for all.
    """
    items, lengths = list_items(lists)
    keys, wanted, ends = row_keys(column, items), row_keys(target, ids), lengths.cumsum()
    if len(lists) == 1:
        order = keys.argsort(kind="stable")
        first, stop = keys[order].searchsorted(wanted), keys[order].searchsorted(wanted, "right")
        counts, last = stop - first, np.append(-1, order)[stop]
    else:
        wanted = np.broadcast_to(wanted, len(lists))
        found = np.flatnonzero(keys == np.repeat(wanted, lengths))
        rows = ends.searchsorted(found, "right")
        counts, last = np.bincount(rows, minlength=len(ends)), np.full(len(ends), -1)
        np.maximum.at(last, rows, found)
    return {
        "matches": pa.array(counts, mask=wanted == 0),
        "recency": pa.array(ends - 1 - last, mask=(counts == 0) | (wanted == 0)),
    }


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
