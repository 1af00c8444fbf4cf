"""The rows that train, validate or test, counted before any worker starts.

Knowing each row group's exact count lets every worker work out the same steps on its own.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.ids import random_per_row
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.features.times import as_days
from crossfuse.pipeline.data.loader.holdout import ChosenRows, Holdout, RowRange
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile, RowGroup
from crossfuse.pipeline.data.sources.scans import scan
from crossfuse.pipeline.data.sources.stored_file import StoredFile

# Positives that come in runs this long on average show a row group sorted by label.
SORTED_RUN_ROWS = 64


@dataclass(frozen=True)
class Part:
    """A split's rows in one row group: all of them, or those with one label."""

    file: DataFile
    group: int
    rows: int
    label: bool | None = None
    positives: int = field(default=0, compare=False)

    @property
    def stored(self) -> StoredFile:
        return self.file.stored


@dataclass(frozen=True)
class Recency:
    """Halves a row's weight for each `half_life` days that its `time` lies before day `end`."""

    time: str
    end: float
    half_life: float

    def weights(self, raw: pa.RecordBatch) -> np.ndarray:
        """A row without a time keeps its weight."""
        ages = np.nan_to_num(self.end - as_days(self.time, raw[self.time])).clip(min=0)
        return (0.5 ** (ages / self.half_life)).clip(min=1e-20).astype(np.float32)


@dataclass(frozen=True)
class Split:
    """The rows that train, validate or test, as parts of row groups.

    `strata` are lists of parts that every batch draws on in proportion to their rows. The first
    holds the rows in file order. Positives that were stored together form a second, since no
    shuffle buffer could spread them over an epoch. The counts leave out the negatives that
    `keep_negatives` drops.
    """

    target: Target
    chosen: Holdout | None
    keep_negatives: float = 1.0
    recency: Recency | None = None
    strata: tuple[tuple[Part, ...], ...] = ()
    positives: int = 0
    weight: float = 0.0
    # Of each label, by weight. With the log loss, they are of its logarithm.
    means: tuple[float, ...] = ()
    deviations: tuple[float, ...] = ()
    labels_crc32: int = 0

    @property
    def rows(self) -> int:
        return sum(self.stratum_rows)

    @property
    def parts(self) -> list[Part]:
        return [part for parts in self.strata for part in parts]

    @property
    def stratum_rows(self) -> list[int]:
        return [sum(part.rows for part in parts) for parts in self.strata]

    @property
    def columns(self) -> list[str]:
        """Those that choose, label and weigh the rows."""
        chosen = self.chosen.columns if self.chosen else ()
        return [*self.target.roles, *chosen, *([self.recency.time] if self.recency else [])]

    def without_parts(self) -> "Split":
        """All that a task needs to read a part."""
        return replace(self, strata=())

    def rules_for(self, file: DataFile) -> str:
        """A hash of all that decides this file's rows, labels and weights."""
        return _digest(self.target, self.range_of(file), self.keep_negatives, self.recency)

    def is_constant(self, label: int) -> bool:
        """Whether a label is the same in every row that has weight, as far as float32 can tell."""
        if self.target.each[label].is_regression:
            return self.deviations[label] <= 1e-6 * abs(self.means[label])
        return not 1e-12 < self.means[label] < 1 - 1e-12

    def weights(self, raw: pa.RecordBatch) -> np.ndarray:
        weights = self.target.weights(raw)
        return weights * self.recency.weights(raw) if self.recency else weights

    def read(
        self, part: Part, columns: Sequence[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """The part's raw rows, with the given columns and the target's."""
        first_row = sum(part.file.group_rows[: part.group])

        def kept(chunk: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal first_row
            first_row += len(chunk)
            return self.kept(part, first_row - len(chunk), chunk)

        return filter(
            len, map(kept, part.file.read(part.group, [*columns, *self.columns], long_rows))
        )

    def kept(self, part: Part, first_row: int, chunk: pa.RecordBatch) -> pa.RecordBatch:
        keep = np.ones(len(chunk), bool)
        if self.chosen is not None:
            keep &= self.chosen.holds(part.file, first_row, chunk)
        if part.label is not None:
            keep &= self.target.labels(chunk) == part.label
        if self.keep_negatives < 1:
            # Salted, so that it is independent of the holdout's sampling.
            draws = random_per_row(f"negatives of {part.file.identity}", first_row, len(chunk))
            keep &= self.target.labels(chunk) | (draws < self.keep_negatives)
        return chunk if keep.all() else chunk.filter(keep)

    def sample(self, max_rows: int) -> list[Part]:
        """Evenly spaced row groups with about `max_rows` rows."""
        chosen = []
        for parts in self.strata:
            count = int(np.ceil(len(parts) * min(max_rows / self.rows, 1)))
            chosen += [parts[(2 * n + 1) * len(parts) // (2 * count)] for n in range(count)]
        return chosen

    def range_of(self, file: DataFile) -> RowRange | None:
        """The rows that are chosen from this file, or None for all."""
        chosen = self.chosen
        return chosen.ranges.get(file.path) if isinstance(chosen, ChosenRows) else chosen


def count_split(
    dataset: Dataset,
    target: Target,
    chosen: Holdout | None = None,
    keep_negatives: float = 1.0,
    recency: Recency | None = None,
) -> Split:
    return counted(dataset, [Split(target, chosen, keep_negatives, recency)])[0]


def counted(dataset: Dataset, splits: Sequence[Split]) -> list[Split]:
    """Counts the splits' rows in one pass, and so refuses a bad label, weight or time early."""
    groups = dataset.groups()

    @cache
    def question(file: DataFile) -> str:
        return f"count {[split.rules_for(file) for split in splits]}"

    counts = np.array(scan(partial(_count_each, splits), groups, lambda rows: question(rows.file)))
    parts = [Part(*rows, rows.rows) for rows in groups]
    return [_with_counts(split, parts, counts[:, place]) for place, split in enumerate(splits)]


@lru_cache(maxsize=16)
def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _with_counts(split: Split, groups: list[Part], counts: np.ndarray) -> Split:
    in_order, sorted_positives = [], []
    tallies = counts[:, :3].astype(int).tolist()
    for part, (rows, positives, runs) in zip(groups, tallies, strict=True):
        if positives and positives >= SORTED_RUN_ROWS * runs:
            in_order.append(replace(part, rows=rows - positives, label=False))
            sorted_positives.append(replace(part, rows=positives, label=True, positives=positives))
        else:
            in_order.append(replace(part, rows=rows, positives=positives))
    strata = (tuple(part for part in parts if part.rows) for parts in (in_order, sorted_positives))
    _, positives, _, *moments, _ = counts.sum(axis=0).tolist()
    weights, *sums = np.reshape(moments, (3, -1))
    means, squares = sums / np.where(weights > 0, weights, 1)
    return replace(
        split,
        strata=tuple(parts for parts in strata if parts),
        positives=int(positives),
        weight=float(weights[0]),
        means=tuple(means.tolist()),
        deviations=tuple(np.sqrt((squares - means**2).clip(min=0)).tolist()),
        labels_crc32=zlib.crc32(counts[:, -1].astype("<u4").tobytes()),
    )


def _count_each(splits: Sequence[Split], rows: RowGroup) -> list[list[float]]:
    columns = [column for split in splits for column in split.columns]
    totals = np.zeros((len(splits), 3 + 3 * len(splits[0].target.each)))
    checksums, first_row = [(0, 0)] * len(splits), sum(rows.file.group_rows[: rows.group])
    with rows.file.named_in_errors():
        for raw in rows.chunks(columns):
            for place, split in enumerate(splits):
                if len(chunk := split.kept(Part(*rows, 0), first_row, raw)):
                    found, checksums[place] = _count(split, chunk, *checksums[place])
                    totals[place] += found
            first_row += len(raw)
    return [[*own, a ^ b] for own, (a, b) in zip(totals.tolist(), checksums, strict=True)]


def _count(
    split: Split, chunk: pa.RecordBatch, label_crc: int, weight_crc: int
) -> tuple[list[float], tuple[int, int]]:
    """Rows, positives, their runs, each label's weight, sum and squares, and two checksums."""
    target = split.target
    is_logged = [each.loss == "log" for each in target.each]
    labels = target.all_labels(chunk).astype(float)
    label_crc = zlib.crc32(labels.tobytes(), label_crc)
    weight_crc = zlib.crc32(target.weights(chunk).astype(float).tobytes(), weight_crc)
    hits = (labels[:, 0] > 0) & (not target.is_regression)
    runs = hits[0] + np.count_nonzero(hits[1:] & ~hits[:-1])
    weights = split.weights(chunk).astype(float)[:, None] * ~np.isnan(labels)
    # For the further labels, a negative that is kept stands for those that were dropped.
    weights[~hits, 1:] /= split.keep_negatives
    labels = np.nan_to_num(labels)
    labels[:, is_logged] = np.log1p(labels[:, is_logged])
    moments = np.hstack([weights, labels * weights, labels**2 * weights])
    return [len(chunk), hits.sum(), runs, *moments.sum(0)], (label_crc, weight_crc)
