"""For each encoding, the counts that it is fitted from. Counts of different rows merge."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features import encoders
from crossfuse.pipeline.data.features.derived import Columns
from crossfuse.pipeline.data.features.id_counts import IdCounts, count_sorted, most_common
from crossfuse.pipeline.data.features.ids import Keys, distinct_ids, id_keys, row_keys
from crossfuse.pipeline.data.features.kinds import COMMON_VALUE_COUNT, MAX_TABLE_ROWS, FeatureConfig
from crossfuse.pipeline.data.features.lists import list_items
from crossfuse.pipeline.data.features.nulls import from_one, where_present
from crossfuse.pipeline.data.features.numbers import as_floats, comparable, signed_log
from crossfuse.pipeline.data.features.pretrained import Pretrained
from crossfuse.pipeline.data.sources.schema import family
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.mapped_files import scratch_array

# A larger hashed table shares frequencies between rows, so that no worker keeps one for each.
HASH_FREQUENCIES = 1 << 20

log = logging.getLogger(__name__)


class Marks(NamedTuple):
    """A chunk's rows that are in the numbers' sample, and any group's number for each row."""

    sampled: NDArray[np.int64]
    groups: NDArray[np.int64] | None


class Fitter:
    """`kinds` has every column that uses this one's table."""

    def __init__(self, column: str, feature: FeatureConfig, kinds: Mapping[str, Any]) -> None:
        self.column, self.feature, self.kinds = column, feature, kinds
        self.kind = feature.field_kind

    def add(self, chunk: Columns, marks: Marks) -> None:
        raise NotImplementedError

    def compact(self) -> None:
        """Does what work it can, before the counts are sent to be merged."""

    def merge(self, other: Any) -> None:
        raise NotImplementedError

    def finish(self, rows: int) -> encoders.TableEncoder | encoders.ScaledEncoder:
        raise NotImplementedError


def fitters_for(features: Mapping[str, FeatureConfig]) -> list[Fitter]:
    kinds = {c: {c: f.field_kind} for c, f in features.items() if f.table is None}
    for column, feature in features.items():
        kinds[feature.table or column][column] = feature.field_kind
    return [_FITTERS[features[c].encoding](c, features[c], own) for c, own in kinds.items()]


class _VocabularyFitter(Fitter):
    def __init__(self, column: str, feature: FeatureConfig, kinds: Mapping[str, Any]) -> None:
        super().__init__(column, feature, kinds)
        # Spare room gives an id time to show that it is common before it is forgotten.
        capacity = None if feature.encoding == "exact" else max(2 * feature.size, 1 << 16)
        self.counts = IdCounts(capacity)
        self.nulls = self.lookups = 0

    def add(self, chunk: Columns, marks: Marks) -> None:
        items = [self._items(column, chunk[column], marks.groups) for column in self.kinds]
        if marks.groups is None:
            found = [(*_counted(column, values), None) for column, values, _ in items]
        else:
            found = [_counted_in_groups(items)]
        for keys, counts, evidence in found:
            self.counts.add(keys, counts, evidence)
        lookups = sum(int(counts.sum()) for _, counts, _ in found)
        self.lookups += lookups
        self.nulls += sum(len(values) for _, values, _ in items) - lookups

    def _items(self, column: str, values: pa.Array, groups: Any) -> tuple[str, pa.Array, Any]:
        """The ids and their groups. An empty list counts as a null."""
        if self.kinds[column] == "ids":
            values, lengths = list_items(values)
            groups = None if groups is None else np.repeat(groups, lengths)
            self.nulls += int((lengths == 0).sum())
        return column, values, groups

    def compact(self) -> None:
        self.counts.compact()

    def merge(self, other: "_VocabularyFitter") -> None:
        self.counts.merge(other.counts)
        self.nulls, self.lookups = self.nulls + other.nulls, self.lookups + other.lookups

    def finish(self, rows: int) -> encoders.VocabularyEncoder:
        least, is_exact = self.feature.min_count, self.feature.encoding == "exact"
        if self.feature.pretrained:
            # An id with a vector is known, though no training row has it.
            for ids in Pretrained(self.feature.pretrained, self.column).ids():
                keys = np.unique(row_keys(self.column, ids))
                self.counts.add(keys, np.zeros(len(keys), int), np.full(len(keys), least))
        keys, counts = self.counts.with_evidence(least)
        room = (MAX_TABLE_ROWS if is_exact else self.feature.size) - encoders.RESERVED_ROWS
        if len(keys) > room and is_exact:
            raise InputError(
                f"Column {self.column!r} has {len(keys):,} ids, and a table has {room:,} rows at "
                f"most. Raise features.{self.column}.min_count, or hash it."
            )
        if len(keys) > room:
            is_derived = self.feature.kind == "text" or self.feature.separator
            name = self.column.rpartition(":")[0] if is_derived else self.column
            log.warning(
                f"Column {self.column!r} has more ids than its table's {self.feature.size:,} rows, "
                f"so the rarest share one. Raise features.{name}.size to keep them apart."
            )
        kept = most_common(counts, room)
        keys, counts = keys[kept], counts[kept]
        frequencies = scratch_array(encoders.RESERVED_ROWS + len(keys), np.float32)
        frequencies[encoders.UNSEEN_ROW] = (self.lookups - counts.sum(dtype=float)) / rows
        frequencies[encoders.NULL_ROW] = self.nulls / rows
        np.divide(counts, rows, out=frequencies[encoders.RESERVED_ROWS :], dtype=float)
        return encoders.VocabularyEncoder(self.column, self.kind, frequencies, keys)


def _counted(column: str, values: pa.Array) -> tuple[Keys, NDArray[np.int64]]:
    """The keys of the ids that aren't null, and how often each occurs."""
    if pa.types.is_dictionary(values.type):
        uses = np.bincount(from_one(values.indices), minlength=1)[1:]
        ids, places = distinct_ids(column, values.dictionary.take(used := np.flatnonzero(uses)))
        counts = np.bincount(places, uses[used], len(ids)).astype(np.int64)
    elif family(values.type) == "text":
        # Finding the distinct strings would take longer than hashing them all.
        return count_sorted(np.sort(where_present(values, id_keys(values.cast(pa.large_binary())))))
    else:
        ids, places = distinct_ids(column, values)
        counts = np.bincount(places, minlength=len(ids))
    keys, counts = where_present(ids, id_keys(ids)), where_present(ids, counts)
    return keys[order := keys.argsort()], counts[order]


def _counted_in_groups(items: list[tuple[str, pa.Array, Any]]) -> tuple[Keys, Any, Any]:
    """The columns of one table are counted together, so that a group counts once for an id."""
    keys, places, groups, start = [], [], [], 0
    for column, values, own_groups in items:
        ids, own = distinct_ids(column, values)
        is_id = ids.is_valid().to_numpy(zero_copy_only=False)
        kept = is_id[own] if ids.null_count else slice(None)
        keys.append(id_keys(ids)[is_id])
        places.append((start + is_id.cumsum() - 1)[own[kept]])
        groups.append(own_groups[kept])
        start += len(keys[-1])
    distinct, merged = np.unique(np.concatenate(keys), return_inverse=True)
    every = merged[np.concatenate(places)]
    return distinct, np.bincount(every), _evidence(every, np.concatenate(groups), len(distinct))


class _HashFitter(Fitter):
    def __init__(self, column: str, feature: FeatureConfig, kinds: Mapping[str, Any]) -> None:
        super().__init__(column, feature, kinds)
        no_frequencies = np.empty(0, np.float32)
        self.encoder = encoders.HashEncoder(column, self.kind, no_frequencies, feature.size)
        self.slots = min(feature.size, HASH_FREQUENCIES)
        self.counts = IdCounts(self.slots)

    def add(self, chunk: Columns, marks: Marks) -> None:
        for column, kind in self.kinds.items():
            rows = replace(self.encoder, column=column, kind=kind).encode(chunk[column])
            slots = np.sort((rows.flatten() if kind == "ids" else rows).to_numpy() % self.slots)
            self.counts.add(*count_sorted(slots.astype(np.uint64)))

    def compact(self) -> None:
        self.counts.compact()

    def merge(self, other: "_HashFitter") -> None:
        self.counts.merge(other.counts)

    def finish(self, rows: int) -> encoders.HashEncoder:
        (slots, counts), frequencies = self.counts.with_evidence(1), np.zeros(self.slots, "f4")
        frequencies[slots] = counts.astype(float) / rows
        return replace(self.encoder, frequencies=frequencies)


class _NumberFitter(Fitter):
    def __init__(self, column: str, feature: FeatureConfig, kinds: Mapping[str, Any]) -> None:
        super().__init__(column, feature, kinds)
        self.sample: list[NDArray[np.float64]] = []
        self.groups: list[NDArray[np.int64]] = []

    def add(self, chunk: Columns, marks: Marks) -> None:
        self.sample.append(as_floats(self.column, chunk[self.column].take(marks.sampled)))
        self.groups += [] if marks.groups is None else [marks.groups[marks.sampled]]

    def merge(self, other: "_NumberFitter") -> None:
        self.sample += other.sample
        self.groups += other.groups

    def finish(self, rows: int) -> encoders.BinsEncoder | encoders.ScaledEncoder:
        sample = np.concatenate(self.sample)
        groups = np.concatenate(self.groups) if self.groups else None
        if self.feature.encoding == "bins":
            return fit_bins(self.column, sample, self.feature.bins, groups)
        if self.feature.encoding == "piecewise":
            bins = fit_bins(self.column, sample, self.feature.bins, groups, self.feature.min_count)
            return _with_knots(bins, comparable(sample))
        use_log = self.feature.encoding == "log"
        # Beyond this limit a square overflows, and the value is a placeholder rather than data.
        finite = sample[np.abs(sample) < 1e150]
        finite = signed_log(finite) if use_log else finite
        if len(finite) == 0:
            return encoders.ScaledEncoder(self.column, use_log, 0.0, 1.0)
        spread = float(finite.std()) if np.ptp(finite) > 0 else 1.0
        return encoders.ScaledEncoder(self.column, use_log, float(finite.mean()), spread or 1.0)


def _evidence(places: np.ndarray, groups: np.ndarray | None, size: int) -> np.ndarray:
    """For each of `size` values, how many rows have it or, with `groups`, how many groups.

    A request's rows share most of their values, so together they show no more than one row does.
    """
    if groups is not None and len(places):
        # Groups come in order of their tasks, whose numbers lie far apart.
        numbers = np.unique(groups, return_inverse=True)[1] if np.ptp(groups) >> 31 else groups
        pairs = np.sort((numbers - numbers.min()) * size + places)
        places = pairs[np.append(True, pairs[1:] != pairs[:-1])] % size
    return np.bincount(places, minlength=size)


def _with_knots(bins: encoders.BinsEncoder, sample: NDArray[np.float64]) -> encoders.BinsEncoder:
    """The knots are the bins' edges, and both ends of the sample."""
    finite = sample[np.abs(sample) < 1e150]
    ends = [finite.min(), finite.max()] if len(finite) else [0.0]
    knots = np.union1d(bins.edges[np.abs(bins.edges) < 1e150], ends)
    return encoders.PiecewiseEncoder(
        bins.column, bins.kind, bins.frequencies, bins.common, bins.edges, knots
    )


def fit_bins(
    column: str,
    sample: NDArray[np.float64],
    bins: int,
    groups: np.ndarray | None = None,
    min_count: int = COMMON_VALUE_COUNT,
) -> encoders.BinsEncoder:
    numbers = comparable(sample[is_present := ~np.isnan(sample)])
    values, places = np.unique(numbers, return_inverse=True)
    counts = _evidence(places, None if groups is None else groups[is_present], len(values))
    edges = np.empty(0)
    if len(numbers):
        edges = np.unique(np.quantile(numbers, np.arange(1, bins) / bins, method="lower"))
    common = values[counts >= min_count]
    encoder = encoders.BinsEncoder(column, "number", np.empty(0, np.float32), common, edges)
    lookups = np.bincount(encoder.lookup(pa.array(sample)), minlength=encoder.table_rows)
    return replace(encoder, frequencies=(lookups / len(sample)).astype(np.float32))


_FITTERS: dict[str, type[Fitter]] = {
    "vocabulary": _VocabularyFitter,
    "exact": _VocabularyFitter,
    "hash": _HashFitter,
    "piecewise": _NumberFitter,
    "bins": _NumberFitter,
    "log": _NumberFitter,
    "standard": _NumberFitter,
}
