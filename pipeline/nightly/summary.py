"""What the checks know of one day: its counts, and a sample of each feature."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.config_features import FeatureConfig
from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.derived import TEXT_ROWS
from crossfuse.pipeline.data.ids import distinct_ids, id_keys
from crossfuse.pipeline.data.lists import as_vectors, list_items, split_lists
from crossfuse.pipeline.data.numbers import as_floats
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.data.sample import sample_rows
from crossfuse.pipeline.data.schema import check_columns
from crossfuse.pipeline.data.split import count_split
from crossfuse.pipeline.data.target import Target
from crossfuse.pipeline.data.text import Texts
from crossfuse.pipeline.data.times import as_timestamps

SAMPLE_ROWS, WATCHED_WORDS = 100_000, 32
_AMOUNT = FeatureConfig.model_validate("number")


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
    """`features` has those that the day's files store, and so not the folders' names."""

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
    # An amount is watched as a feature is.
    watched |= {each.label: _AMOUNT for each in target.each if each.is_regression}
    stored = [column for column in watched if column in dataset.files[0].schema.names]
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    nulls, rows = dict.fromkeys(stored, 0), 0
    for file, raw in sample_rows(dataset, [target.label, *stored], SAMPLE_ROWS):
        rows += len(raw)
        with file.named_in_errors():
            for column in stored:
                present, absent = _present(column, raw[column], watched[column])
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
    counts, columns = (split.rows, split.positives), frozenset(dataset.columns)
    others = {
        other.label: count_split(dataset, other).positives
        for other in target.others
        if not other.is_regression
    }
    return Summary(day, target.label, fingerprint, *counts, columns, values, dataset.files, others)


def read_whole(dataset: Dataset, features: Mapping[str, FeatureConfig]) -> None:
    """Raises InputError for a fault in any row."""
    columns = [column for column in features if column in dataset.columns]
    for file, group in dataset.groups():
        with file.named_in_errors():
            for raw in file.read(group, columns):
                for column in columns:
                    _present(column, raw[column], features[column])


def _present(column: str, values: pa.Array, feature: FeatureConfig) -> tuple[np.ndarray, int]:
    """The values that aren't null, and how many rows have none."""
    kind = feature.kind
    if kind == "time":
        # Only its nulls are watched. Times are new each day, and a sample's hours are not even.
        values = pc.multiply(pc.hour(as_timestamps(column, values)), 0)
    elif feature.separator:
        values = split_lists(column, values, feature.separator)
    elif feature.length:
        values = pa.array(np.linalg.norm(as_vectors(column, values, feature.length), axis=0))
    if feature.field_kind == "number":
        numbers = as_floats(column, values)
        return numbers[~np.isnan(numbers)], int(np.isnan(numbers).sum())
    if kind == "text":
        # Most texts are new each day, so their first words are what is compared.
        pieces = (values[start : start + TEXT_ROWS] for start in range(0, len(values), TEXT_ROWS))
        values = pa.concat_arrays([Texts(column, piece).tokens(WATCHED_WORDS) for piece in pieces])
        kind = "ids"
    items, lengths = list_items(values) if kind == "ids" else (values, None)
    ids, places = distinct_ids(column, items)
    is_valid = ids.is_valid().to_numpy(zero_copy_only=False)[places]
    absent = ~is_valid if lengths is None else lengths == 0
    return id_keys(ids)[places][is_valid], int(absent.sum())
