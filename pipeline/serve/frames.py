"""A caller's rows as the columns that a model reads: from pandas, Polars, Arrow or plain Python."""

from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from crossfuse.pipeline.data.features.ids import distinct_ids
from crossfuse.pipeline.data.features.roles import Role, check_type
from crossfuse.pipeline.data.sources.flat import flat_columns, is_plain, parents
from crossfuse.pipeline.data.sources.schema import family
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.data.sources.spark_vectors import dense_vectors, vector_fields
from crossfuse.pipeline.errors import InputError, did_you_mean

_USUAL = {
    ("id", pa.string().id),
    ("id", pa.large_string().id),
    ("id", pa.int64().id),
    ("number", pa.float64().id),
    ("number", pa.int64().id),
}


def columns_of(rows: Any, roles: Mapping[str, Role]) -> dict[str, pa.Array]:
    return read_columns(*opened(rows), roles)


def read_columns(
    names: list[str], cells: Callable[[str], Any], roles: Mapping[str, Role]
) -> dict[str, pa.Array]:
    found, given = {}, set(names)
    for column, role in roles.items():
        name = column if column in given else next((p for p in parents(column) if p in given), None)
        if name is None:
            hint = did_you_mean(column, [str(name) for name in names if name not in roles])
            raise InputError(f"The rows have no column {column!r}. Add it, if only as nulls.{hint}")
        if len(given) < len(names) and names.count(name) > 1:
            raise InputError(f"The rows have several columns called {name!r}. Rename them.")
        values = cells(name)
        if name != column:
            values = _field(values, column, column[len(name) + 1 :])
        if role == "vector":
            values = _without_spark_vectors(column, values)
        found[column] = _checked(column, _as_arrow(column, values), role)
    if len(set(map(len, found.values()))) > 1:
        raise InputError("The columns differ in length.")
    return found


def shaped_like(rows: Any, answers: dict[str, np.ndarray]) -> Any:
    """The answers in the caller's own kind of table."""
    if isinstance(rows, pd.DataFrame):
        return pd.DataFrame(answers, index=rows.index, copy=False)
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return type(rows).from_pydict(answers)
    if type(rows).__module__.startswith("polars."):
        return type(rows)(answers)
    if isinstance(rows, Sequence):
        return pa.table(answers).to_pylist()
    return answers


def opened(rows: Any) -> tuple[list[str], Callable[[str], Any]]:
    """The column names of a caller's table, and a function that gets a column by name."""
    if isinstance(rows, pd.DataFrame):
        return rows.columns.tolist(), lambda name: _cells(rows[name])
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return rows.column_names, rows.column
    if type(rows).__module__.startswith("polars.") and hasattr(rows, "get_column"):
        return rows.columns, lambda name: rows.get_column(name).to_arrow()
    if isinstance(rows, Mapping):
        return [*rows], rows.__getitem__
    if isinstance(rows, list) and are_objects(rows):
        return [*dict.fromkeys(chain.from_iterable(rows))], lambda name: [
            row.get(name) for row in rows
        ]
    given = "list of other values" if isinstance(rows, list) else type(rows).__name__
    raise InputError(
        "Give the rows as a pandas or Polars DataFrame, an Arrow table, or a list of dicts, and "
        f"not as a {given}."
    )


def are_objects(rows: list[Any]) -> bool:
    return all(issubclass(kind, Mapping) for kind in set(map(type, rows)))


def _cells(column: pd.Series) -> Any:
    """The array behind a column, which Arrow converts several times faster than the column."""
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _field(structs: Any, column: str, path: str) -> Any:
    """One field of a column of structs or dicts. It is null where a row lacks it."""
    if isinstance(structs, pa.Array | pa.ChunkedArray):
        whole = structs.combine_chunks() if isinstance(structs, pa.ChunkedArray) else structs
        if pa.types.is_struct(whole.type):
            return dict(flat_columns("", whole)).get(f".{path}", pa.nulls(len(whole)))
        structs = whole.to_pylist()

    def inside(value: Any, path: str) -> Any:
        if not isinstance(value, Mapping):
            if _is_null(value):
                return None
            raise InputError(
                f"Column {column!r} is an object's field, and a row has {value!r:.40}."
            )
        outer = next((parent for parent in parents(path) if parent in value), None)
        return inside(value[outer], path[len(outer) + 1 :]) if outer else value.get(path)

    return [inside(value, path) for value in structs]


def _without_spark_vectors(column: str, values: Any) -> Any:
    if not pa.types.is_struct((structs := _as_arrow(column, values)).type):
        return structs
    fields = dict(flat_columns(column, structs))
    if not fields.keys() >= {f"{column}.type", f"{column}.values"}:
        return structs
    absent = pa.nulls(len(structs))
    return dense_vectors(column, *(fields.get(name, absent) for name in vector_fields(column)))


def _as_arrow(column: str, values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not isinstance(values, Sized):
        raise InputError(f"Column {column!r} must be a list, with a value for each row.")
    try:
        if hasattr(values, "__arrow_array__"):
            values = values.__arrow_array__()
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            try:
                values = pa.array(values, from_pandas=True)
            except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
                # JSON spells a large id as a string, beside small ones that are numbers.
                values = pa.array([_as_text(column, value) for value in values])
    except (pa.ArrowException, UnicodeError, RecursionError, OverflowError) as error:
        raise InputError(f"Column {column!r} must hold values of one kind ({error}).") from None
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if is_plain(values.type) or pa.types.is_struct(values.type):
        return values
    return next(flat_columns(column, values))[1]


def _as_text(column: str, value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return [_as_text(column, item) for item in value]
    if _is_null(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return distinct_ids(column, pa.array([value]))[0][0].as_py().decode()
    if isinstance(value, Real):
        return str(int(value) if isinstance(value, bool) else value)
    return value


def _is_null(value: Any) -> bool:
    return not isinstance(value, Sized) and bool(pd.isna(value))


def _checked(column: str, values: pa.Array, role: Role) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values))
    check_sizes(column, values)
    if (role, values.type.id) in _USUAL:
        return values
    # Numbers may come as strings, and the encoders parse them. So may a text that is all digits.
    if (role, family(values.type)) == ("text", "integer"):
        return values.cast(pa.string())
    if (role, family(values.type)) not in (("number", "text"), ("vector", "list of text")):
        check_type(column, values.type, role)
    return values
