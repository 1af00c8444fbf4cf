"""The rows of a CSV or TSV file, with every cell as text."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import chain

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.convert.dialect import Dialect
from crossfuse.pipeline.data.sources.column_type import as_cells
from crossfuse.pipeline.data.sources.sql import database
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system import limits

CHUNK_BYTES = 16 << 20


def delimited_rows(
    head: str, rest: Iterable[str], dialect: Dialect
) -> Generator[pa.Table, None, None]:
    """Cells lose the white space around them, and empty ones are null."""
    names = _distinct(dialect.names)
    body = head.split("\n", dialect.skipped_lines)[dialect.skipped_lines :]
    row_bytes = len(head) / (head.count("\n") + 1) + 4 * len(names)
    # Empty lines stand in for the header, so that an error gives the file's own line number.
    with _piped(chain(["\n" * dialect.skipped_lines], body, rest)) as pipe, database() as parser:
        try:
            rows = parser.read_csv(
                pipe,
                auto_detect=False,
                header=False,
                delimiter=dialect.delimiter,
                quotechar=dialect.quote,
                escapechar=dialect.escape,
                columns={f"c{place}": "VARCHAR" for place in range(len(names))},
                max_line_size=limits.LINE_BYTES,
                buffer_size=limits.LINE_BYTES,
            )
            for chunk in rows.to_arrow_reader(int(CHUNK_BYTES / row_bytes) + 1):
                yield pa.table([as_cells(column) for column in chunk.columns], names)
        except (duckdb.Error, OSError) as error:
            raise InputError(_cause(str(error), dialect)) from None


def holds_no_data(rows: pa.Table, header: list[str]) -> pa.ChunkedArray:
    """Marks the rows of bare delimiters or dashes, and the headers of files that were joined."""
    is_blank = reduce(pc.and_, (pc.equal(cells, "-").fill_null(True) for cells in rows.columns))
    named = (pc.equal(cells, name) for cells, name in zip(rows, header, strict=True) if name)
    return pc.or_(is_blank, reduce(pc.and_, named).fill_null(False))


def swallowed_rows(rows: pa.Table) -> str | None:
    """A quoted cell that holds whole rows, as two stray quotes would make, if there is one."""
    for column in rows.columns:
        for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
            if cell.count("\t") == cell.count("\n") * (rows.num_columns - 1):
                return str(cell)
    return None


def unnamed(place: int) -> str:
    return f"unnamed_{place + 1}"


def _distinct(header: list[str]) -> list[str]:
    if len(header) > limits.COLUMNS:
        raise InputError(f"it has {len(header):,} columns, and the limit is {limits.COLUMNS:,}.")
    names: dict[str, None] = {}
    for place, name in enumerate(header):
        if (name := name or unnamed(place)) in names:
            raise InputError(
                f"two columns are called {name!r}. Rename one or, if the header is on another "
                "line, add --header-line N."
            )
        names[name] = None
    return [*names]


@contextmanager
def _piped(blocks: Iterable[str]) -> Iterator[str]:
    """A path from which DuckDB reads the blocks. By itself it knows few encodings and codecs."""
    outlet, inlet = os.pipe()

    def pour() -> None:
        with suppress(BrokenPipeError), os.fdopen(inlet, "wb") as pipe:
            for block in blocks:
                # DuckDB skips an empty line, but takes one of spaces for a short row.
                pipe.write(re.sub(r"\n +(?=\n|$)", "\n", "\n" + block)[1:].encode())

    with ThreadPoolExecutor(1) as pool:
        poured = pool.submit(pour)
        try:
            yield f"/dev/fd/{outlet}"
        finally:
            os.close(outlet)
            # A file that breaks off looks to DuckDB as if it had ended.
            poured.result()


def _cause(message: str, dialect: Dialect) -> str:
    line = re.search(r"on Line: (\d+)\nOriginal Line: \n*(.{0,80})", message)
    where = f"line {int(line[1]):,} ({line[2]!r})" if line else "a line"
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        amount = "fewer" if int(counts[2]) < int(counts[1]) else "more"
        return (
            f"{where} has {amount} than the {counts[1]} columns, split at {dialect.delimiter!r}. "
            "Correct the line, or set --delimiter or --header-line."
        )
    if "unterminated quote" in message:
        return (
            f"{where} has a quote that doesn't close its cell. Correct the line or, if quotes are "
            "plain text in this file, add --no-quotes."
        )
    if "Maximum line size" in message:
        return f"{where} is over the limit of 16 MB. A quote may never be closed."
    return f"{where} can't be read: {message.splitlines()[0]}"
