"""Fits the encoders in one pass, in memory that doesn't grow with the number of rows."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features import encoders
from crossfuse.pipeline.data.features.derived import (
    Columns,
    Derived,
    small_chunks,
    sources_of,
    with_derived,
)
from crossfuse.pipeline.data.features.ids import Keys, distinct_ids, id_keys, row_keys
from crossfuse.pipeline.data.features.kinds import COMMON_VALUE_COUNT, MAX_TABLE_ROWS, FeatureConfig
from crossfuse.pipeline.data.features.lists import list_items
from crossfuse.pipeline.data.features.numbers import as_floats, comparable, signed_log
from crossfuse.pipeline.data.features.pretrained import Pretrained
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.intervals import numbered_groups
from crossfuse.pipeline.metrics.keyed_sums import KeyedSums
from crossfuse.pipeline.system.memory import host_memory

NUMBER_SAMPLE_ROWS = 1 << 18
# A larger hashed table shares frequencies between rows, so that no worker keeps one for each.
HASH_FREQUENCIES = 1 << 20
COUNTING_BYTES_PER_ID = 110

log = logging.getLogger(__name__)


class TrainingRows(Protocol):
    """What fitting needs of the loader's `Split`."""

    @property
    def rows(self) -> int: ...
    @property
    def target(self) -> Target: ...
    def sample(self, max_rows: int) -> Sequence[Any]: ...
    def read(
        self, part: Any, columns: Sequence[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]: ...


class _Marks(NamedTuple):
    """For each row of a chunk: whether it is in the numbers' sample, and any group's number."""

    sampled: NDArray[np.bool_]
    groups: NDArray[np.int64] | None


def fit_encoders(
    split: TrainingRows,
    features: Mapping[str, FeatureConfig],
    max_rows: int,
    derived: Sequence[Derived] = (),
) -> encoders.Encoders:
    owners = {column: f for column, f in features.items() if f.table is None}
    fitters = [_FITTERS[f.encoding](column, f) for column, f in owners.items()]
    for fitter in fitters:
        fitter.kinds |= {c: f.field_kind for c, f in features.items() if f.table == fitter.column}
    # An exact encoding must meet every id, so it reads all of the rows.
    exact = [f for f in fitters if f.feature.encoding == "exact" and split.rows > max_rows]
    fitted = _fit(split, [fitter for fitter in fitters if fitter not in exact], max_rows, derived)
    fitted |= _fit(split, exact, split.rows, derived)
    for column, feature in features.items():
        if feature.table is not None:
            unused = np.empty(0, np.float32)
            fitted[column] = encoders.SharedEncoder(
                column, feature.field_kind, unused, fitted[feature.table]
            )
    return encoders.Encoders.of([fitted[column] for column in features], derived)


def _fit(
    split: TrainingRows, fitters: "list[_Fitter]", max_rows: int, derived: Sequence[Derived]
) -> dict[str, Any]:
    kinds = {column: kind for fitter in fitters for column, kind in fitter.kinds.items()}
    derived = [made for made in derived if made.column in kinds]
    sources, parts = list(sources_of(kinds, derived)), split.sample(max_rows)
    rows, first_group = sum(part.rows for part in parts), 0
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
        for number, part in enumerate(parts if fitters else ()):
            random, chunks = np.random.default_rng(number), split.read(part, sources, long_rows=1)
            with part.file.named_in_errors():
                for raw in (raw for chunk in chunks for raw in small_chunks(chunk, derived)):
                    sampled = random.random(len(raw)) < NUMBER_SAMPLE_ROWS / rows
                    groups = None
                    if split.target.group is not None:
                        groups = first_group + numbered_groups(split.target.groups(raw))
                        first_group = int(groups.max()) + 1
                    columns, marks = with_derived(raw, derived), _Marks(sampled, groups)
                    list(pool.map(methodcaller("add", columns, marks), fitters))
    return {fitter.column: fitter.finish(rows) for fitter in fitters}


class _Fitter:
    def __init__(self, column: str, feature: FeatureConfig) -> None:
        self.column = column
        self.feature = feature
        # Every column that uses this one's table.
        self.kind = feature.field_kind
        self.kinds = {column: self.kind}

    def add(self, chunk: Columns, marks: _Marks) -> None:
        raise NotImplementedError

    def finish(self, rows: int) -> encoders.TableEncoder | encoders.ScaledEncoder:
        raise NotImplementedError


class MostCommonIds(KeyedSums):
    """Counts ids, forgetting the rarest whenever there are more than `capacity`."""

    def __init__(self, capacity: int, columns: int = 1) -> None:
        super().__init__(columns)
        self.capacity = capacity

    def shrink(self, keys: Keys, sums: NDArray[np.float64]) -> tuple[Keys, NDArray[np.float64]]:
        kept = _largest(sums[0], self.capacity)
        return keys[kept], sums[:, kept]


def _largest(counts: NDArray[np.float64], limit: int) -> NDArray[np.int64] | slice:
    """Selects the `limit` largest counts, keeping their order."""
    if len(counts) <= limit:
        return slice(None)
    return np.sort(np.argsort(-counts, kind="stable")[:limit])


class _EveryId(KeyedSums):
    def __init__(self, column: str, columns: int) -> None:
        super().__init__(columns)
        self._column = column
        self._most = host_memory()[1] // COUNTING_BYTES_PER_ID

    def shrink(self, keys: Keys, sums: NDArray[np.float64]) -> tuple[Keys, NDArray[np.float64]]:
        # There may be twice as many by the next merge.
        if 2 * len(keys) > self._most:
            raise InputError(
                f"Column {self._column!r} has over {self._most // 2:,} ids, more than the driver "
                f"can count. Give it more memory, or set features.{self._column}.encoding=hash."
            )
        return keys, sums


class _VocabularyFitter(_Fitter):
    def __init__(self, column: str, feature: FeatureConfig) -> None:
        super().__init__(column, feature)
        # Spare room gives an id time to show that it is common before it is forgotten.
        capacity = max(2 * feature.size, 1 << 16)
        # Each id's lookups, and its groups.
        is_exact = feature.encoding == "exact"
        self.counts = _EveryId(column, 2) if is_exact else MostCommonIds(capacity, 2)
        self.nulls = 0
        self.lookups = 0

    def add(self, chunk: Columns, marks: _Marks) -> None:
        found = [self._ids(column, chunk[column], marks.groups) for column in self.kinds]
        # The columns of one table are counted together, so that a group counts once for an id.
        keys, merged = np.unique(np.concatenate([own for own, *_ in found]), return_inverse=True)
        starts = np.cumsum([0, *(len(own) for own, *_ in found)])
        places = np.concatenate(
            [merged[n:][p] for n, (_, p, _) in zip(starts, found, strict=False)]
        )
        groups = None if marks.groups is None else np.concatenate([own for *_, own in found])
        counts = np.bincount(places, minlength=len(keys))
        both = np.stack(
            [counts, counts if groups is None else _evidence(places, groups, len(keys))]
        )
        self.lookups += len(places)
        self.counts.add(keys[counts > 0], both[:, counts > 0].astype(float))

    def _ids(
        self, column: str, values: pa.Array, groups: np.ndarray | None
    ) -> tuple[Keys, np.ndarray, np.ndarray | None]:
        """The distinct keys and, for each lookup that isn't null, its place there and its group."""
        if self.kinds[column] == "ids":
            values, lengths = list_items(values)
            groups = None if groups is None else np.repeat(groups, lengths)
            self.nulls += int((lengths == 0).sum())
        ids, places = distinct_ids(column, values)
        if ids.null_count:
            is_present = ids.is_valid().to_numpy(zero_copy_only=False)[places]
            self.nulls += int((~is_present).sum())
            places, groups = places[is_present], None if groups is None else groups[is_present]
        return id_keys(ids), places, groups

    def finish(self, rows: int) -> encoders.VocabularyEncoder:
        if self.feature.pretrained:
            # An id with a vector is known, though no training row has it.
            for ids in Pretrained(self.feature.pretrained, self.column).ids():
                keys = row_keys(self.column, ids)
                self.counts.add(keys, np.outer([0, self.feature.min_count], np.ones(len(keys))))
        keys, (counts, evidence) = self.counts.totals()
        common = evidence >= self.feature.min_count
        keys, counts = keys[common], counts[common]
        is_exact = self.feature.encoding == "exact"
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
        kept = _largest(counts, room)
        lookups = np.concatenate([np.zeros(encoders.RESERVED_ROWS), counts[kept]])
        lookups[[encoders.UNSEEN_ROW, encoders.NULL_ROW]] = self.lookups - lookups.sum(), self.nulls
        frequencies = (lookups / rows).astype(np.float32)
        return encoders.VocabularyEncoder(self.column, self.kind, frequencies, keys[kept])


class _HashFitter(_Fitter):
    def __init__(self, column: str, feature: FeatureConfig) -> None:
        super().__init__(column, feature)
        no_frequencies = np.empty(0, np.float32)
        self.encoder = encoders.HashEncoder(column, self.kind, no_frequencies, feature.size)
        self.lookups = np.zeros(min(feature.size, HASH_FREQUENCIES), np.int64)

    def add(self, chunk: Columns, marks: _Marks) -> None:
        for column, kind in self.kinds.items():
            rows = replace(self.encoder, column=column, kind=kind).encode(chunk[column])
            rows = rows.flatten() if kind == "ids" else rows
            np.add.at(self.lookups, rows.to_numpy() % len(self.lookups), 1)

    def finish(self, rows: int) -> encoders.HashEncoder:
        return replace(self.encoder, frequencies=(self.lookups / rows).astype(np.float32))


class _NumberFitter(_Fitter):
    def __init__(self, column: str, feature: FeatureConfig) -> None:
        super().__init__(column, feature)
        self.sample: list[NDArray[np.float64]] = []
        self.groups: list[NDArray[np.int64]] = []

    def add(self, chunk: Columns, marks: _Marks) -> None:
        self.sample.append(as_floats(self.column, chunk[self.column])[marks.sampled])
        self.groups += [] if marks.groups is None else [marks.groups[marks.sampled]]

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
        pairs = np.sort((groups - groups.min()) * size + places)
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
    present = comparable(sample[is_present := ~np.isnan(sample)])
    values, places = np.unique(present, return_inverse=True)
    counts = _evidence(places, None if groups is None else groups[is_present], len(values))
    edges = np.empty(0)
    if len(present):
        edges = np.unique(np.quantile(present, np.arange(1, bins) / bins, method="lower"))
    common = values[counts >= min_count]
    encoder = encoders.BinsEncoder(column, "number", np.empty(0, np.float32), common, edges)
    lookups = np.bincount(encoder.lookup(pa.array(sample)), minlength=encoder.table_rows)
    return replace(encoder, frequencies=(lookups / len(sample)).astype(np.float32))


_FITTERS: dict[str, type[_Fitter]] = {
    "vocabulary": _VocabularyFitter,
    "exact": _VocabularyFitter,
    "hash": _HashFitter,
    "piecewise": _NumberFitter,
    "bins": _NumberFitter,
    "log": _NumberFitter,
    "standard": _NumberFitter,
}
