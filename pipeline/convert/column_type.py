"""Picks a column's type from all of its values, and then reads them as that."""

from collections.abc import Container
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.convert.json_lines import mixed_shapes_error
from crossfuse.pipeline.convert.readings import MISSING, Number, Reading
from crossfuse.pipeline.data.sources.sizes import check_sizes
from crossfuse.pipeline.errors import InputError

# A column that is left as text gets a warning if this share of its cells could have been read.
NEARLY_ALL = 0.8
_PLAIN_INTEGER = r"^(0|[1-9]\d{0,14})$"


@dataclass
class ColumnType:
    """`readings` are those that fit every value so far, with the preferred one first.

    A key is for joining on, so no two of its texts may become one value.
    """

    name: str
    readings: list[Reading]
    is_key: bool = False
    is_list: bool | None = None
    has_values: bool = False
    # A value that two of the readings take differently, and the value that ended the last of them.
    disputed: str | None = None
    misfit: str | None = None
    # Whether every value is groups of three digits, and whether any has several.
    _is_triples: bool = True
    _has_groups: bool = False

    def observe(self, cells: pa.Array) -> None:
        if cells.null_count == len(cells):
            return
        check_sizes(self.name, cells)
        is_list = pa.types.is_list(cells.type)
        if self.is_list not in (None, is_list):
            raise mixed_shapes_error(self.name)
        self.is_list = is_list
        if not self.readings:
            return
        cells = cells.flatten() if is_list else cells
        if self.is_key and not _all_match(cells, r"^(0|-?[1-9]\d*)$"):
            self.readings = []
            return
        texts = _without_missing(cells.unique()).drop_null()
        if len(texts):
            self._is_triples = self._is_triples and _all_match(texts, r"^\d{3}([ ,]\d{3})*$")
            self._has_groups |= self._is_triples and not _all_match(texts, r"^\d+$")
            self._narrow(texts, cells)
            self.has_values = True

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
        cells = _without_missing(cells).drop_null()
        sample = cells[:: max(len(cells) // 200, 1)]
        best = min(readings, key=lambda reading: reading.read(sample).null_count)
        if self.has_values or best.read(sample).null_count <= (1 - NEARLY_ALL) * len(sample):
            misfits = cells.filter(best.read(cells).is_null())
            # Digits alone are an id that a number would spoil.
            misfits = misfits.filter(pc.invert(pc.utf8_is_digit(misfits)))
            self.misfit = misfits[0].as_py() if len(misfits) else None

    @property
    def may_be_lists(self) -> bool:
        return isinstance(self.reading, Number) and self._is_triples and self._has_groups

    @property
    def conventions(self) -> set[str | None]:
        return {reading.convention for reading in self.readings} if self.has_values else set()

    def settle(self, known: Container[str | None]) -> None:
        """Picks among ambiguous readings, by the conventions `known` from other columns."""
        if len(self.conventions) < 2 or self.disputed is None:
            return
        if len(left := [convention for convention in self.conventions if convention in known]) != 1:
            fix = "--date-format, such as '%d/%m/%Y' or '%m/%d/%Y %H:%M'"
            fix = "--decimal . or --decimal ," if "," in self.conventions else fix
            raise InputError(
                f"{self.name!r} holds values such as {self.disputed!r}, which can be read in two "
                f"ways. Add {fix}. To keep them as they are, add --text {self.name}."
            )
        self.readings = [reading for reading in self.readings if reading.convention in left]

    @property
    def reading(self) -> Reading | None:
        return self.readings[0] if self.readings and self.has_values else None

    @property
    def dtype(self) -> pa.DataType:
        if self.is_list is None:
            return pa.null()
        dtype = self.reading.dtype if self.reading else pa.string()
        return pa.list_(dtype) if self.is_list else dtype

    def read(self, cells: pa.Array) -> pa.Array:
        if cells.null_count == len(cells):
            return pa.nulls(len(cells), self.dtype)
        if self.reading is None:
            return cells.cast(self.dtype)
        coded = (cells.values if self.is_list else cells).dictionary_encode()
        values = self.reading.read(_without_missing(coded.dictionary)).take(coded.indices)
        if self.is_list:
            return pa.ListArray.from_arrays(cells.offsets, values, mask=cells.is_null())
        return values


def _without_missing(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.ascii_lower(texts), pa.array(MISSING)), None, texts)


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py())
