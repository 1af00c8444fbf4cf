"""The types in which a data set's files store each column, from their footers alone."""

from collections.abc import Mapping
from functools import lru_cache

import pyarrow as pa

from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.errors import InputError, did_you_mean

_LEAVE_OUT = "leave it out (`init --ignore`, or take it from the config's features)"


@lru_cache(maxsize=256)
def family(dtype: pa.DataType) -> str:
    """A type's family, such as `integer` or `list of text`, whatever its width or encoding."""
    types = pa.types
    if types.is_dictionary(dtype):
        return family(dtype.value_type)
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return f"list of {family(dtype.value_type)}"
    tests = {
        "null": [types.is_null],
        "boolean": [types.is_boolean],
        "integer": [types.is_integer, lambda dtype: types.is_decimal(dtype) and dtype.scale == 0],
        "float": [types.is_floating, types.is_decimal],
        "text": [
            types.is_string,
            types.is_large_string,
            types.is_string_view,
            types.is_binary,
            types.is_large_binary,
            types.is_binary_view,
            types.is_fixed_size_binary,
        ],
        "date": [types.is_date],
        "timestamp": [types.is_timestamp],
    }
    return next((name for name, any_of in tests.items() if any(t(dtype) for t in any_of)), "other")


def column_families(dataset: Dataset, column: str) -> dict[str, DataFile]:
    """Each family that the column is stored as, with the first file that stores it so.

    All-null columns and partition values say nothing about the type, and are left out.
    """
    families: dict[str, DataFile] = {}
    for file in dataset.unlike_files:
        if column in file.partitions:
            continue
        count = file.layout.counts[column]
        if count == 0:
            hint = did_you_mean(column, file.columns) or column_listing(file)
            fix = f" Add it to this file, or {_LEAVE_OUT}." if column in dataset.columns else hint
            raise InputError(f"{file.path} has no column {column!r}.{fix}")
        if count > 1:
            raise InputError(f"{file.path} has {count} columns called {column!r}. Rename them.")
        stored = family(file.layout.types[column])
        if not stored.endswith("null"):
            families.setdefault(stored, file)
    return families


def type_change_error(column: str, families: Mapping[str, DataFile]) -> InputError:
    where = " but ".join(f"{f.schema.field(column).type} in {f.path}" for f in families.values())
    return InputError(f"Column {column!r} is {where}. Write it with one type, or {_LEAVE_OUT}.")


def column_listing(file: DataFile) -> str:
    more = ", ..." if len(file.columns) > 20 else "."
    return f" Its columns are {', '.join(file.columns[:20])}{more}"
