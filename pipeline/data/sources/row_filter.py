"""`data.filter`: a SQL condition, which DuckDB parses and evaluates."""

import json
import re
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crossfuse.pipeline.data.sources.footer import FileColumns
from crossfuse.pipeline.data.sources.readings import NAIVE, ZONED
from crossfuse.pipeline.data.sources.sql import evaluated, quoted, shared_database
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError, did_you_mean

Node = dict[str, Any]
_FOLDER_TYPES = pa.int64(), pa.float64(), pa.bool_(), pa.date32(), NAIVE, ZONED
_ORDERINGS = {
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
}


@dataclass(frozen=True)
class RowFilter:
    """`folder_types` has the type that fits all values of each partition, if it isn't text."""

    sql: str
    names: tuple[str, ...]
    folder_types: Mapping[str, pa.DataType]
    tree: Node = field(repr=False)

    @classmethod
    def parse(cls, text: str, files: Sequence[StoredFile]) -> "RowFilter":
        tree = _parsed(text)
        names, folders = tuple(_names(tree)), dict[str, set[str | None]]()
        for file in files:
            for name in file.partitions.keys() - file.text_partitions:
                folders.setdefault(name, set()).add(file.partitions[name])
        types = {name: found for name, own in folders.items() if (found := _folder_type(own))}
        return cls(_as_sql(tree), names, types, tree)

    def columns_in(self, available: Collection[str]) -> list[str]:
        """The condition's columns. As in SQL, a name need not have the stored one's case."""
        found = [_spelled(name, available) for name in self.names]
        if None in found:
            name = self.names[found.index(None)]
            hint = did_you_mean(name, available) or " A text goes in single quotes."
            raise InputError(f"data.filter: there is no column {name!r}.{hint}")
        return [*filter(None, found)]

    def holds(self, rows: pa.RecordBatch, partitions: Container[str]) -> np.ndarray:
        names = self.columns_in(rows.column_names)
        return _holds(self.sql, {n: self._typed(n, rows[n], n in partitions) for n in names})

    def in_chosen_folders(
        self, files: Sequence[StoredFile], ignored: Collection[str] = ()
    ) -> list[StoredFile]:
        """The files whose partitions alone don't rule them out, but for the `ignored` ones."""
        shared = set.intersection(*({*file.partitions} for file in files)) if files else set()
        names = {name for own in self.names if (name := _spelled(own, shared - {*ignored}))}
        values = {name: pa.array([f.partitions[name] for f in files], "string") for name in names}
        if not values:
            return [*files]
        columns = {name: self._typed(name, own, True) for name, own in values.items()}
        may_hold = _holds(_may_hold(self.tree, names, ()), columns)
        return [file for file, is_kept in zip(files, may_hold, strict=True) if is_kept]

    def may_hold_in(
        self,
        group: pq.RowGroupMetaData,
        layout: FileColumns,
        partitions: Mapping[str, str | None],
    ) -> bool:
        """False if the statistics rule out every row."""
        names = {name for own in self.names if (name := _spelled(own, partitions))}
        columns = {n: self._typed(n, pa.array([partitions[n]], "string"), True) for n in names}
        chunks = {
            chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))
        }
        bounded = []
        # Statistics only save time, so any that don't suit the condition are passed over.
        with suppress(InputError, ValueError, OverflowError, pa.ArrowException):
            for name in self.columns_in(layout.types | dict(partitions)):
                chunk = name not in partitions and chunks.get(layout.renamed.get(name, name))
                # Such bytes stand for another type, such as a UUID.
                if not chunk or chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
                    continue
                if (found := chunk.statistics) and found.has_min_max and found.min <= found.max:
                    columns[f"min {name}"] = pa.array([found.min], layout.types[name])
                    columns[f"max {name}"] = pa.array([found.max], layout.types[name])
                    bounded.append(name)
            return not columns or bool(_holds(_may_hold(self.tree, names, bounded), columns)[0])
        return True

    def _typed(self, name: str, values: pa.Array, is_partition: bool) -> pa.Array:
        if is_partition:
            return values.cast(self.folder_types.get(name, values.type))
        # NaN is null here as everywhere, though DuckDB would take it for the largest number.
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        # A column without values may have been stored under any type.
        return pa.nulls(len(values)) if values.null_count == len(values) else values


def _holds(sql: str, columns: Mapping[str, pa.Array]) -> np.ndarray:
    try:
        found = evaluated(f"case when {sql} then true else false end", rows := pa.table(columns))
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        hint = ". A date or a text goes in single quotes." if "explicit cast" in cause else ""
        raise InputError(f"data.filter can't be evaluated: {cause}{hint}") from None
    if len(found) != len(rows):
        raise InputError("data.filter must give one answer for each row.")
    return np.asarray(found.to_numpy(zero_copy_only=False))


def _folder_type(values: set[str | None]) -> pa.DataType | None:
    for dtype in _FOLDER_TYPES:
        with suppress(pa.ArrowInvalid):
            typed = pa.array([*values], pa.string()).cast(dtype)
            # Versions such as 1.1 and 1.10 are text.
            return None if dtype == pa.float64() and len(typed.unique()) < len(values) else dtype
    return None


def _spelled(name: str, available: Collection[str]) -> str | None:
    if name in available:
        return name
    return next((each for each in available if each.lower() == name.lower()), None)


def _query(sql: str, *parameters: str) -> list[Any]:
    with shared_database().cursor() as cursor:
        return [row[0] for row in cursor.execute(sql, parameters).fetchall()]


def _statement(expression: str) -> Node:
    return dict(json.loads(_query("select json_serialize_sql(?)", f"select {expression}")[0]))


def _parsed(text: str) -> Node:
    """The condition's tree, in which a struct's field is one column, as it is in a chunk."""
    found = _statement(f"1 where {text}")
    if found["error"]:
        raise InputError(f"data.filter is no SQL condition: {found['error_message']}.")
    (plain,), (first, *others) = _statement("1")["statements"], found["statements"]
    tree, unchanged = first["node"].get("where_clause"), ("type", "modifiers", "group_expressions")
    if others or any(
        first["node"].get(key) != plain["node"][key] for key in (*unchanged, "having")
    ):
        raise InputError("data.filter is one condition, as it would stand after WHERE.")
    for node in _nodes(tree):
        if node["class"] == "COLUMN_REF":
            node["column_names"] = [".".join(node["column_names"])]
        name = str(node.get("function_name", node["class"])).lower()
        if node["class"] in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER") or name in _unsteady():
            raise InputError(
                f"data.filter can't use {name}: it must give the same answer for a row whenever "
                "that is read, from that row alone."
            )
    if not _names(tree):
        raise InputError("data.filter names no column.")
    return dict(tree)


@cache
def _unsteady() -> set[str]:
    """Functions that depend on the moment, on chance or on other rows."""
    # DuckDB also marks the overloads that depend on the time zone, which is fixed here.
    kinds = "bool_or(function_type = 'aggregate') or bool_and(stability != 'CONSISTENT')"
    macros = "regexp_matches(lower(macro_definition), 'current_|now\\(|random\\(|select ')"
    functions = "select function_name from duckdb_functions() group by 1"
    return {*_query(f"{functions} having {kinds} or bool_or({macros})"), "age", "unnest"}


def _nodes(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _nodes(child)


def _names(tree: Any) -> list[str]:
    references = (node for node in _nodes(tree) if node["class"] == "COLUMN_REF")
    return [*dict.fromkeys(node["column_names"][0] for node in references)]


def _as_sql(node: Node) -> str:
    return _deserialized(json.dumps(node))


@cache
def _deserialized(node: str) -> str:
    statement = deepcopy(_statement("1"))
    statement["statements"][0]["node"]["select_list"] = [json.loads(node)]
    (sql,) = _query("select json_deserialize_sql(?::json)", json.dumps(statement))
    return f"({re.sub('^SELECT ', '', sql)})"


def _may_hold(node: Node, known: Collection[str], bounded: Collection[str]) -> str:
    """A condition that is true wherever this one may be.

    It reads only the `known` columns, and `min X` and `max X` of the `bounded` ones.
    """
    if all(_spelled(name, known) for name in _names(node)):
        return _as_sql(node)
    if node["class"] == "CONJUNCTION":
        word = " and " if node["type"] == "CONJUNCTION_AND" else " or "
        return f"({word.join(_may_hold(child, known, bounded) for child in node['children'])})"
    keys = ("left", "right", "input", "lower", "upper")
    column, *values = [node[key] for key in keys if key in node] or node.get("children") or [node]
    if is_flipped := node["class"] == "COMPARISON" and not _names(column):
        column, values = values[0], [column]
    name = column.get("class") == "COLUMN_REF" and _spelled(_names(column)[0], bounded)
    if not name or _names(values):
        return "true"
    low, high, given = quoted(f"min {name}"), quoted(f"max {name}"), [*map(_as_sql, values)]
    if node["type"] in ("COMPARE_EQUAL", "COMPARE_IN"):
        return f"({' or '.join(f'({low} <= {value} and {high} >= {value})' for value in given)})"
    if node["type"] == "COMPARE_BETWEEN":
        return f"({high} >= {given[0]} and {low} <= {given[1]})"
    if sign := _ORDERINGS.get(node["type"]):
        pairs = [(given[0], end) if is_flipped else (end, given[0]) for end in (low, high)]
        return f"({' or '.join(f'{left} {sign} {right}' for left, right in pairs)})"
    return "true"
