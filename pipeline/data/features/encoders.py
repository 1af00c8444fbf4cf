"""Fitted encoders: raw columns to table rows and scaled numbers, in training and serving alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.models.options import RowShape
from crossfuse.pipeline.data.features.derived import Columns, Derived, sources_of, with_derived
from crossfuse.pipeline.data.features.ids import Keys, canonical_ids, distinct_ids, id_keys
from crossfuse.pipeline.data.features.key_index import KeyIndex, find_sorted
from crossfuse.pipeline.data.features.kinds import FieldKind
from crossfuse.pipeline.data.features.lists import list_items
from crossfuse.pipeline.data.features.nulls import from_one, present
from crossfuse.pipeline.data.features.numbers import as_floats, comparable, signed_log
from crossfuse.pipeline.data.features.roles import Role
from crossfuse.pipeline.data.features.shape import row_shape
from crossfuse.pipeline.data.features.spellings import respelled
from crossfuse.pipeline.data.sources.schema import family

# Every table starts with these two rows.
UNSEEN_ROW, NULL_ROW, RESERVED_ROWS = 0, 1, 2
# In standard deviations. One wild value must not overflow the cross network's polynomial.
SCALED_LIMIT = 10.0
LISTED_COUNTS = 4096
_COUNTS = np.append(np.nan, np.arange(LISTED_COUNTS))
# Up to this many rows, the time goes on the calls and not on the rows.
FEW_ROWS = 256


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """Maps a column to rows of its embedding table."""

    column: str
    kind: FieldKind
    # Expected lookups of table row r for each training row: `frequencies[r % len(frequencies)]`.
    frequencies: NDArray[np.float32]

    @property
    def table_rows(self) -> int:
        raise NotImplementedError

    def lookup(self, values: pa.Array) -> NDArray[np.int32]:
        raise NotImplementedError

    def encode(self, values: pa.Array) -> pa.Array:
        if self.kind != "ids":
            return pa.array(self.lookup(values))
        items, lengths = list_items(values)
        # A null or empty list looks up the null row once, so that having nothing can be learnt.
        padded_lengths = np.maximum(lengths, 1)
        rows = np.full(padded_lengths.sum(), NULL_ROW, np.int32)
        rows[np.repeat(lengths > 0, padded_lengths)] = self.lookup(items)
        return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(padded_lengths)), rows)


@dataclass(frozen=True, eq=False)
class IdEncoder(TableEncoder):
    def lookup(self, values: pa.Array) -> NDArray[np.int32]:
        is_coded_text = pa.types.is_dictionary(values.type) and _is_text(values.dictionary)
        if is_coded_text and len(values.dictionary) < len(values):
            rows = np.append(np.int32(NULL_ROW), self._rows_of_text(values.dictionary))
            return rows.take(from_one(values.indices), mode="clip")
        if _is_text(values):
            # Finding the distinct strings would take longer than hashing them all.
            return self._rows_of_text(values)
        ids, places = distinct_ids(self.column, values)
        return self._rows_of_text(ids).take(places)

    def _rows_of_text(self, ids: pa.Array) -> NDArray[np.int32]:
        rows = self.rows_of(id_keys(ids.cast(pa.large_binary()))).astype(np.int32)
        if ids.null_count:
            np.putmask(rows, ids.is_null().to_numpy(zero_copy_only=False), NULL_ROW)
        return rows

    def rows_of(self, keys: Keys) -> NDArray[np.int64]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class VocabularyEncoder(IdEncoder):
    """A row for each known id, in the order of their keys. Other ids share the unseen row."""

    keys: Keys

    @property
    def table_rows(self) -> int:
        return RESERVED_ROWS + len(self.keys)

    def rows_of(self, keys: Keys) -> NDArray[np.int64]:
        places, known = self._index.find(keys)
        # The unseen row is 0, and a product is faster than a choice.
        return (RESERVED_ROWS + places) * known

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys)


@dataclass(frozen=True, eq=False)
class HashEncoder(IdEncoder):
    size: int

    @property
    def table_rows(self) -> int:
        return self.size

    def rows_of(self, keys: Keys) -> NDArray[np.int64]:
        # numpy vectorises division by one number, but not the remainder.
        size = np.uint64(self.size - RESERVED_ROWS)
        return RESERVED_ROWS + (keys - keys // size * size).view(np.int64)


@dataclass(frozen=True, eq=False)
class SharedEncoder(IdEncoder):
    """Looks ids up in another column's table. That column's frequencies count both."""

    owner: IdEncoder

    @property
    def table_rows(self) -> int:
        return self.owner.table_rows

    def rows_of(self, keys: Keys) -> NDArray[np.int64]:
        return self.owner.rows_of(keys)


@dataclass(frozen=True, eq=False)
class BinsEncoder(TableEncoder):
    """A row for each common value, then a row for each quantile bin of the other values."""

    common: NDArray[np.float64]
    edges: NDArray[np.float64]

    @property
    def table_rows(self) -> int:
        return RESERVED_ROWS + len(self.common) + len(self.edges) + 1

    def lookup(self, values: pa.Array) -> NDArray[np.int32]:
        return _by_number(self.column, values, self._search, self._rows_of_counts)

    @cached_property
    def _rows_of_counts(self) -> NDArray[np.int32]:
        return self._search(_COUNTS)

    def _search(self, numbers: NDArray[np.float64]) -> NDArray[np.int32]:
        return self.rows_of(comparable(numbers))

    def rows_of(self, rounded: NDArray[np.float64]) -> NDArray[np.int32]:
        starts, rows = self._runs
        return rows.take(starts.searchsorted(rounded, "right"))

    @cached_property
    def _runs(self) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
        """Where each run of numbers with one row starts, and the row of a search's result.

        A common value is a run by itself. NaN sorts last, and so is the last run.
        """
        after = np.nextafter(self.common, np.inf)
        starts = np.unique(np.concatenate([[-np.inf], self.edges, self.common, after]))
        places, is_common = find_sorted(self.common, starts)
        bins = len(self.common) + np.searchsorted(self.edges, starts, side="right")
        rows = RESERVED_ROWS + np.where(is_common, places, bins)
        return np.append(starts, np.nan), np.array([NULL_ROW, *rows, NULL_ROW], np.int32)


@dataclass(frozen=True, eq=False)
class PiecewiseEncoder(BinsEncoder):
    """Beside its bin, a number gets a position from 0 to 1, which is linear between the knots."""

    knots: NDArray[np.float64]

    def positions(self, values: pa.Array) -> pa.Array:
        """Null becomes NaN."""
        return pa.array(_by_number(self.column, values, self._position, self._positions_of_counts))

    @cached_property
    def _positions_of_counts(self) -> NDArray[np.float32]:
        return self._position(_COUNTS)

    def _position(self, numbers: NDArray[np.float64]) -> NDArray[np.float32]:
        return self.positions_of(comparable(numbers))

    def positions_of(self, rounded: NDArray[np.float64]) -> NDArray[np.float32]:
        found = np.interp(rounded, self.knots, self._levels)
        return np.where(np.isnan(rounded), np.nan, found).astype(np.float32)

    @cached_property
    def _levels(self) -> NDArray[np.float64]:
        return np.linspace(0, 1, len(self.knots))


@dataclass(frozen=True, eq=False)
class ScaledEncoder:
    """Standardises a number, after `sign(x)·log(1 + |x|)` if `log`. Null becomes NaN."""

    column: str
    log: bool
    mean: float
    std: float
    kind: FieldKind = "number"

    def encode(self, values: pa.Array) -> pa.Array:
        numbers = as_floats(self.column, values)
        with np.errstate(over="ignore"):
            scaled = ((signed_log(numbers) if self.log else numbers) - self.mean) / self.std
        return pa.array(scaled.clip(-SCALED_LIMIT, SCALED_LIMIT).astype(np.float32))


Encoder = TableEncoder | ScaledEncoder


@dataclass(frozen=True)
class Encoders:
    """`spellings` has the raw columns in which text stands for a number or for bytes."""

    lookups: tuple[TableEncoder, ...]
    scaled: tuple[ScaledEncoder, ...]
    derived: tuple[Derived, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        encoders: Sequence[Encoder],
        derived: Sequence[Derived] = (),
        spellings: Mapping[str, str] = {},
    ) -> "Encoders":
        return cls(
            tuple(encoder for encoder in encoders if isinstance(encoder, TableEncoder)),
            tuple(encoder for encoder in encoders if isinstance(encoder, ScaledEncoder)),
            tuple(derived),
            dict(spellings),
        )

    @property
    def all(self) -> tuple[Encoder, ...]:
        return (*self.lookups, *self.scaled)

    @cached_property
    def tables(self) -> tuple[TableEncoder, ...]:
        """The lookups that have a table of their own."""
        return tuple(encoder for encoder in self.lookups if not isinstance(encoder, SharedEncoder))

    @cached_property
    def piecewise(self) -> tuple[PiecewiseEncoder, ...]:
        return tuple(encoder for encoder in self.lookups if isinstance(encoder, PiecewiseEncoder))

    @cached_property
    def table_of_field(self) -> list[int]:
        """For each of the lookups, its table's place in `tables`."""
        return [self.tables.index(getattr(encoder, "owner", encoder)) for encoder in self.lookups]

    @cached_property
    def shape(self) -> RowShape:
        lookups, numbers = ([each.column for each in own] for own in (self.lookups, self.scaled))
        return row_shape(lookups, numbers, self.derived, {each.column for each in self.piecewise})

    @cached_property
    def row_bytes(self) -> float:
        """Of an average training row, once it is encoded."""
        ids = sum(float(table.frequencies.sum(dtype=float)) for table in self.tables)
        return 4 * (ids + len(self.scaled) + len(self.piecewise))

    @cached_property
    def roles(self) -> dict[str, Role]:
        """The raw columns that the encoders read, with their roles."""
        return sources_of({encoder.column: encoder.kind for encoder in self.all}, self.derived)

    def encode(self, raw: Columns) -> pa.RecordBatch:
        """Columns named by their place: the lookups, the scaled numbers, and the positions."""
        arrays = self.encode_columns(raw)
        return pa.RecordBatch.from_arrays(arrays, [*map(str, range(len(arrays)))])

    def encode_columns(self, raw: Columns) -> list[pa.Array]:
        """A raw column of one row may stand for all. What is made of such columns has one too."""
        columns = with_derived(respelled(raw, self.spellings), self.derived)
        rows, positions = dict[str, pa.Array](), dict[str, pa.Array]()
        for count in {len(columns[encoder.column]) for encoder in self.lookups}:
            if 0 < count <= FEW_ROWS:
                lookups = [e for e in self.lookups if len(columns[e.column]) == count]
                own_rows, own_positions = _encode_together(lookups, columns, count)
                rows, positions = rows | own_rows, positions | own_positions
        return [
            *(rows.get(e.column) or e.encode(columns[e.column]) for e in self.all),
            *(positions.get(e.column) or e.positions(columns[e.column]) for e in self.piecewise),
        ]


def _encode_together(
    lookups: Sequence[TableEncoder], columns: Columns, count: int
) -> tuple[dict[str, pa.Array], dict[str, pa.Array]]:
    """Columns of `count` rows, to their table rows and positions.

    One call hashes all their ids, and one rounds all their numbers.
    """
    singles = [e for e in lookups if isinstance(e, IdEncoder) and e.kind == "id"]
    binned = [e for e in lookups if isinstance(e, BinsEncoder)]
    rows, positions = dict[str, np.ndarray](), dict[str, np.ndarray]()
    if singles:
        ids = pa.concat_arrays([canonical_ids(e.column, columns[e.column]) for e in singles])
        keys = id_keys(ids).reshape(len(singles), -1)
        found = np.concatenate([e.rows_of(own) for e, own in zip(singles, keys, strict=True)])
        found = np.where(present(ids), found, NULL_ROW).reshape(keys.shape)
        rows |= {e.column: own for e, own in zip(singles, found, strict=True)}
    if binned:
        numbers = comparable(np.array([as_floats(e.column, columns[e.column]) for e in binned]))
        for encoder, own in zip(binned, numbers, strict=True):
            rows[encoder.column] = encoder.rows_of(own)
            if isinstance(encoder, PiecewiseEncoder):
                positions[encoder.column] = encoder.positions_of(own)
    return _as_arrays(rows, np.int32), _as_arrays(positions, np.float32)


def _as_arrays(columns: Mapping[str, np.ndarray], dtype: type) -> dict[str, pa.Array]:
    if not columns:
        return {}
    every = pa.array(np.concatenate([*columns.values()], dtype=dtype))
    count = len(every) // len(columns)
    return {column: every.slice(n * count, count) for n, column in enumerate(columns)}


def _by_number(
    column: str, values: pa.Array, function: Callable[[np.ndarray], np.ndarray], listed: np.ndarray
) -> np.ndarray:
    """Applies `function`. Most whole numbers are small counts, whose results are `listed`."""
    if not pa.types.is_integer(values.type):
        return function(as_floats(column, values))
    places = from_one(values)
    results = listed.take(places, mode="clip")
    is_unlisted = (places - 1).view(np.uint64) >= LISTED_COUNTS
    if len(others := np.flatnonzero(is_unlisted & present(values))):
        results[others] = function(as_floats(column, values.take(others)))
    return results


def _is_text(values: pa.Array) -> bool:
    return not pa.types.is_dictionary(values.type) and family(values.type) == "text"
