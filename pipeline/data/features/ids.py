"""An id's canonical text and 64-bit key. Stored models depend on both: never change them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.errors import InputError

Keys = NDArray[np.uint64]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def distinct_ids(column: str, values: pa.Array) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct ids as canonical bytes, and each row's index into them. Null is among them."""
    if pa.types.is_dictionary(values.type) and 0 < len(values.dictionary) < len(values):
        # Only the codes in use count. Null gets the last.
        size = len(values.dictionary)
        codes = values.indices.cast(pa.int32()).fill_null(size).to_numpy()
        used = np.flatnonzero(np.bincount(codes))
        ids, places = distinct_ids(
            column, values.dictionary.take(pa.array(used, mask=used == size))
        )
        by_code = np.zeros(size + 1, np.int32)
        by_code[used] = places
        return ids, by_code.take(codes)
    encoded = pc.dictionary_encode(_hashable(values), null_encoding="encode")
    return canonical_ids(column, encoded.dictionary), encoded.indices.to_numpy()


def _hashable(values: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_string_view(values.type) or pa.types.is_binary_view(values.type):
        return values.cast(pa.large_binary())
    return values.cast(pa.string()) if pa.types.is_null(values.type) else values


def canonical_ids(column: str, ids: pa.Array) -> pa.Array:
    """42, 42.0 and "42" all become b"42". NaN is null, and booleans are 1 and 0."""
    if pa.types.is_large_string(ids.type):
        return ids.view(pa.large_binary())
    if pa.types.is_floating((ids := _hashable(ids)).type):
        ids = _whole_floats(column, ids)
    elif pa.types.is_boolean(ids.type):
        ids = ids.cast(pa.int8())
    elif pa.types.is_decimal(ids.type):
        try:
            ids = ids.cast(pa.decimal256(76, 0))
        except pa.ArrowInvalid:
            raise _fraction_error(column, "fractions") from None
    if pa.types.is_primitive(ids.type) or pa.types.is_decimal(ids.type):
        ids = ids.cast(pa.large_string())
    return ids.cast(pa.large_binary())


def _whole_floats(column: str, ids: pa.Array) -> pa.Array:
    floats = ids.to_numpy(zero_copy_only=False)
    null = np.isnan(floats)
    floats = np.where(null, 0, floats)
    if len(fractions := floats[floats != np.trunc(floats)]):
        raise _fraction_error(column, str(fractions[0]))
    if len(rounded := floats[np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)]):
        raise InputError(
            f"column {column!r} holds the id {rounded[0]} as {ids.type}, which has rounded it. "
            "Store such ids as integers or strings."
        )
    return pa.array(floats.astype(np.int64), mask=null)


def _fraction_error(column: str, example: str) -> InputError:
    return InputError(
        f"column {column!r} holds {example}, but ids are strings or whole numbers. "
        "Correct the value or, if it is a measure, make the column a feature of kind number."
    )


def id_keys(ids: pa.Array) -> Keys:
    """Hashes a large_binary array, with no loop over the ids.

    An id is padded with zeros to little-endian 64-bit words w[1..n], at least one. Its key is
    `mix(length + Σ mix(w[i] + i·GOLDEN))`, modulo 2^64. A null hashes as the empty string.
    """
    if len(ids) == 0:
        return np.empty(0, np.uint64)
    _, offset_buffer, data_buffer = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    lengths = np.diff(offsets)
    padded = np.concatenate([np.frombuffer(data_buffer or b"", np.uint8), np.zeros(8, np.uint8)])
    word_at_byte: Keys = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))

    if lengths.max() <= 8:
        words = word_at_byte[offsets[:-1]] & _BYTE_MASKS.take(lengths)
        return mix(mix(words + GOLDEN) + lengths.view(np.uint64))
    word_counts = np.maximum((lengths + 7) >> 3, 1)
    first_words = np.cumsum(word_counts) - word_counts
    owner = np.repeat(np.arange(len(ids)), word_counts)
    place = np.arange(len(owner)) - first_words[owner]
    words = word_at_byte[offsets[owner] + 8 * place]
    words &= _BYTE_MASKS[np.minimum(lengths[owner] - 8 * place, 8)]
    mixed = mix(words + (place + 1).astype(np.uint64) * GOLDEN)
    return mix(np.add.reduceat(mixed, first_words) + lengths.astype(np.uint64))


def row_keys(column: str, values: pa.Array) -> Keys:
    """Each row's key, or 0 for a null."""
    if pa.types.is_string(values.type) and not values.null_count:
        # Finding the distinct strings would take longer than hashing them all.
        return id_keys(values.cast(pa.large_binary()))
    ids, places = distinct_ids(column, values)
    return np.where(ids.is_valid().to_numpy(zero_copy_only=False), id_keys(ids), 0)[places]


def as_ids(keys: Keys) -> pa.Array:
    """Keys as a column that any encoder of ids takes."""
    return pa.Array.from_buffers(pa.binary(8), len(keys), [None, pa.py_buffer(keys.astype("<u8"))])


def mix(x: Keys) -> Keys:
    """SplitMix64's finaliser: a bijection in which every input bit affects every output bit."""
    x = x ^ (x >> np.uint64(30))
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def random_per_row(identity: str, first_row: int, rows: int) -> NDArray[np.float64]:
    """A seeded number in [0, 1) for each row, fixed by its file's identity and its place."""
    salt = id_keys(pa.array([identity.encode()], pa.large_binary()))
    places = np.arange(first_row, first_row + rows, dtype=np.uint64)
    return as_fractions(salt + places * GOLDEN)


def as_fractions(keys: Keys) -> NDArray[np.float64]:
    """A number in [0, 1) for each key, as if drawn at random."""
    return (mix(keys) >> np.uint64(11)) * 2.0**-53
