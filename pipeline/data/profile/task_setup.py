"""Finds what makes a data set a log: its time, its groups, and lists that are histories."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.ids import distinct_ids, row_keys
from crossfuse.pipeline.data.features.lists import list_items
from crossfuse.pipeline.data.features.times import as_days
from crossfuse.pipeline.data.profile.column_profile import (
    DATE_FOLDER,
    ColumnProfile,
    SampledColumn,
)
from crossfuse.pipeline.errors import InputError

_EVENT_TIME = re.compile(
    r"((event|request|impression|click|order|log)[\W_]?)?(time|timestamp|datetime|ts|date|dt|day)"
    r"([\W_]?[mun]?s)?",
    re.IGNORECASE,
)
_GROUP = re.compile(
    r"q[\W_]?id|order|(request|req|order|session|query|search|srch|impression|auction|basket|"
    r"page[\W_]?view|pv)[\W_]?(id|uuid|key|no|number)",
    re.IGNORECASE,
)
# With fewer, the latest tenth of the rows can't be told apart by their time.
LEAST_TIMES, LEAST_GROUPS, LEAST_ITEMS = 7, 100, 20
NEARLY_ALL = 0.99
GROUP_DAYS, LARGEST_MEAN_GROUP = 1 / 24, 2000


@dataclass(frozen=True)
class Found:
    column: str
    reason: str


def find_time(columns: Sequence[SampledColumn], profiles: Sequence[ColumnProfile]) -> Found | None:
    """The column that says when each row happened, which a sign-up date or the like does not."""
    days = {}
    for column, profile in zip(columns, profiles, strict=True):
        folder = column.dataset.files[0].partitions.get(column.name)
        is_time = profile.is_time or re.match(DATE_FOLDER, folder or "")
        if is_time and (own := _days(column)) is not None:
            days[column.name] = own
    partitions = columns[0].dataset.files[0].partitions
    folders = [name for name in days if name in partitions]
    for name in sorted(days, key=lambda name: name in folders):
        if len(np.unique(days[name])) < LEAST_TIMES:
            continue
        if name in folders:
            return Found(name, "the folders' date")
        if folders:
            if (np.abs(days[name] - days[folders[0]] - 0.5) <= 1.5).mean() >= NEARLY_ALL:
                return Found(name, "it agrees with the folders' dates")
        elif _EVENT_TIME.fullmatch(name):
            return Found(name, "by its name, it is the time of each row")
        elif (np.diff(days[name]) >= 0).mean() >= NEARLY_ALL:
            return Found(name, "the rows are in its order")
    return None


def find_group(columns: Sequence[SampledColumn], time: SampledColumn | None) -> Found | None:
    """A column whose values each mark a few rows, and that is named or timed as a request is."""
    days = _days(time) if time else None
    # Within one day, or with dates alone, a user's rows would look like a request's.
    if days is not None and (np.ptp(days) < 2 or (days % 1 == 0).all()):
        days = None
    found: list[tuple[bool, int, Found]] = []
    for column in columns:
        is_named = bool(_GROUP.fullmatch(column.name))
        if column.is_kept or not set(column.families) <= {"text", "integer"} or not column.families:
            continue
        if not is_named and days is None:
            continue
        groups, distinct = pd.factorize(keys := _keys(column))
        size = len(groups) / len(distinct)
        if len(distinct) < LEAST_GROUPS or not 2 <= size <= LARGEST_MEAN_GROUP or not keys.all():
            continue
        reason = f"{size:.0f} rows share each value"
        if days is not None:
            times = pd.Series(days).groupby(groups)
            spans = times.transform("max") - times.transform("min")
            # A column such as the hour also has short spans, so a clock is ruled out.
            if (spans <= GROUP_DAYS).mean() >= NEARLY_ALL and (is_named or _is_no_clock(times)):
                found.append(
                    (is_named, len(distinct), Found(column.name, f"{reason}, at one time"))
                )
                continue
        if is_named:
            found.append((True, len(distinct), Found(column.name, f"by its name, and {reason}")))
    return max(found, key=lambda candidate: candidate[:2])[2] if found else None


def with_histories(
    columns: Sequence[SampledColumn], profiles: Sequence[ColumnProfile]
) -> list[ColumnProfile]:
    """Gives a list that holds another column's ids that column's table, and it as its target."""
    by_name = {profile.column: profile for profile in profiles}

    def of_kind(kind: str) -> Iterator[SampledColumn]:
        for column in columns:
            entry = by_name[column.name].feature
            if entry and entry["kind"] == kind and "separator" not in entry:
                yield column

    for lists in list(of_kind("ids")):
        pieces = [list_items(raw[lists.name]) for _, raw in lists.sample]
        items = np.concatenate([row_keys(lists.name, own) for own, _ in pieces])
        lengths = np.concatenate([own for _, own in pieces])
        counts = _shares(items)
        likeness = {c.name: _likeness(items, counts, lengths, c) for c in of_kind("id")}
        if likeness and likeness[target := max(likeness, key=lambda name: likeness[name])]:
            own, owner = by_name[lists.name], by_name[target]
            assert own.feature is not None and owner.feature is not None
            larger = max(owner.feature, own.feature, key=lambda entry: int(entry.get("size", 0)))
            by_name[target] = replace(owner, feature=larger | {"kind": "id"})
            note = f"it holds the ids of {target!r}. For attention over it, set kind: sequence"
            entry: dict[str, str | int] = {"kind": "ids", "table": target, "target": target}
            by_name[lists.name] = ColumnProfile(lists.name, entry, note)
    return [*by_name.values()]


def _likeness(
    items: np.ndarray, shares: "pd.Series[float]", lengths: np.ndarray, column: SampledColumn
) -> float:
    """How far the two distributions overlap, or 0 if that may be chance."""
    both = pd.concat([shares, _shares(keys := _keys(column))], axis=1, join="inner").to_numpy()
    if len(both) < LEAST_ITEMS or both[:, 0].sum() < 0.5:
        return 0
    if _are_digits(column):
        # Any two columns of small integers overlap. These must also agree in popularity or by row.
        expected = both.prod(1).sum() * len(items)
        matched = np.count_nonzero(items == np.repeat(keys, lengths))
        with np.errstate(invalid="ignore", divide="ignore"):
            agreement = np.corrcoef(np.log(both).T)[0, 1] * len(both) ** 0.5
        if not (agreement > 5 or matched > 1.5 * expected + 5 * expected**0.5):
            return 0
    return float(both.min(1).sum())


def _is_no_clock(times: "pd.api.typing.SeriesGroupBy") -> bool:
    """Whether groups are moments, or overlap in time. The values of a clock follow one another."""
    spans = times.agg(["min", "max"]).sort_values("min").to_numpy()
    return bool((spans[:, 0] == spans[:, 1]).mean() > 0.5 or (spans[1:, 0] < spans[:-1, 1]).any())


def _are_digits(column: SampledColumn) -> bool:
    ids = column.read(lambda values: distinct_ids(column.name, values)[0])
    return bool(pc.all(pc.match_substring_regex(ids, r"^-?\d+$")).as_py())


def _shares(keys: np.ndarray) -> "pd.Series[float]":
    return pd.Series(keys[keys != 0]).value_counts(normalize=True)


def _keys(column: SampledColumn) -> np.ndarray:
    return column.read(lambda values: pa.array(row_keys(column.name, values))).to_numpy()


def _days(column: SampledColumn) -> np.ndarray | None:
    """Its times, unless some rows have none."""
    with suppress(InputError):
        days = column.read(lambda values: pa.array(as_days(column.name, values))).to_numpy()
        return None if np.isnan(days).any() else days
    return None
