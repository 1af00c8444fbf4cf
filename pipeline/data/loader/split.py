"""The rows that train, validate or test, counted before any worker starts.

Knowing each row group's exact count lets every worker work out the same steps on its own.
"""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.ids import random_per_row
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.loader.holdout import ChosenRows, Holdout, RowRange
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.sample import Chunks

# Positives that come in runs this long on average show a row group sorted by label.
SORTED_RUN_ROWS = 64


@dataclass(frozen=True)
class Part:
    """A split's rows in one row group: all of them, or those with one label."""

    file: DataFile
    group: int
    rows: int
    label: bool | None = None


@dataclass(frozen=True)
class Split:
    """The rows that train, validate or test, as parts of row groups.

    `strata` are lists of parts that every batch draws on in proportion to their rows. The first
    holds the rows in file order. Positives that were stored together form a second, since no
    shuffle buffer could spread them over an epoch. The counts leave out the negatives that
    `keep_negatives` drops.
    """

    target: Target
    holdout: Holdout | None
    held_out: bool
    keep_negatives: float = 1.0
    strata: tuple[tuple[Part, ...], ...] = ()
    positives: int = 0
    weight: float = 0.0
    # Of each label, by weight.
    means: tuple[float, ...] = ()
    deviations: tuple[float, ...] = ()
    labels_crc32: int = 0

    @property
    def rows(self) -> int:
        return sum(self.stratum_rows)

    @property
    def stratum_rows(self) -> list[int]:
        return [sum(part.rows for part in parts) for parts in self.strata]

    def is_constant(self, label: int) -> bool:
        """Whether a label is the same in every row that has weight, as far as float32 can tell."""
        if self.target.each[label].is_regression:
            return self.deviations[label] <= 1e-6 * abs(self.means[label])
        return not 1e-12 < self.means[label] < 1 - 1e-12

    def read(
        self, part: Part, columns: Sequence[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]:
        """The part's raw rows, with the given columns and the target's."""
        needed = [*columns, *self.target.roles, *(self.holdout.columns if self.holdout else ())]
        first_row = sum(part.file.group_rows[: part.group])

        def chosen(chunk: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal first_row
            keep = np.ones(len(chunk), bool)
            if self.holdout is not None:
                keep &= self.holdout.holds(part.file, first_row, chunk) == self.held_out
            if part.label is not None:
                keep &= self.target.labels(chunk) == part.label
            if self.keep_negatives < 1:
                # Salted, so that it is independent of the holdout's sampling.
                draws = random_per_row(f"negatives of {part.file.identity}", first_row, len(chunk))
                keep &= self.target.labels(chunk) | (draws < self.keep_negatives)
            first_row += len(chunk)
            return chunk if keep.all() else chunk.filter(keep)

        return filter(len, map(chosen, part.file.read(part.group, needed, long_rows)))

    def sample(self, columns: list[str], max_rows: int) -> tuple[int, Chunks]:
        """Evenly spaced row groups with about `max_rows` rows: their count, and the rows."""
        chosen = []
        for parts in self.strata:
            count = int(np.ceil(len(parts) * min(max_rows / self.rows, 1)))
            chosen += [parts[(2 * n + 1) * len(parts) // (2 * count)] for n in range(count)]

        def chunks() -> Chunks:
            for part in chosen:
                with part.file.named_in_errors():
                    yield from zip(repeat(part.file), self.read(part, columns))

        return sum(part.rows for part in chosen), chunks()

    def holdout_of(self, file: DataFile) -> Holdout | RowRange | None:
        """The part of the holdout that bears on this file."""
        holdout = self.holdout
        return holdout.ranges.get(file.path) if isinstance(holdout, ChosenRows) else holdout


def count_split(
    dataset: Dataset,
    target: Target,
    holdout: Holdout | None = None,
    held_out: bool = False,
    keep_negatives: float = 1.0,
) -> Split:
    """Counts a split's rows. It reads the label, weight and time, so it refuses bad ones early."""
    split = Split(target, holdout, held_out, keep_negatives)
    groups = [Part(file, group, file.group_rows[group]) for file, group in dataset.groups()]
    with ThreadPoolExecutor(8) as pool:
        counts = np.array(list(pool.map(lambda part: _count(split, part), groups)))

    in_order, sorted_positives = [], []
    tallies = counts[:, :3].astype(int).tolist()
    for part, (rows, positives, runs) in zip(groups, tallies, strict=True):
        if positives and positives >= SORTED_RUN_ROWS * runs:
            in_order.append(replace(part, rows=rows - positives, label=False))
            sorted_positives.append(replace(part, rows=positives, label=True))
        else:
            in_order.append(replace(part, rows=rows))
    strata = (tuple(part for part in parts if part.rows) for parts in (in_order, sorted_positives))
    _, positives, _, weight, *moments, _ = counts.sum(axis=0).tolist()
    means, squares = np.reshape(moments, (2, -1)) / (weight or 1)
    return replace(
        split,
        strata=tuple(parts for parts in strata if parts),
        positives=int(positives),
        weight=weight,
        means=tuple(means.tolist()),
        deviations=tuple(np.sqrt((squares - means**2).clip(min=0)).tolist()),
        labels_crc32=zlib.crc32(counts[:, -1].astype("<u4").tobytes()),
    )


def _count(split: Split, part: Part) -> np.ndarray:
    """Rows, positives, runs of positives, weight, the labels' sums and squares, and a checksum."""
    target = split.target
    totals, label_crc, weight_crc = np.zeros(4 + 2 * len(target.each)), 0, 0
    with part.file.named_in_errors():
        for chunk in split.read(part, []):
            labels = target.all_labels(chunk).astype(float)
            weights = target.weights(chunk).astype(float)
            hits = (labels[:, 0] > 0) & (not target.is_regression)
            runs = hits[0] + np.count_nonzero(hits[1:] & ~hits[:-1])
            moments = np.hstack([labels, labels**2]) * weights[:, None]
            totals += len(chunk), hits.sum(), runs, weights.sum(), *moments.sum(0)
            label_crc = zlib.crc32(labels.tobytes(), label_crc)
            weight_crc = zlib.crc32(weights.tobytes(), weight_crc)
    return np.append(totals, label_crc ^ weight_crc)
