"""Samples a data set, and profiles each of its columns."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.profile.column_profile import ColumnProfile, SampledColumn
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.data.sources.schema import column_families
from crossfuse.pipeline.errors import InputError, did_you_mean

SAMPLE_ROWS = 200_000
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def profile_columns(
    dataset: Dataset,
    target: Target,
    ignore: Sequence[str],
    kinds: Mapping[str, Role] = {},
    keep: Sequence[str] = (),
) -> list[ColumnProfile]:
    """`kinds` are the user's choices. Columns in `keep` are never dropped as leaks or row ids."""
    for column in (*ignore, *kinds, *keep):
        if column not in dataset.columns:
            hint = did_you_mean(column, dataset.columns)
            raise InputError(f"{dataset.name} has no column {column!r}.{hint}")
    for column in {*kinds, *keep} & {*ignore, *target.roles}:
        raise InputError(f"{column!r} can't be a feature, as it is a label or is left out.")
    check_columns(dataset, kinds)
    # pandas stores a shuffled frame's index, which gives away how the rows were once sorted.
    indexes = [name for name in dataset.columns if _PANDAS_INDEX.fullmatch(name)]
    columns = [name for name in dataset.columns if name not in (*target.roles, *ignore, *indexes)]
    families = {column: column_families(dataset, column) for column in columns}
    usable = [c for c in columns if not any(f.endswith("other") for f in families[c])]
    sample = list(sample_rows(dataset, [target.label, *usable], SAMPLE_ROWS))
    labels = np.concatenate([target.labels(chunk) for _, chunk in sample])
    labels = labels.astype(np.float64 if target.is_regression else bool)

    def profile_of(column: str) -> ColumnProfile:
        if column not in usable:
            return ColumnProfile(column, None, "of a type that can't be a feature")
        sampled = SampledColumn(dataset, column, families[column], sample, labels, column in keep)
        return sampled.profile(kinds.get(column))

    profiles = [*map(profile_of, columns)]
    profiles += [ColumnProfile(name, None, "pandas' row numbers") for name in indexes]
    if not any(profile.feature for profile in profiles):
        reasons = "".join(f"; {profile.column!r} is {profile.note}" for profile in profiles[:5])
        raise InputError(f"{dataset.name} has no column to learn from{reasons}. Add some.")
    return profiles
