"""Finds how a delimited file is written, and where its rows start, from its first lines."""

import csv
import io
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import duckdb

from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.sources.readings import MISSING
from crossfuse.pipeline.data.sources.sql import database
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system import limits

HEAD_ROWS = 1000
CRITEO_COLUMNS = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
# Its test set has no label.
_CRITEO_ROW = re.compile(r"([01] )?((-?\d+)? ){13}(([0-9a-f]{8})? ){25}([0-9a-f]{8})?")
_NUMBER_OR_TIME = re.compile(r"-?[\d.,]*\d|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?")


@dataclass(frozen=True)
class Dialect:
    """The rows start after `skipped_lines`, which are any `title` lines and the header."""

    delimiter: str
    quote: str
    escape: str
    names: list[str]
    skipped_lines: int = 0
    title: tuple[str, ...] = ()


def find_dialect(head: str, text_format: TextFormat) -> Dialect:
    marks = delimiter, quote, escape = _sniff(head, text_format)
    csv.field_size_limit(2 * limits.LINE_BYTES)
    reader = csv.reader(
        io.StringIO(head),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        escapechar=escape if escape != quote else None,
        skipinitialspace=delimiter != " ",
    )
    # By the number of the line on which each ends.
    rows: dict[int, list[str]] = {}
    for row in islice(reader, HEAD_ROWS):
        if any(cells := [cell.strip() for cell in row]):
            rows[reader.line_num] = cells
    if not rows:
        raise InputError("it has no values.")
    first = next(iter(rows.values()))
    if text_format.columns:
        return Dialect(*marks, [*text_format.columns])
    if not text_format.header_line and _CRITEO_ROW.fullmatch(" ".join(first)):
        return Dialect(*marks, CRITEO_COLUMNS[-len(first) :])
    line = text_format.header_line or _header_line(rows)
    if line not in rows:
        raise InputError(f"line {line} is no header. Correct --header-line.")
    title = tuple(delimiter.join(filter(None, cells)) for n, cells in rows.items() if n < line)
    return Dialect(*marks, rows[line], line, title)


def _sniff(head: str, text_format: TextFormat) -> tuple[str, str, str]:
    """The delimiter, the quote and its escape."""
    found = [(text_format.delimiter or ",", '"', '"', 1)]
    chosen = {"delim": text_format.delimiter} if text_format.delimiter else {}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file, database() as connection:
        file.write(head)
        file.flush()
        # With one faulty row, the strict guess is a single column. A title misleads the other.
        for is_lenient in (False, True):
            options = chosen | {"ignore_errors": is_lenient, "comment": ""}
            query = (
                "select Delimiter, Quote, Escape, len(Columns) from sniff_csv($path, "
                f"{', '.join(f'{name} = ${name}' for name in options)})"
            )
            try:
                found = connection.execute(query, options | {"path": file.name}).fetchall()
            except duckdb.Error:
                continue
            if found[0][3] > 1:
                break
    delimiter, quote, escape, _ = found[0]
    # Tab-separated files often leave a quote as it is. Elsewhere a stray one is a fault.
    if not text_format.quotes or (delimiter == "\t" and quote != '"' and '"' in head):
        return delimiter, "", ""
    return delimiter, '"', "\\" if escape == "\\" else '"'


def _header_line(rows: dict[int, list[str]]) -> int:
    """A title fills few of the columns. A header fills most, and is unlike the rows below."""
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    filled = {line: sum(map(bool, cells)) for line, cells in rows.items() if len(cells) == width}
    least = max(filled.values()) / 2
    line = next(n for n, cells in rows.items() if sum(map(bool, cells)) > least)
    header = rows[line]
    body = [cells for n, cells in rows.items() if n > line and cells != header]
    columns = list(zip(header, *(cells for cells in body if len(cells) == width), strict=False))
    numeric = [name for name, *cells in columns if not any(map(_is_word, cells))]
    numbers = sum(bool(_NUMBER_OR_TIME.fullmatch(name)) for name in numeric)
    repeats = sum(bool(name) and name in cells for name, *cells in columns)
    if 2 * numbers > len(numeric) or 2 * repeats >= width:
        raise InputError(
            f"line {line} looks like values, not a header. Name the columns with --columns A,B,C "
            f"or, if it is the header, add --header-line {line}."
        )
    below = [cells for _, _, *cells in columns] if len(columns[0]) > 3 else []
    if any(any(cells) and not any(map(_is_word, cells)) for cells in below) and all(
        _is_word(column[1]) for column in columns
    ):
        raise InputError(
            f"line {line} and the next both look like headers. Say which with --header-line N."
        )
    return line


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and not _NUMBER_OR_TIME.fullmatch(cell)
