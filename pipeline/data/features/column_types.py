"""Gives columns the types that their writer failed to: for nulls alone, and for values as text."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.roles import Role, are_compatible, check_columns
from crossfuse.pipeline.data.features.spellings import DECIMAL_COMMA
from crossfuse.pipeline.data.features.target import MOST_CLASS_NUMBERS
from crossfuse.pipeline.data.features.times import time_order
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.footer import FileColumns
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.data.sources.schema import column_families, family
from crossfuse.pipeline.errors import InputError

if TYPE_CHECKING:
    from crossfuse.pipeline.data.sources.column_type import ColumnType

SAMPLE_ROWS = 50_000
# Where this share of the columns is text, their writer chose no types at all.
UNTYPED_SHARE = 0.8
# Among typed columns, text such as 4.1 that varies little is more likely a version than a measure.
FEW_VALUES = 50

log = logging.getLogger(__name__)


def with_types(
    dataset: Dataset, roles: Mapping[str, Role], spellings: Mapping[str, str] = {}
) -> Dataset:
    """Reads what it can as these roles need. `check_columns` refuses the rest."""
    dataset = dataset.with_null_structs(roles)
    texts = {}
    for column, role in roles.items():
        if not are_compatible(_families(dataset, column), role):
            dataset = _with_empty_as_null(dataset, column)
        if "text" in _families(dataset, column) and role not in ("id", "text"):
            texts[column] = role
    found = [
        _for_role(column, cells, texts[column], spellings.get(column) == DECIMAL_COMMA)
        for column, cells in _sample(dataset, [*texts]).items()
    ]
    return _parsing(dataset, _settled([*filter(None, found)], is_needed=True))


def for_model(dataset: Dataset, roles: Mapping[str, Role], spellings: Mapping[str, str]) -> Dataset:
    """The data set as a model reads it, with its columns checked."""
    check_columns(dataset := with_types(dataset, roles, spellings), roles)
    return dataset


def with_guessed_types(dataset: Dataset, columns: Sequence[str]) -> Dataset:
    """Reads text as `convert` would. Among typed columns, whole numbers as text stay ids."""
    from crossfuse.pipeline.data.sources.column_type import ColumnType
    from crossfuse.pipeline.data.sources.readings import every_reading

    dataset = dataset.with_null_structs(columns)
    for column in (column for column in columns if len(_families(dataset, column)) > 1):
        dataset = _with_empty_as_null(dataset, column)
    stored = [column for column in columns if _families(dataset, column)]
    texts = _sample(dataset, [c for c in stored if "text" in _families(dataset, c)])
    is_untyped, found = len(texts) >= UNTYPED_SHARE * len(stored), []
    for column, cells in texts.items():
        guess = ColumnType(column, every_reading(), items=ColumnType(column, every_reading(".")))
        guess.observe(cells)
        is_measure = family(guess.dtype) == "float" and len(cells.unique()) > FEW_VALUES
        is_time = family(guess.dtype) in ("date", "timestamp")
        if is_time and _are_times(column, cells):
            continue
        if guess.as_lists or is_time or (guess.reading and (is_untyped or is_measure)):
            found.append(guess)
        elif guess.misfit is not None and is_untyped:
            log.warning(
                f"{column!r} is kept as text, because of values such as {guess.misfit!r:.80}."
            )
    return _parsing(dataset, _settled(found, is_needed=False))


def _families(dataset: Dataset, column: str) -> Collection[str]:
    with suppress(InputError):
        return column_families(dataset, column)
    return ()


def _with_empty_as_null(dataset: Dataset, column: str) -> Dataset:
    """Writers pick any type for a column without values: pandas a float, DuckDB an integer."""
    empty, real = set[DataFile](), set[str]()
    for file in dataset.files:
        if column in file.layout.types and column not in file.partitions:
            if (stored := family(file.layout.types[column])) not in real and file.is_empty(column):
                empty.add(file)
            else:
                real.add(stored)
    files = (file.with_nulls_for([column]) if file in empty else file for file in dataset.files)
    return replace(dataset, files=tuple(files))


def _holds_text(file: DataFile, column: str) -> bool:
    return column not in file.partitions and family(file.layout.types[column]) == "text"


def _sample(dataset: Dataset, columns: list[str]) -> dict[str, pa.Array]:
    """Some of each column's texts. A column of other bytes is left out."""
    if not columns:
        return {}
    from crossfuse.pipeline.data.sources.column_type import as_cells

    files = tuple(f for f in dataset.files if any(_holds_text(f, column) for column in columns))
    chunks, found = [*sample_rows(Dataset("", files), columns, SAMPLE_ROWS)], {}
    for column in columns:
        with suppress(pa.ArrowInvalid):
            pieces = [as_cells(raw[column]) for file, raw in chunks if _holds_text(file, column)]
            found[column] = pa.chunked_array(pieces, pa.string()).combine_chunks()
    return found


def _are_times(column: str, cells: pa.Array) -> bool:
    with suppress(InputError):
        time_order(column, cells)
        return True
    return False


def _for_role(column: str, cells: pa.Array, role: Role, has_comma: bool) -> "ColumnType | None":
    """Its type, if nearly all of the cells have one. The others are refused when they are read."""
    from crossfuse.pipeline.data.sources import readings
    from crossfuse.pipeline.data.sources.column_type import NEARLY_ALL, ColumnType, without_missing

    # Fractions may come after the sample.
    own: list[readings.Reading] = [readings.Boolean(pa.bool_(), None)]
    own += [readings.Number(pa.float64(), mark, role == "number") for mark in ".,"[has_comma:]]
    distinct = without_missing(cells.unique()).drop_null()
    if role == "label" and len(distinct) <= MOST_CLASS_NUMBERS:
        return None
    if role == "time":
        if _are_times(column, cells):
            return None
        own = readings.times()
    found = ColumnType(column, own)
    tests = [reading.read for reading in own]
    if role in ("ids", "vector"):
        items = ColumnType(column, [r for r in own if r.convention != ","] * (role == "vector"))
        found, tests = (
            ColumnType(column, [], items=items, has_lists=True),
            [readings.bracketed_lists],
        )
    fits = reduce(pc.or_, (test(distinct).is_valid() for test in tests))
    found.observe(fitting := cells.filter(pc.is_in(cells, distinct.filter(fits))))
    present = len(cells) - without_missing(cells).null_count
    if not present:
        found.is_list, found.has_values = False, True
    return found if len(fitting) >= NEARLY_ALL * present and found.dtype != pa.string() else None


def _settled(columns: "list[ColumnType]", is_needed: bool) -> "list[ColumnType]":
    """Leaves out the columns that can be read in two ways or, if they are needed, refuses them."""
    from crossfuse.pipeline.data.sources.column_type import proven_conventions

    proven, clear = proven_conventions(columns), []
    for column in columns:
        try:
            column.settle(proven, prefers_point=True, expects_commas=is_needed)
            clear += [column] if is_needed or not column.may_be_lists else []
        except InputError:
            problem = f"{column.name!r} holds text that can be read in two ways"
            problem += f", such as {column.disputed!r}" if column.disputed else ""
            problem += ". Store it with a type, or `convert` the text that it came from."
            if is_needed:
                raise InputError(problem) from None
            log.warning(problem)
    return clear


def _parsing(dataset: Dataset, columns: "list[ColumnType]") -> Dataset:
    layouts: dict[tuple[object, ...], FileColumns] = {}

    def parsing(file: DataFile) -> DataFile:
        own = {column.name: column for column in columns if _holds_text(file, column.name)}
        if (key := (id(file.layout), *own)) not in layouts:
            fields = [f.with_type(own[f.name].dtype) if f.name in own else f for f in file.schema]
            layouts[key] = replace(file.layout, schema=pa.schema(fields))
        return replace(file, layout=layouts[key], parsed={**file.parsed, **own})

    return replace(dataset, files=tuple(map(parsing, dataset.files))) if columns else dataset
