"""Spark ML's vectors: structs whose rows are dense or sparse."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system import limits

VECTOR_TYPE = pa.large_list(pa.float64())
FIELDS = "type", "size", "indices", "values"
SPARSE = 0


def vector_fields(column: str) -> list[str]:
    return [f"{column}.{field}" for field in FIELDS]


def vectors_among(columns: Sequence[str]) -> list[str]:
    """The structs whose fields, among these flat columns, are a vector's."""
    names = {*columns}
    structs = (name.removesuffix(".indices") for name in columns if name.endswith(".indices"))
    return [name for name in structs if name not in names and names >= {*vector_fields(name)}]


def dense_vectors(
    column: str, kinds: pa.Array, sizes: pa.Array, indices: pa.Array, values: pa.Array
) -> pa.Array:
    try:
        indices, values = indices.cast(pa.large_list(pa.int64())), values.cast(VECTOR_TYPE)
        is_sparse = kinds.cast(pa.int64()).fill_null(-1).to_numpy() == SPARSE
        stated = sizes.cast(pa.int64()).fill_null(-1).to_numpy()
    except pa.ArrowException as error:
        raise InputError(f"column {column!r} is no Spark vector ({error}).") from None
    counts, index_counts = (
        pc.list_value_length(lists).fill_null(0).to_numpy() for lists in (values, indices)
    )
    lengths = np.where(is_sparse, stated, counts)
    if lengths.max(initial=0) > limits.VECTOR_LENGTH:
        raise InputError(
            f"column {column!r} has a vector of {lengths.max():,} numbers, and the limit is "
            f"{limits.VECTOR_LENGTH:,}. Leave it out, or use {column}.indices as a list of ids."
        )
    rows = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    if is_whole := (index_counts == counts)[is_sparse].all() and (lengths >= 0).all():
        places[is_sparse[rows]] = indices.filter(is_sparse).flatten().fill_null(-1).to_numpy()
    if not is_whole or ((places < 0) | (places >= lengths[rows])).any():
        raise InputError(f"column {column!r} has a sparse vector whose indices don't fit it.")
    offsets = np.append(0, lengths.cumsum())
    dense = np.zeros(offsets[-1])
    dense[offsets[rows] + places] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, dense, mask=kinds.is_null())
