"""Picks a column's type from all of its values, and then reads them as that."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.sources.readings import MISSING, Number, Reading, bracketed_lists
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.errors import InputError

# A column that is left as text gets a warning if this share of its cells could have been read.
NEARLY_ALL = 0.8
_PLAIN_INTEGER = r"^(0|[1-9]\d{0,14})$"

_WITH_UNIT = r"^(?P<before>\p{Sc}?) ?[-+]?\d[\d.,]* ?(?P<after>[\pL\p{Sc}%°/]{0,8})$"
MOST_UNITS, LEAST_AMOUNTS = 3, 3


@dataclass
class ColumnType:
    """`readings` are those that fit every value so far, with the preferred one first.

    A key is for joining on, so no two of its texts may become one value. While every text is a
    list in brackets, `items` is the type of those lists.
    """

    name: str
    readings: list[Reading]
    is_key: bool = False
    items: "ColumnType | None" = None
    is_list: bool | None = None
    has_values: bool = False
    # A value that two of the readings take differently, and the value that ended the last of them.
    disputed: str | None = None
    misfit: str | None = None
    # Whether every value is groups of three digits, and whether any has several.
    _is_triples: bool = True
    _has_groups: bool = False
    # Whether any bracketed text is more than a bare word, such as [deleted].
    has_lists: bool = False

    def observe(self, cells: pa.Array) -> None:
        if cells.null_count == len(cells):
            return
        check_sizes(self.name, cells)
        is_list = pa.types.is_list(cells.type)
        if self.is_list not in (None, is_list):
            raise mixed_shapes_error(self.name)
        self.is_list = is_list
        self._observe_lists(cells)
        if not self.readings:
            return
        cells = cells.flatten() if is_list else cells
        if self.is_key and not _all_match(cells, r"^(0|-?[1-9]\d*)$"):
            self.readings = []
            return
        texts = without_missing(cells.unique()).drop_null()
        if len(texts):
            self._is_triples = self._is_triples and _all_match(texts, r"^\d{3}([ ,]\d{3})*$")
            self._has_groups |= self._is_triples and not _all_match(texts, r"^\d+$")
            self._narrow(texts, cells)
            self.has_values = True

    def _observe_lists(self, cells: pa.Array) -> None:
        if self.items is None or self.is_list:
            self.items = None
            return
        texts = without_missing(cells.unique()).drop_null()
        if not _all_match(texts, r"^\[") or (lists := bracketed_lists(texts)).null_count:
            self.items = None
            return
        self.has_lists |= not _all_match(texts, r"^\[\pL[^,]*\]$")
        self.items.observe(lists)

    @property
    def as_lists(self) -> "ColumnType | None":
        return self.items if self.has_lists else None

    def _narrow(self, texts: pa.Array, cells: pa.Array) -> None:
        if _all_match(texts, _PLAIN_INTEGER) and (
            numbers := [reading for reading in self.readings if isinstance(reading, Number)]
        ):
            self.readings = [*numbers]
            return
        earlier = self.readings
        likely = [reading for reading in earlier if not reading.read(texts[:1]).null_count]
        read = {reading: reading.read(texts) for reading in likely}
        self.readings = [reading for reading in likely if not read[reading].null_count]
        if not self.readings:
            self._find_misfit(earlier, cells)
        for other in self.readings[1:]:
            if other.convention != self.readings[0].convention and self.disputed is None:
                first, second = (
                    read[r].cast(pa.float64(), safe=False)
                    if isinstance(r, Number)
                    else read[r].cast("timestamp[us]")
                    for r in (self.readings[0], other)
                )
                differing = texts.filter(pc.not_equal(first, second))
                self.disputed = differing[0].as_py() if len(differing) else None

    def _find_misfit(self, readings: list[Reading], cells: pa.Array) -> None:
        cells = without_missing(cells).drop_null()
        sample = cells[:: max(len(cells) // 200, 1)]
        best = min(readings, key=lambda reading: reading.read(sample).null_count)
        if self.has_values or best.read(sample).null_count <= (1 - NEARLY_ALL) * len(sample):
            misfits = cells.filter(best.read(cells).is_null())
            # Digits alone are an id that a number would spoil.
            misfits = misfits.filter(pc.invert(pc.utf8_is_digit(misfits)))
            self.misfit = misfits[0].as_py() if len(misfits) else None
        else:
            self.misfit = _number_as_text(sample)

    @property
    def may_be_lists(self) -> bool:
        return isinstance(self.reading, Number) and self._is_triples and self._has_groups

    @property
    def conventions(self) -> set[str | None]:
        return {reading.convention for reading in self.readings} if self.has_values else set()

    def settle(
        self, known: Container[str | None], prefers_point: bool, expects_commas: bool
    ) -> None:
        """Picks among ambiguous readings, by the conventions `known` from other columns."""
        if prefers_point and "." in (self.disputed or "") and "," in self.conventions:
            known = {"."}
        if len(self.conventions) > 1 and self.disputed is not None:
            if len(left := [each for each in self.conventions if each in known]) != 1:
                fix = "--date-format, such as '%d/%m/%Y' or '%m/%d/%Y %H:%M'"
                fix = "--decimal . or --decimal ," if "," in self.conventions else fix
                raise InputError(
                    f"{self.name!r} holds values such as {self.disputed!r}, which can be read in "
                    f"two ways. Add {fix}. To keep them as they are, add --text {self.name}."
                )
            self.readings = [reading for reading in self.readings if reading.convention in left]
        if self.conventions == {","} and not expects_commas:
            raise InputError(
                f"{self.name!r} holds numbers with a decimal comma, or lists of two. Add "
                f"--decimal , for numbers, or --text {self.name} for lists."
            )

    @property
    def reading(self) -> Reading | None:
        return self.readings[0] if self.readings and self.has_values else None

    @property
    def dtype(self) -> pa.DataType:
        if self.as_lists:
            return self.as_lists.dtype
        if self.is_list is None:
            return pa.null()
        dtype = self.reading.dtype if self.reading else pa.string()
        return pa.list_(dtype) if self.is_list else dtype

    def read(self, cells: pa.Array) -> pa.Array:
        if cells.null_count == len(cells):
            return pa.nulls(len(cells), self.dtype)
        if self.as_lists:
            coded = cells.dictionary_encode()
            return self.as_lists.read(bracketed_lists(coded.dictionary)).take(coded.indices)
        if self.reading is None:
            return cells.cast(self.dtype)
        coded = (cells.values if self.is_list else cells).dictionary_encode()
        values = self.reading.read(without_missing(coded.dictionary)).take(coded.indices)
        if self.is_list:
            return pa.ListArray.from_arrays(cells.offsets, values, mask=cells.is_null())
        return values

    def read_all(self, cells: pa.Array) -> pa.Array:
        """Reads a Parquet column's texts, and refuses any that don't fit."""
        values = self.read(cells := as_cells(cells))
        if lists := self.as_lists:
            texts = without_missing(cells.filter(values.is_valid()))
            lists.read_items(bracketed_lists(texts).flatten())
        self._refuse(without_missing(cells).filter(values.is_null()).drop_null())
        return values

    def read_items(self, items: pa.Array) -> None:
        if self.reading:
            items = without_missing(items).drop_null()
            self._refuse(items.filter(self.reading.read(items).is_null()))

    def _refuse(self, misfits: pa.Array) -> None:
        if len(misfits):
            raise InputError(
                f"column {self.name!r} is text that is read as {self.dtype}, and it holds "
                f"{misfits[0].as_py()[:80]!r}. Correct that value."
            )


def proven_conventions(columns: Iterable[ColumnType]) -> set[str | None]:
    """Those that some column can only be read by."""
    return {own for c in columns if len(c.conventions) == 1 for own in c.conventions}


def as_cells(texts: pa.Array) -> pa.Array:
    """Texts lose the white space around them, and empty ones are null."""
    texts = pc.utf8_trim_whitespace(texts.cast(pa.string()))
    return pc.if_else(pc.equal(pc.binary_length(texts), 0), None, texts)


def mixed_shapes_error(column: str) -> InputError:
    return InputError(
        f"{column!r} holds lists or objects in some rows and single values in others. Write it "
        "one way."
    )


def _number_as_text(texts: pa.Array) -> str | None:
    """One of the texts, if nearly all are numbers with a unit, or in other digits."""
    plain = pc.utf8_normalize(texts, "NFKC")
    found = pc.extract_regex(plain, _WITH_UNIT)
    if found.null_count > (1 - NEARLY_ALL) * len(texts) or len(plain.unique()) < LEAST_AMOUNTS:
        return None
    units = pc.binary_join_element_wise(*found.drop_null().flatten(), "").unique()
    is_odd = pc.and_(found.is_valid(), pc.invert(pc.match_substring_regex(texts, r"^[-+\d.,]+$")))
    odd = texts.filter(is_odd)
    return str(odd[0]) if len(odd) and len(units) <= MOST_UNITS else None


def without_missing(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.ascii_lower(texts), pa.array(MISSING)), None, texts)


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py())
