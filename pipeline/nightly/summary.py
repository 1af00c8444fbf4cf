"""What the checks know of one day: its counts, and a sample of each feature."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial

import numpy as np

from crossfuse.pipeline.data.features.ids import row_keys
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.row_hashes import contents_fingerprint, value_hashes
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.features.watched_values import watched_values
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile, RowGroup
from crossfuse.pipeline.data.sources.sample import SampledGroup, sample_rows, sampled_groups
from crossfuse.pipeline.data.sources.scans import scan, scan_tasks
from crossfuse.pipeline.metrics.intervals import design_effect, numbered_groups

SAMPLE_ROWS, EFFECT_ROWS = 100_000, 30_000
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

    @classmethod
    def merged(cls, parts: Sequence["Values"]) -> "Values":
        distinct, places = np.unique(
            np.concatenate([part.distinct for part in parts]), return_inverse=True
        )
        counts = np.bincount(places, np.concatenate([part.counts for part in parts]))
        rows, nulls = sum(part.rows for part in parts), sum(part.nulls for part in parts)
        return cls(rows, nulls, parts[0].is_number, distinct, counts.astype(np.int64))


@dataclass(frozen=True)
class Summary:
    """A day's counts and samples. `features` leaves out columns that come from folder names.

    `effects` has each column's design effect, if the rows have groups.
    """

    date: date
    label: str
    fingerprint: str
    rows: int
    positives: int
    columns: frozenset[str]
    features: dict[str, Values]
    files: tuple[DataFile, ...]
    other_positives: dict[str, int]
    effects: dict[str, float] = field(default_factory=dict)


def summarise(
    day: date,
    dataset: Dataset,
    target: Target,
    features: Mapping[str, FeatureConfig],
    group: str | None = None,
) -> Summary:
    """Raises InputError for whatever would stop a training run, as far as a sample shows."""
    watched = {column: f for column, f in features.items() if column in dataset.columns}
    check_columns(dataset, target.roles | {column: f.role for column, f in watched.items()})
    split = count_split(dataset, target)
    # A numeric label is watched as a feature is.
    watched |= {each.label: _NUMBER for each in target.each if each.is_regression}
    first = dataset.files[0]
    stored = [c for c in watched if c in first.layout.types or first.partitions.get(c, "") is None]
    groups = sampled_groups(dataset, columns_read := [target.label, *stored], SAMPLE_ROWS)
    sampled = [
        *scan_tasks(partial(_sampled, columns_read, {c: watched[c] for c in stored}), groups)
    ]
    values = {column: Values.merged([each[column] for each in sampled]) for column in stored}
    # With the labels, since correcting some can leave a footer as it was.
    fingerprint = f"{dataset.fingerprint}{split.labels_crc32:08x}"
    if first.stored.is_in_table:
        fingerprint = contents_fingerprint(dataset, {*target.roles, *watched})
    counts, columns = (split.rows, split.positives), frozenset(dataset.columns)
    classes = [other for other in target.others if not other.is_regression]
    others = {other.label: count_split(dataset, other).positives for other in classes}
    effects = {}
    if group is not None and group in dataset.columns:
        effects = _design_effects(dataset, group, [target.label, *others, *stored])
    return Summary(
        day, target.label, fingerprint, *counts, columns, values, dataset.files, others, effects
    )


def _design_effects(dataset: Dataset, group: str, columns: list[str]) -> dict[str, float]:
    found, weights = [], []
    for file, raw in sample_rows(dataset, [group, *columns], EFFECT_ROWS):
        with file.named_in_errors():
            groups = numbered_groups(row_keys(group, raw[group]))
            hashes = (value_hashes(column, raw[column]) for column in columns)
            found.append([design_effect(groups, own) for own in hashes])
        weights.append(len(raw))
    return dict(zip(columns, np.average(found, 0, weights).tolist(), strict=True))


def _sampled(
    columns: list[str], features: Mapping[str, FeatureConfig], groups: list[SampledGroup]
) -> dict[str, Values]:
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    nulls, rows = dict.fromkeys(features, 0), 0
    for group in groups:
        with group.file.named_in_errors():
            for raw in group.chunks(columns):
                rows += len(raw)
                for column, feature in features.items():
                    present, absent = watched_values(column, raw[column], feature)
                    pieces[column].append(present)
                    nulls[column] += absent
    return {
        column: Values(
            rows,
            nulls[column],
            feature.field_kind == "number",
            *np.unique(np.concatenate(pieces[column]), return_counts=True),
        )
        for column, feature in features.items()
    }


def read_whole(dataset: Dataset, features: Mapping[str, FeatureConfig]) -> None:
    """Raises InputError for a fault in any row."""
    own = {column: f for column, f in features.items() if column in dataset.columns}
    scan(partial(_read_group, own), dataset.groups(), lambda _: f"readable {own}")


def _read_group(features: Mapping[str, FeatureConfig], rows: RowGroup) -> bool:
    with rows.file.named_in_errors():
        for raw in rows.chunks([*features]):
            for column, feature in features.items():
                watched_values(column, raw[column], feature)
    return True
