"""`crossfuse convert`"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import available_timezones

from crossfuse.pipeline.convert.conversion import Layout, convert_files
from crossfuse.pipeline.convert.parts import MARKER
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.sources.listing import find_files
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.storage.locations import Folder, absolute
from crossfuse.pipeline.storage.outputs import kind_of, publish, scratch_folder

_OUR_FILE = re.compile(rf"part-\d+\.parquet|{MARKER}")


@dataclass(frozen=True)
class ConvertResult:
    """`columns` has each one's type. `skipped` counts the lines that held no row, by kind."""

    output: str
    rows: int
    files: int
    days: list[str]
    columns: dict[str, str]
    skipped: dict[str, int]


def convert(
    source: str | Path,
    output: str | Path,
    *,
    time: str | None = None,
    time_zone: str = "UTC",
    text: Sequence[str] = (),
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quotes: bool = True,
    header_line: int | None = None,
    columns: Sequence[str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
    force: bool = False,
) -> ConvertResult:
    """Writes CSV, TSV or JSON Lines files as a folder of Parquet, or as one `.parquet` file.

    With `time`, it adds a folder for each day to `output`. docs/convert.md has the other options.
    """
    text_format = TextFormat(
        encoding, delimiter, quotes, header_line, columns, decimal, date_format, text
    )
    layout = Layout(str(output).lower().endswith(".parquet") and not time, time, time_zone)
    if time_zone != "UTC" and time_zone not in (zones := available_timezones()):
        raise InputError(f"There is no time zone {time_zone!r}.{did_you_mean(time_zone, zones)}")
    if time_zone != "UTC" and not time:
        raise InputError("--time-zone has no effect without --time. Remove it.")
    paths, target = find_files(source), absolute(str(output))
    if any(f"{path}/".startswith(f"{target}/") for path in paths):
        raise InputError(f"{output} is or holds the input. Choose another place for the output.")
    if not time:
        _check_free(target, layout.is_one_file, force)
    elif kind_of(target) == "file":
        raise InputError(f"{output} is a file, and the days need a folder. Choose another.")
    with scratch_folder(f"{target}/day" if time else target) as made:
        done = convert_files(paths, made, text_format, layout, {time: "time"} if time else {})
        days = sorted(done.files) if time else []
        for day in days:
            _check_free(f"{target}/{day}", False, force)
        for day in days:
            publish(made / day, f"{target}/{day}")
        if not time:
            publish(next(made.iterdir()) if layout.is_one_file else made, target)
    return ConvertResult(
        str(output),
        done.rows,
        sum(done.files.values()),
        [day.partition("=")[2] for day in days],
        {field.name: str(field.type) for field in done.schema},
        done.skipped,
    )


def _check_free(target: str, is_file: bool, force: bool) -> None:
    if (found := kind_of(target)) is None:
        return
    is_ours = found == "file" if is_file else found == "folder"
    if not is_ours or not (is_file or all(map(_OUR_FILE.fullmatch, Folder(target).names()))):
        raise InputError(f"{target} exists, and is not as `convert` writes it. Choose another.")
    if not force:
        raise InputError(f"{target} exists. Choose another, or add --force to replace it.")
