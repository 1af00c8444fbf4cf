"""What the checks know of one day: its counts, and a sample of each feature."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

import numpy as np

from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.row_hashes import contents_fingerprint
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.features.watched_values import watched_values
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.sample import sample_rows

SAMPLE_ROWS = 100_000
_NUMBER = FeatureConfig.model_validate("number")


@dataclass(frozen=True)
class Values:
    """A column's sampled `rows`. `distinct` has its numbers, or its ids' keys, in order."""

    rows: int
    nulls: int
    is_number: bool
    distinct: np.ndarray
    counts: np.ndarray

    @property
    def present(self) -> int:
        return int(self.counts.sum())


@dataclass(frozen=True)
class Summary:
    """A day's counts and samples. `features` leaves out columns that come from folder names."""

    date: date
    label: str
    fingerprint: str
    rows: int
    positives: int
    columns: frozenset[str]
    features: dict[str, Values]
    files: tuple[DataFile, ...]
    other_positives: dict[str, int]


def summarise(
    day: date, dataset: Dataset, target: Target, features: Mapping[str, FeatureConfig]
) -> Summary:
    """Raises InputError for whatever would stop a training run, as far as a sample shows."""
    watched = {column: f for column, f in features.items() if column in dataset.columns}
    check_columns(dataset, target.roles | {column: f.role for column, f in watched.items()})
    split = count_split(dataset, target)
    # A numeric label is watched as a feature is.
    watched |= {each.label: _NUMBER for each in target.each if each.is_regression}
    first = dataset.files[0]
    stored = [c for c in watched if c in first.layout.types or first.partitions.get(c, "") is None]
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    nulls, rows = dict.fromkeys(stored, 0), 0
    for file, raw in sample_rows(dataset, [target.label, *stored], SAMPLE_ROWS):
        rows += len(raw)
        with file.named_in_errors():
            for column in stored:
                present, absent = watched_values(column, raw[column], watched[column])
                pieces[column].append(present)
                nulls[column] += absent
    values = {
        column: Values(
            rows,
            nulls[column],
            watched[column].field_kind == "number",
            *np.unique(np.concatenate(pieces[column]), return_counts=True),
        )
        for column in stored
    }
    # With the labels, since correcting some can leave a footer as it was.
    fingerprint = f"{dataset.fingerprint}{split.labels_crc32:08x}"
    if first.stored.columns is not None:
        fingerprint = contents_fingerprint(dataset, {*target.roles, *watched})
    counts, columns = (split.rows, split.positives), frozenset(dataset.columns)
    classes = [other for other in target.others if not other.is_regression]
    others = {other.label: count_split(dataset, other).positives for other in classes}
    return Summary(day, target.label, fingerprint, *counts, columns, values, dataset.files, others)


def read_whole(dataset: Dataset, features: Mapping[str, FeatureConfig]) -> None:
    """Raises InputError for a fault in any row."""
    columns = [column for column in features if column in dataset.columns]
    for file, raw in dataset.chunks(columns):
        with file.named_in_errors():
            for column in columns:
                watched_values(column, raw[column], features[column])
