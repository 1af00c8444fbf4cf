"""Checks, from the footers alone, that every file has the needed columns in usable types."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import pyarrow as pa

from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.errors import InputError, did_you_mean

Role = Literal["id", "ids", "number", "text", "vector", "label", "amount", "weight", "time"]

# For each role: what it needs, and the sets of type families that may stand together.
_NUMERIC = {"integer", "float", "boolean"}
_LEAVE_OUT = "leave it out (`init --ignore`, or take it from the config's features)"
_ID_FAMILIES = [_NUMERIC, {"integer", "float", "text"}, {"date", "text"}]
_ROLES: dict[Role, tuple[str, list[set[str]]]] = {
    "id": ("strings or whole numbers", _ID_FAMILIES),
    "ids": (
        "lists of strings or whole numbers",
        [{f"list of {family}" for family in families} for families in _ID_FAMILIES],
    ),
    "number": ("numbers", [_NUMERIC]),
    "text": ("strings", [{"text"}]),
    "vector": ("lists of numbers", [{f"list of {family}" for family in _NUMERIC}]),
    "amount": ("numbers", [_NUMERIC]),
    "label": ("booleans, whole numbers or strings", [_NUMERIC | {"text"}]),
    "weight": ("numbers", [_NUMERIC]),
    "time": ("times, dates or numbers", [{"timestamp", "date", "text"}, {"integer", "float"}]),
}


@lru_cache(maxsize=256)
def family(dtype: pa.DataType) -> str:
    """What a type means, apart from how it is stored."""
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
    checked: set[int] = set()
    for file in dataset.files:
        if column in file.partitions or id(file.schema) in checked:
            continue
        checked.add(id(file.schema))
        count = file.schema.names.count(column)
        if count == 0:
            hint = did_you_mean(column, file.columns) or _listing(file)
            fix = f" Add it to this file, or {_LEAVE_OUT}." if column in dataset.columns else hint
            raise InputError(f"{file.path} has no column {column!r}.{fix}")
        if count > 1:
            raise InputError(f"{file.path} has {count} columns called {column!r}. Rename them.")
        stored = family(file.schema.field(column).type)
        if not stored.endswith("null"):
            families.setdefault(stored, file)
    return families


def check_columns(dataset: Dataset, roles: Mapping[str, Role]) -> None:
    if len(missing := [column for column in roles if column not in dataset.columns]) > 1:
        names = ", ".join(map(repr, missing))
        raise InputError(
            f"{dataset.name} has none of the columns {names}. Add them.{_listing(dataset.files[0])}"
        )
    for column, role in roles.items():
        families = column_families(dataset, column)
        if not any(families.keys() <= together for together in _ROLES[role][1]):
            if len(families) > 1:
                raise type_change_error(column, families)
            (file,) = families.values()
            with file.named_in_errors():
                check_type(column, file.schema.field(column).type, role)


def fits(dtype: pa.DataType, role: Role) -> bool:
    stored = family(dtype)
    return stored.endswith("null") or any(stored in together for together in _ROLES[role][1])


def check_type(column: str, dtype: pa.DataType, role: Role) -> None:
    if not fits(dtype, role):
        needs = _ROLES[role][0]
        is_feature = role in ("id", "ids", "number", "text", "vector")
        use = (
            f"a feature of kind {role}"
            if is_feature
            else f"data.{role}".replace("data.amount", "a regression")
        )
        use = "a time" if role == "time" else use
        fix = "train with another kind for it" if is_feature else "name another column"
        raise InputError(
            f"column {column!r} is {dtype}, but {use} needs {needs}. Convert it, or {fix}."
        )


def type_change_error(column: str, families: Mapping[str, DataFile]) -> InputError:
    where = " but ".join(
        f"{file.schema.field(column).type} in {file.path}" for file in families.values()
    )
    return InputError(f"Column {column!r} is {where}. Write it with one type, or {_LEAVE_OUT}.")


def _listing(file: DataFile) -> str:
    more = ", ..." if len(file.columns) > 20 else "."
    return f" Its columns are {', '.join(file.columns[:20])}{more}"
