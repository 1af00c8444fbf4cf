"""Samples a data set, and profiles each of its columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crossfuse.pipeline.data.features.column_types import with_guessed_types, with_types
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.profile.column_profile import ColumnProfile, SampledColumn
from crossfuse.pipeline.data.profile.task_setup import Found, find_group, find_time, with_histories
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.data.sources.schema import column_families
from crossfuse.pipeline.errors import InputError, did_you_mean

SAMPLE_ROWS = 200_000
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


@dataclass(frozen=True)
class Profile:
    """Each column's entry, and the columns that seem to be the rows' time and their group."""

    columns: list[ColumnProfile]
    typed: Dataset
    time: Found | None = None
    group: Found | None = None


def profile_columns(
    dataset: Dataset,
    target: Target,
    ignore: Sequence[str],
    kinds: Mapping[str, Role] = {},
    keep: Sequence[str] = (),
    finds_task: bool = False,
    time: str | None = None,
) -> Profile:
    """`kinds` are the user's choices. Columns in `keep` are never dropped as leaks or row ids.

    With `finds_task`, it looks for a `time` and a group, unless they are given.
    """
    for column in (*ignore, *kinds, *keep):
        if column not in dataset.columns:
            hint = did_you_mean(column, dataset.columns)
            raise InputError(f"{dataset.name} has no column {column!r}.{hint}")
    for column in {*kinds, *keep} & {*ignore, *target.roles}:
        raise InputError(f"{column!r} can't be a feature, as it is a label, the group or left out.")
    wanted = {*dataset.own_columns, *kinds, *keep}
    candidates = [name for name in dataset.columns if name in wanted]
    unknown = [c for c in candidates if c not in (*target.roles, *ignore, *kinds)]
    dataset = with_guessed_types(with_types(dataset, kinds), unknown)
    check_columns(dataset, kinds)
    # pandas stores a shuffled frame's index, which gives away how the rows were once sorted.
    indexes = [name for name in dataset.columns if _PANDAS_INDEX.fullmatch(name)]
    columns = [name for name in candidates if name not in (*target.roles, *ignore, *indexes)]
    families = {column: column_families(dataset, column) for column in columns}
    usable = [c for c in columns if not any(f.endswith("other") for f in families[c])]
    sample = list(sample_rows(dataset, [target.label, *usable, *filter(None, [time])], SAMPLE_ROWS))
    labels = np.concatenate([target.labels(chunk) for _, chunk in sample])
    labels = labels.astype(np.float64 if target.is_regression else bool)

    def sampled(name: str) -> SampledColumn:
        return SampledColumn(dataset, name, families.get(name, {}), sample, labels, name in keep)

    every = [*map(sampled, usable)]
    profiles = [column.profile(kinds.get(column.name)) for column in every]
    found_time = find_time(every, profiles) if finds_task and every and time is None else None
    time, group = found_time.column if found_time else time, None
    if finds_task and target.group is None:
        others = [c for c in every if c.name != time and c.name not in kinds]
        group = find_group(others, sampled(time) if time else None)
    if group:
        place = usable.index(group.column)
        profiles[place] = ColumnProfile(
            group.column, None, "the rows' group. To use it, add --keep"
        )
    by_name = {profile.column: profile for profile in with_histories(every, profiles)}
    unusable = "of a type that can't be a feature"
    profiles = [by_name.get(name) or ColumnProfile(name, None, unusable) for name in columns]
    profiles += [ColumnProfile(name, None, "pandas' row numbers") for name in indexes]
    if not any(profile.feature for profile in profiles):
        reasons = "".join(f"; {profile.column!r} is {profile.note}" for profile in profiles[:5])
        raise InputError(f"{dataset.name} has no column to learn from{reasons}. Add some.")
    return Profile(profiles, dataset, found_time, group)
