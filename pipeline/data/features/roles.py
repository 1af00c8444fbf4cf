"""Checks that each column has a type that its role accepts: a kind of feature, a label or so on."""

from collections.abc import Collection, Mapping
from typing import Literal

import pyarrow as pa

from crossfuse.pipeline.data.features.kinds import FeatureKind
from crossfuse.pipeline.data.sources import schema
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.errors import InputError

Role = FeatureKind | Literal["label", "numeric label", "weight"]

_NUMERIC = {"integer", "float", "boolean"}
_ID_FAMILIES = [_NUMERIC, {"integer", "float", "text"}, {"date", "text"}]
# For each role: what it needs, and the sets of type families that its files may mix.
_ROLES: dict[Role, tuple[str, list[set[str]]]] = {
    "id": ("strings or whole numbers", _ID_FAMILIES),
    "ids": (
        "lists of strings or whole numbers",
        [{f"list of {name}" for name in families} for families in _ID_FAMILIES],
    ),
    "number": ("numbers", [_NUMERIC]),
    "text": ("strings", [{"text"}]),
    "vector": ("lists of numbers", [{f"list of {name}" for name in _NUMERIC}]),
    "numeric label": ("numbers", [_NUMERIC]),
    "label": ("booleans, whole numbers or strings", [_NUMERIC | {"text"}]),
    "weight": ("numbers", [_NUMERIC]),
    "time": ("times, dates or numbers", [{"timestamp", "date", "text"}, {"integer", "float"}]),
}
_OTHER_USES = {
    "label": "data.label",
    "numeric label": "a regression",
    "weight": "data.weight",
    "time": "a time",
}


def check_columns(dataset: Dataset, roles: Mapping[str, Role]) -> None:
    if len(missing := [column for column in roles if column not in dataset.columns]) > 1:
        names = ", ".join(map(repr, missing))
        raise InputError(
            f"{dataset.name} lacks the columns {names}. Add them."
            f"{schema.column_listing(dataset.files[0])}"
        )
    for column, role in roles.items():
        families = schema.column_families(dataset, column)
        if not are_compatible(families, role):
            if len(families) > 1:
                raise schema.type_change_error(column, families)
            (file,) = families.values()
            with file.named_in_errors():
                check_type(column, file.schema.field(column).type, role)


def are_compatible(families: Collection[str], role: Role) -> bool:
    return any({*families} <= together for together in _ROLES[role][1])


def fits(dtype: pa.DataType, role: Role) -> bool:
    stored = schema.family(dtype)
    is_empty = stored == "null" or (stored == "list of null" and role in ("ids", "vector"))
    return is_empty or any(stored in together for together in _ROLES[role][1])


def check_type(column: str, dtype: pa.DataType, role: Role) -> None:
    if not fits(dtype, role):
        use = _OTHER_USES.get(role, f"a feature of kind {role}")
        fix = "name another column" if role in _OTHER_USES else "train with another kind for it"
        raise InputError(
            f"column {column!r} is {dtype}, but {use} needs {_ROLES[role][0]}. "
            f"Convert it, or {fix}."
        )
