"""The ways in which texts can be read as booleans, numbers or times."""

from collections.abc import Sequence
from dataclasses import dataclass

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.sources.sql import evaluated
from crossfuse.pipeline.errors import InputError

# These mean null among numbers or times. Among other texts they are themselves.
MISSING = ["", "na", "n/a", "nan", "nat", "null", "none", "\\n", "?", "-"]
MISSING += ["#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
NAIVE, ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_SPACES = " '\u00a0\u202f\u2019"
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_DATE_FORMATS = {
    None: ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d-%b-%y"]
    + [f for m in ("%b", "%B") for f in (f"%d {m} %Y", f"%d-{m}-%Y", f"{m} %d, %Y")],
    "day first": ["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y"],
    "month first": ["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"],
    "year first": ["%y/%m/%d"],
}


@dataclass(frozen=True)
class Reading:
    """One way to parse a column. `convention`, such as `day first`, tells it from its rivals."""

    dtype: pa.DataType
    convention: str | None

    def read(self, texts: pa.Array) -> pa.Array:
        """Null wherever a text doesn't fit."""
        raise NotImplementedError


class Boolean(Reading):
    def read(self, texts: pa.Array) -> pa.Array:
        return pc.index_in(pc.utf8_lower(texts), pa.array(["false", "true"])).cast(pa.bool_())


@dataclass(frozen=True)
class Number(Reading):
    """`convention` is the decimal mark. A leading zero, or digits that would round, make an id."""

    allows_leading_zeros: bool = False

    def read(self, texts: pa.Array) -> pa.Array:
        groups = _SPACES + ("," if self.convention == "." else ".")
        plain = r"\d+" if self.allows_leading_zeros else r"0|[1-9]\d*"
        whole = rf"({plain}|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)"
        pattern = rf"-?{whole}"
        if pa.types.is_floating(self.dtype):
            digits = rf"({whole}([{self.convention}]\d*)?|[{self.convention}]\d+)"
            pattern = rf"-?({digits}([eE]([-+]\d{{1,3}}|\d\d?))?|(?i:inf|infinity))"
        # A database's decimal type writes long ids so. No double is printed with as many digits.
        if (pc.max(pc.binary_length(texts)).as_py() or 0) > 18:
            long_id = rf"^(-?\d{{17,}})[{self.convention}]0+$"
            texts = pc.replace_substring_regex(texts, long_id, r"\1")
        texts = _matching(texts, pattern)
        if pc.any(pc.match_substring_regex(texts, f"[{groups},]")).as_py():
            ungrouped = pc.replace_substring_regex(texts, f"[{groups}]", "")
            texts = pc.replace_substring(ungrouped, ",", ".")
        if pa.types.is_floating(self.dtype):
            is_too_long = pc.match_substring_regex(texts, r"^-?\d{16,}$")
            return pc.if_else(is_too_long, None, texts).cast(self.dtype)
        try:
            return texts.cast(self.dtype)
        except pa.ArrowInvalid:
            return pa.nulls(len(texts), self.dtype)


class IsoTime(Reading):
    def read(self, texts: pa.Array) -> pa.Array:
        zone = r"( ?(Z|UTC|[-+]\d\d(:?\d\d)?))" if self.dtype == ZONED else ""
        texts = _matching(texts, _ISO + zone if zone else rf"{_ISO}|\d{{4}}-\d\d-\d\d")
        # DuckDB reads a zone only after seconds, and with no space before it.
        texts = pc.replace_substring_regex(texts, r"^(.{16})( ?[ZU+-])", r"\1:00\2")
        texts = pc.replace_substring_regex(texts, r"(:\d\d(\.\d+)?) (Z|[-+])", r"\1\3")
        return _query("try_cast(text as timestamptz)", texts).cast(self.dtype)


@dataclass(frozen=True)
class Time(Reading):
    formats: tuple[str, ...]
    # A quick test, which spares most columns the query.
    pattern: str = r"(\d{1,4}[-/. ]|\pL+ \d).{3,32}"

    def read(self, texts: pa.Array) -> pa.Array:
        listed = ", ".join("'" + each.replace("'", "''") + "'" for each in self.formats)
        try:
            times = _query(f"try_strptime(text, [{listed}])", _matching(texts, self.pattern))
        except duckdb.Error as error:
            raise InputError(f"--date-format can't be used: {error}") from None
        # %Y would take 24 for a year.
        return pc.if_else(pc.less(pc.year(times), 1000), None, times).cast(self.dtype)


def numbers(decimal: str | None) -> list[Reading]:
    """The readings as numbers, the narrowest type first."""
    dtypes = pa.int64(), pa.uint64(), pa.float64()
    return [Number(dtype, mark) for dtype in dtypes for mark in decimal or ".,"]


def every_reading(decimal: str | None = None, chosen: Sequence[Reading] = ()) -> list[Reading]:
    """In order of preference. A `chosen` time replaces those that could be taken for each other."""
    others = [each for each in times() if not (chosen and each.convention)]
    return [Boolean(pa.bool_(), None), *numbers(decimal), *chosen, *others]


def bracketed_lists(texts: pa.Array) -> pa.Array:
    """Lists as JSON, Python or NumPy print them. Null wherever a text is none."""
    texts = _matching(texts, r"\[[^\[\]]*\]|\[\s*['\"](?s:.*)['\"]\s*\]")
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), pa.list_(pa.string()))
    # NumPy has spaces in the commas' place.
    spaced = pc.replace_substring_regex(texts, r"([\d.fn])\s+([-+\d.in])", r"\1,\2")
    spaced = pc.replace_substring_regex(spaced, r"([\d.fn])\s+([-+\d.in])", r"\1,\2")
    are_numbers = pc.match_substring_regex(texts, r"^\[[-+\d.e\snaif]*\]$")
    texts = pc.replace_substring_regex(pc.if_else(are_numbers, spaced, texts), r"'\s+'", "','")
    return _query("try_cast(text as varchar[])", texts).cast(pa.list_(pa.string()))


def chosen_time(date_format: str) -> Reading:
    has_clock = any(part in date_format for part in ("%H", "%I", "%T"))
    dtype = ZONED if "%z" in date_format else NAIVE if has_clock else pa.date32()
    return Time(dtype, None, (date_format,), ".*")


def times() -> list[Reading]:
    formats = [(convention, each) for convention, own in _DATE_FORMATS.items() for each in own]
    return [
        *(Time(pa.date32(), convention, (each,)) for convention, each in formats),
        IsoTime(NAIVE, None),
        IsoTime(ZONED, None),
        *(Time(NAIVE, h, (each, *(f"{each} {clock}" for clock in _CLOCKS))) for h, each in formats),
    ]


def _matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, f"^({pattern})$"), texts, None)


def _query(expression: str, texts: pa.Array) -> pa.Array:
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), NAIVE)
    return evaluated(expression, pa.table({"text": texts}))
