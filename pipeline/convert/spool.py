"""Holds the rows of text files on disk until every value is seen, and so every type is known."""

import logging
import re
from collections.abc import Container, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from crossfuse.pipeline.convert.delimited import (
    delimited_rows,
    holds_no_data,
    swallowed_rows,
    unnamed,
)
from crossfuse.pipeline.convert.dialect import find_dialect
from crossfuse.pipeline.convert.json_lines import json_rows
from crossfuse.pipeline.convert.source import Source
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.features.roles import Role
from crossfuse.pipeline.data.sources import readings
from crossfuse.pipeline.data.sources.column_type import (
    ColumnType,
    mixed_shapes_error,
    proven_conventions,
)
from crossfuse.pipeline.data.sources.stored_file import hive_partitions
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.system import limits

log = logging.getLogger(__name__)


class Spool:
    """`roles` has the columns whose use is known. `skipped` counts lines with no row, by kind."""

    def __init__(
        self,
        folder: Path,
        text_format: TextFormat,
        roles: Mapping[str, Role],
        wanted: Container[str] | None,
        keys: Container[str],
        keeps_blank_rows: bool,
    ) -> None:
        self._wanted, self._keys, self._keeps_blank_rows = wanted, keys, keeps_blank_rows
        self._folder, self._text_format, self._roles = folder, text_format, roles
        self._chunks = 0
        self._delimiters: set[str] = set()
        self._headers: set[frozenset[str]] = set()
        self._unnamed: set[str] = set()
        self.columns: dict[str, ColumnType] = {}
        self.rows = 0
        self.skipped = {"title": 0, "empty_or_header": 0}

    def add(self, source: Source) -> Iterator[int]:
        """Yields the position in the file after each chunk."""
        try:
            with closing(self._text_rows(source)) as chunks:
                for rows in chunks:
                    for name, value in hive_partitions(source.path).items():
                        if name not in rows.column_names:
                            values = pa.repeat(pa.scalar(value, "string"), len(rows))
                            rows = rows.append_column(name, values)
                    self._keep(rows)
                    yield source.position
        except InputError as error:
            if str(error).startswith(source.path):
                raise
            raise InputError(f"{source.path}: {error}") from None

    def schema(self) -> pa.Schema:
        """Call it once, when all the files are in."""
        for name in {*self._text_format.text} - {*self.columns}:
            raise InputError(f"--text: no column {name!r}.{did_you_mean(name, self.columns)}")
        if len(self._headers) > 1:
            some = sorted(frozenset.union(*self._headers) - frozenset.intersection(*self._headers))
            log.warning(f"Only some files have {', '.join(some)}. In the others they are null.")
        self._drop_empty_columns()
        self._refuse_idle_options()
        proven = proven_conventions(self.columns.values())
        # Only a writer of semicolons is likely to mean a thousand by 1.000.
        has_semicolons = ";" in self._delimiters
        for column in self.columns.values():
            column.settle(
                proven, not has_semicolons, has_semicolons or bool(self._text_format.decimal)
            )
            if column.may_be_lists:
                log.warning(
                    f"{column.name!r} is read as numbers with marks between their thousands. If it "
                    f"holds lists, add --text {column.name}."
                )
            if column.misfit is not None:
                log.warning(
                    f"{column.name!r} is kept as text, because of values such as "
                    f"{column.misfit[:80]!r}. Nearly all of it looks like numbers or times."
                )
        return pa.schema({name: column.dtype for name, column in self.columns.items()})

    def typed_rows(self) -> Iterator[pa.Table]:
        for path in map(self._path, range(self._chunks)):
            rows = feather.read_table(path, memory_map=False, use_threads=False)
            path.unlink()
            cells = dict(zip(rows.column_names, rows.columns, strict=True))
            absent = pa.chunked_array([pa.nulls(len(rows))])
            yield pa.table(
                {n: c.read(cells.get(n, absent).combine_chunks()) for n, c in self.columns.items()}
            )

    def _text_rows(self, source: Source) -> Generator[pa.Table, None, None]:
        blocks = source.blocks()
        head = next(blocks, "")
        if not head.strip():
            return
        if head[:1000].count("\0") > len(head[:1000]) / 10:
            raise source.encoding_error("it is full of zero bytes")
        if re.match(r"\s*\[\s*\{", head):
            raise InputError("it is one JSON array. Write an object a line: jq -c '.[]'.")
        if re.match(r"\s*\{\s*[\"}]", head) or re.search(
            r"\.(jsonl?|ndjson)(\.\w+)?$", source.path.lower()
        ):
            yield from json_rows(chain([head], blocks))
            return
        dialect = find_dialect(head, self._text_format)
        if dialect.title:
            log.warning(f"{source.path}: skipped text above the header: {dialect.title[0][:80]!r}")
        self.skipped["title"] += len(dialect.title)
        self._delimiters.add(dialect.delimiter)
        self._headers.add(frozenset(filter(None, dialect.names)))
        self._unnamed |= {unnamed(place) for place, name in enumerate(dialect.names) if not name}
        with closing(delimited_rows(head, blocks, dialect)) as chunks:
            for rows in chunks:
                if dialect.delimiter == "\t" and dialect.quote and (cell := swallowed_rows(rows)):
                    log.warning(
                        f"{source.path}: the quoted cell {cell[:80]!r} looks like several rows. If "
                        "quotes are plain text in this file, add --no-quotes."
                    )
                is_idle = holds_no_data(rows, dialect.names)
                count = 0 if self._keeps_blank_rows else pc.sum(is_idle).as_py() or 0
                self.skipped["empty_or_header"] += count
                yield rows.filter(pc.invert(is_idle)) if count else rows

    def _keep(self, rows: pa.Table) -> None:
        for name, cells in zip(rows.column_names, rows.columns, strict=True):
            if name not in self.columns:
                own, items = self._readings(name), self._items(name)
                self.columns[name] = ColumnType(name, own, name in self._keys, items)
            self.columns[name].observe(cells.combine_chunks())
        if len(self.columns) > limits.COLUMNS:
            raise InputError(f"it has more than the limit of {limits.COLUMNS:,} columns.")
        feather.write_feather(rows, self._path(self._chunks), compression="lz4")
        self._chunks += 1
        self.rows += len(rows)

    def _readings(self, name: str) -> list[readings.Reading]:
        text_format, role = self._text_format, self._roles.get(name)
        if name in self._keys:
            return readings.numbers(".")
        is_unwanted = self._wanted is not None and name not in self._wanted
        if name in text_format.text or role == "text" or is_unwanted:
            return []
        chosen = [readings.chosen_time(text_format.date_format)] if text_format.date_format else []
        if role == "time" and chosen:
            return chosen
        return readings.every_reading(text_format.decimal if self._delimiters else ".", chosen)

    def _items(self, name: str) -> ColumnType | None:
        """The type of the items, if the column may hold lists in brackets."""
        is_free = self._wanted is None and name not in self._text_format.text
        if not is_free and self._roles.get(name) not in ("ids", "vector"):
            return None
        return ColumnType(name, readings.every_reading(".") if self._readings(name) else [])

    def _refuse_idle_options(self) -> None:
        text_format = self._text_format
        shared = TextFormat(
            text_format.encoding, date_format=text_format.date_format, text=text_format.text
        )
        if (
            not self._delimiters
            and replace(text_format, columns=tuple(text_format.columns)) != shared
        ):
            raise InputError("The data is JSON, so the options for delimited files have no effect.")
        # `predict` leaves alone the columns that its model doesn't read.
        if text_format.date_format and self._wanted is None:
            chosen = readings.chosen_time(text_format.date_format)
            if not any(column.reading == chosen for column in self.columns.values()):
                raise InputError(
                    f"No column is all in the --date-format {text_format.date_format!r}. Correct "
                    "it or, for a time that is digits alone, name its column with --time."
                )

    def _drop_empty_columns(self) -> None:
        """Drops the empty columns that a trailing delimiter or a null JSON object leaves."""
        parents = {n[:end] for n in self.columns for end, mark in enumerate(n) if mark == "."}
        for name in self.columns.keys() & (self._unnamed if self._delimiters else parents):
            if self.columns[name].is_list is None:
                del self.columns[name]
            elif not self._delimiters:
                raise mixed_shapes_error(name)

    def _path(self, chunk: int) -> Path:
        return self._folder / f"{chunk}.arrow"
