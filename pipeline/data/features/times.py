"""A column as times."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.sources.schema import family
from crossfuse.pipeline.errors import InputError

# Unix times from 1973 to 2286 don't overlap in seconds, milliseconds, microseconds and nanoseconds.
EARLIEST, LATEST = 1e8, 1e10
_UTC, _NAIVE = pa.timestamp("us", "UTC"), pa.timestamp("us")


def as_timestamps(column: str, values: pa.Array) -> pa.Array:
    """Parses timestamps, dates, ISO 8601 text or Unix times. Zoned times are given in UTC."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    match family(values.type):
        case "integer" | "float":
            return _of_unix_times(column, as_floats(column, values))
        case "text":
            return _of_texts(column, values)
    return values.cast(_NAIVE, safe=False)


def time_order(column: str, values: pa.Array) -> np.ndarray:
    """Numbers that sort as the times do, with NaN for null. Nights store these, so keep the units.

    Times become microseconds. Numbers stay as they are, since a day's number or a counter will do.
    """
    if family(values.type) == "text":
        values = _without_empty(values.cast(pa.large_string()))
    if family(values.type) in ("integer", "float", "text"):
        with suppress(InputError):
            return as_floats(column, values)
    return as_floats(column, as_timestamps(column, values).cast(pa.int64()))


def as_days(column: str, values: pa.Array) -> np.ndarray:
    """Days since 1970, with NaN for null. It also reads a date such as 20260131."""
    with suppress(InputError, pa.ArrowInvalid):
        if family(values.type) in ("integer", "text"):
            digits = values.cast(pa.large_string())
            if pc.all(pc.match_substring_regex(digits, r"^(19|20)\d{6}$")).as_py():
                values = pc.strptime(digits, "%Y%m%d", "s")
    return as_floats(column, as_timestamps(column, values).cast(pa.int64())) / 86_400e6


def unix_seconds(numbers: np.ndarray) -> np.ndarray:
    """NaN where a number is no Unix time in any unit."""
    with np.errstate(divide="ignore", invalid="ignore"):
        seconds = numbers / 1000.0 ** np.clip(np.log10(numbers / EARLIEST) // 3, 0, 3)
    return np.where((seconds >= EARLIEST) & (seconds < LATEST), seconds, np.nan)


def are_compact_times(values: pa.Array) -> bool:
    """Whether all the integers read as dates like 2026013114, which is also a Unix time."""
    if not pa.types.is_integer(values.type):
        return False
    pattern = r"^20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])([0-5]\d){0,2}$"
    return bool(pc.all(pc.match_substring_regex(values.cast(pa.string()), pattern)).as_py())


def _of_unix_times(column: str, numbers: np.ndarray) -> pa.Array:
    seconds = unix_seconds(numbers)
    if len(others := numbers[np.isnan(seconds) & ~np.isnan(numbers) & (numbers != 0)]):
        raise InputError(
            f"column {column!r} holds {others[0]:.15g}, which is no Unix time. Store it as a "
            "timestamp: `convert` takes --time with --date-format."
        )
    # Zero is how many systems say that there is no time.
    whole = np.nan_to_num(seconds).astype(np.int64)
    return pa.array(whole, pa.timestamp("s"), mask=np.isnan(seconds)).cast(_NAIVE)


def _of_texts(column: str, values: pa.Array) -> pa.Array:
    with suppress(pa.ArrowException):
        return values.cast(_NAIVE)
    try:
        texts = values.cast(pa.large_string())
        if pc.all(pc.utf8_is_digit(texts := _without_empty(texts))).as_py():
            return as_timestamps(column, texts.cast(pa.int64()))
        for dtype in (_NAIVE, _UTC):
            with suppress(pa.ArrowInvalid):
                return texts.cast(dtype).cast(_NAIVE)
        # Arrow reads neither a mix of times with and without zones, nor nanoseconds as these.
        texts = pc.replace_substring_regex(texts, r"^(.{10})$", r"\1T00")
        texts = pc.replace_substring_regex(texts, r"^(.{11}[\d:]+(\.\d*)?)$", r"\1Z")
        texts = pc.replace_substring_regex(texts, r"(\.\d{1,6})\d*|\.", r"\1")
        return texts.cast(_UTC).cast(_NAIVE)
    except pa.ArrowInvalid as error:
        found = str(error).partition("'")[2].partition("'")[0][:40].removesuffix("T00Z")
        raise InputError(
            f"column {column!r} holds {found!r}, and needs times such as 2026-01-31T14:05:00Z."
        ) from None


def _without_empty(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)
