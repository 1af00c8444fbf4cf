"""Reads text files into a spool, and writes it out as Parquet."""

import tempfile
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from crossfuse.pipeline.convert.parts import Parts, by_day
from crossfuse.pipeline.convert.source import Source
from crossfuse.pipeline.convert.spool import Spool
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.features.roles import Role
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.reports.meter import meter
from crossfuse.pipeline.storage.locations import locate, store_errors


@dataclass(frozen=True)
class Layout:
    """With `time`, the rows go into a folder for each day in `zone`."""

    is_one_file: bool = False
    time: str | None = None
    zone: str = "UTC"
    # The others are kept as text, so that nothing in them needs settling.
    wanted: Container[str] | None = None
    # Of those others, these become integers if that changes no character.
    keys: Container[str] = ()
    keeps_blank_rows: bool = False


@dataclass(frozen=True)
class Converted:
    """`files` counts those in each folder."""

    rows: int
    schema: pa.Schema
    files: dict[str, int]
    skipped: dict[str, int]


def convert_files(
    paths: Sequence[str],
    into: Path,
    text_format: TextFormat,
    layout: Layout,
    roles: Mapping[str, Role],
) -> Converted:
    with tempfile.TemporaryDirectory(dir=into, prefix=".") as folder:
        spool = Spool(
            Path(folder), text_format, roles, layout.wanted, layout.keys, layout.keeps_blank_rows
        )
        sizes = [*map(_size, paths)]
        with meter("Reading", sum(sizes)) as reach:
            done = 0
            for path, size in zip(paths, sizes, strict=True):
                for position in spool.add(Source(path, text_format.encoding)):
                    reach(done + position)
                    _check_time(spool, layout.time)
                done += size
        if not spool.rows:
            others = " and the others" if len(paths) > 1 else ""
            raise InputError(f"{paths[0]}{others}: no rows were found.")
        schema, written = spool.schema(), 0
        parts = Parts(into, schema, layout.is_one_file)
        with meter("Writing", spool.rows) as reach:
            for rows in filter(len, spool.typed_rows()):
                for name, own in (
                    by_day(rows, layout.time, layout.zone) if layout.time else [("", rows)]
                ):
                    parts.write(name, own)
                reach(written := written + len(rows))
        parts.finish()
    return Converted(spool.rows, schema, dict(parts.files), spool.skipped)


def _check_time(spool: Spool, column: str | None) -> None:
    """Checks the --time column while the rows are read, so that a mistake shows early."""
    if column is not None and column not in spool.columns:
        raise InputError(f"--time: no column {column!r}.{did_you_mean(column, spool.columns)}")
    if column is not None and not (found := spool.columns[column]).readings:
        example = f", such as {found.misfit!r}" if found.misfit else ""
        raise InputError(
            f"--time: {column!r} holds values that are no times{example}. Correct them, or give "
            "their --date-format, such as '%y%m%d%H'."
        )


def _size(path: str) -> int:
    filesystem, inner = locate(path)
    with store_errors(path):
        return int(filesystem.get_file_info(inner).size or 0)
