"""Compares a day with recent good days.

A change counts only if it is large, beyond chance, well beyond that column's usual changes, and
there against every one of those days. So a weekend passes once one weekend has.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from crossfuse.pipeline.config.nightly import Check, ChecksConfig
from crossfuse.pipeline.metrics.intervals import Estimate, Interval
from crossfuse.pipeline.nightly.summary import Summary, Values

# In standard errors. Chance goes past it once in 16,000 tries.
CHANCE = 4.0
# A change warns from this share of the size at which it stops.
WARNING_SHARE = 0.4
# A change counts from this many times the 90th percentile of that column's earlier changes.
USUAL_FACTOR, LEAST_HISTORY = 2, 5
# Fewer ids than this may be a weekday or a release, which are meant to change.
MANY_IDS = 20
# Numbers that move but keep their size are more likely a clock than other units.
UNITS_FACTOR = 1.5
# The labels have come loose if the champion keeps less than this share of its lead over chance.
SIGNAL_SHARE = 0.25
# Files of a few rows can be equal by chance.
COPIED_SHARE = 0.1


@dataclass(frozen=True)
class Finding:
    check: Check
    column: str | None
    level: Literal["warning", "stop"]
    text: str


@dataclass(frozen=True)
class Shift:
    """One feature's null share, drift and new ids, beside those of the most similar good day."""

    column: str
    nulls: float
    usual_nulls: float
    distance: float | None
    unseen: float | None


class Checked(NamedTuple):
    """`changes` has the size of every change, however small, by its check and column."""

    findings: list[Finding]
    shifts: list[Shift]
    changes: dict[str, float]


@dataclass(frozen=True)
class _Change:
    """A difference from the most similar good day. From the size `limit`, it stops the day."""

    check: Check
    column: str | None
    size: float
    limit: float
    text: str
    is_beyond_chance: bool = True
    may_stop: bool = True

    @property
    def key(self) -> str:
        return f"{self.check} {self.column or ''}"

    def findings(self, history: Sequence[Mapping[str, float]]) -> list[Finding]:
        earlier = [changes[self.key] for changes in history if self.key in changes]
        usual = np.quantile(earlier, 0.9, method="lower") if len(earlier) >= LEAST_HISTORY else 0
        bound = max(WARNING_SHARE * self.limit, USUAL_FACTOR * usual)
        if not self.is_beyond_chance or self.size < bound:
            return []
        stops = self.may_stop and self.size >= self.limit
        return [Finding(self.check, self.column, "stop" if stops else "warning", self.text)]


def check_day(
    day: Summary,
    recent: Sequence[Summary],
    features: Sequence[str],
    config: ChecksConfig,
    history: Sequence[Mapping[str, float]] = (),
) -> Checked:
    """Takes the `recent` good days in date order, and the `history` of good days' changes."""
    findings = [*_schema(day, recent, features), *_copies(day, recent)]
    if not recent:
        return Checked(findings, [], {})
    changes, shifts = [_rows(day, recent, config), _label_rate(day, recent, config)], []
    for label in day.other_positives:
        own, *others = (
            replace(s, label=label, positives=s.other_positives[label]) for s in (day, *recent)
        )
        changes.append(_label_rate(own, others, config))
    findings += [finding for change in changes for finding in change.findings(history)]
    for column, values in day.features.items():
        if usual := [other.features[column] for other in recent if column in other.features]:
            feature = _Feature(column, values, usual, _effect(column, recent), config)
            shifts.append(feature.shift)
            changes += (own_changes := [feature.nulls(), *feature.new_ids(), *feature.drift()])
            found = {c.check: c.findings(history) for c in own_changes}
            if column not in config.ignore:
                # New ids are drift too.
                findings += found["nulls"] + (found.get("unseen") or found.get("drift", []))
    return Checked(findings, shifts, {change.key: change.size for change in changes})


def check_signal(auc: Estimate, usual: Interval | None, label: str) -> list[Finding]:
    """Stops a day on which the champion ranks at about chance: its labels may be shuffled."""
    lead, least = (usual.value - 0.5, usual.low) if usual else (0, 0.5)
    has_fallen = auc.value + CHANCE * np.linalg.norm(auc.errors) < max(least, 0.5)
    if not has_fallen or auc.value >= 0.5 + SIGNAL_SHARE * max(lead, 0):
        return []
    before = f", against {usual.value:.3f} when it was promoted" if usual else ""
    text = f"The champion's AUC on {label!r} is {auc.value:.3f}{before}. Are the labels in line?"
    return [Finding("label_signal", label, "stop", text)]


def softened(findings: Sequence[Finding], config: ChecksConfig) -> list[Finding]:
    """Turns the stops of `checks.warn_only` into warnings, and sorts the stops first."""
    found = [replace(f, level="warning") if f.check in config.warn_only else f for f in findings]
    return sorted(found, key=lambda finding: finding.level != "stop")


def _schema(day: Summary, recent: Sequence[Summary], features: Sequence[str]) -> Iterator[Finding]:
    earlier = [other for other in recent if other.date < day.date]
    if not earlier:
        return
    last = earlier[-1]
    for column in sorted(last.columns - day.columns):
        level: Literal["warning", "stop"] = "stop" if column in features else "warning"
        yield Finding("schema", column, level, f"{column!r} is gone. {last.date} had it.")
    for column in sorted(day.columns - last.columns):
        use = "" if column in features else " To learn from it, add it to the config's features."
        yield Finding("schema", column, "warning", f"{column!r} is new since {last.date}.{use}")


def _copies(day: Summary, recent: Sequence[Summary]) -> Iterator[Finding]:
    """Finds files that copy others, as when a job ran twice. Their rows would be learnt twice."""
    seen = {f.footer_digest: f for other in recent if other.date < day.date for f in other.files}
    pairs = [(file, seen.setdefault(file.footer_digest, file)) for file in day.files]
    if copies := [
        (a, b)
        for a, b in pairs
        if a is not b and not len(b.stored.deleted) and a.read_head() == b.read_head()
    ]:
        rows, (copy, original) = sum(sum(file.group_rows) for file, _ in copies), copies[0]
        text = f"{rows:,} of {day.rows:,} rows are repeats: {copy.path} copies {original.path}."
        yield Finding("rows", None, "stop" if rows >= COPIED_SHARE * day.rows else "warning", text)


def _effect(column: str, recent: Sequence[Summary]) -> float:
    """The good days' design effect. A faulty day's own could hide its fault."""
    return median(summary.effects.get(column, 1.0) for summary in recent)


def _rows(day: Summary, recent: Sequence[Summary], config: ChecksConfig) -> _Change:
    like = min(recent, key=lambda other: abs(math.log(day.rows / other.rows)))
    chance = CHANCE * math.sqrt(day.rows + like.rows)
    return _Change(
        "rows",
        None,
        abs(math.log(day.rows / like.rows)),
        math.log(config.rows),
        f"The day has {day.rows:,} rows, against {like.rows:,} on {like.date}.",
        abs(day.rows - like.rows) > chance,
        day.rows < like.rows,
    )


def _label_rate(day: Summary, recent: Sequence[Summary], config: ChecksConfig) -> _Change:
    def log_odds(summary: Summary) -> float:
        return math.log((summary.positives + 0.5) / (summary.rows - summary.positives + 0.5))

    like = min(recent, key=lambda other: abs(log_odds(day) - log_odds(other)))
    text = (
        f"{day.positives / day.rows:.2%} of {day.label!r} is positive "
        f"({day.positives:,} rows), against {like.positives / like.rows:.2%} on {like.date}."
    )
    size, effect = abs(log_odds(day) - log_odds(like)), _effect(day.label, recent)
    differ = _shares_differ(day.positives, day.rows, like.positives, like.rows, effect)
    return _Change("label_rate", day.label, size, math.log(config.label_rate), text, differ)


class _Feature:
    def __init__(
        self, column: str, now: Values, usual: Sequence[Values], effect: float, config: ChecksConfig
    ) -> None:
        self._column, self._now, self._effect, self._config = column, now, effect, config
        self._like_in_nulls = min(usual, key=lambda v: abs(v.nulls / v.rows - now.nulls / now.rows))
        self._usual = [values for values in usual if values.present and now.present]
        distances = [_distance(now, values, effect) for values in self._usual]
        self._like = self._usual[int(np.argmin(distances))] if distances else now
        self.shift = Shift(
            column,
            now.nulls / now.rows,
            self._like_in_nulls.nulls / self._like_in_nulls.rows,
            min(distances, default=None),
            _unseen(now, self._usual) if distances and not now.is_number else None,
        )

    def nulls(self) -> _Change:
        now, like, shift = self._now, self._like_in_nulls, self.shift
        return _Change(
            "nulls",
            self._column,
            abs(shift.nulls - shift.usual_nulls) if now.present or not like.present else 1,
            self._config.nulls,
            f"{self._column!r} is {shift.nulls:.1%} null, against {shift.usual_nulls:.1%}.",
            _shares_differ(now.nulls, now.rows, like.nulls, like.rows, self._effect),
            shift.nulls > shift.usual_nulls,
        )

    def new_ids(self) -> Iterator[_Change]:
        if (unseen := self.shift.unseen) is None:
            return
        *earlier, last = self._usual
        # Without two days to compare, the share of ids seen once is how many should be new.
        seen_once = int(last.counts[last.counts < 2 * self._effect].sum())
        usual = _unseen(last, earlier) if earlier else seen_once / last.present
        ids, usual_ids = self._now.present, last.present
        yield _Change(
            "unseen",
            self._column,
            unseen - usual,
            self._config.unseen,
            f"{unseen:.0%} of the ids in {self._column!r} are new, against {usual:.0%}.",
            _shares_differ(unseen * ids, ids, usual * usual_ids, usual_ids, self._effect),
            bool(earlier) and len(last.distinct) >= MANY_IDS,
        )

    def drift(self) -> Iterator[_Change]:
        now, like, distance = self._now, self._like, self.shift.distance
        # A column with one value a day is a calendar.
        if distance is None or all(len(values.distinct) == 1 for values in self._usual):
            return
        text = f"{self._column!r} has drifted by {distance:.2f}"
        if len(now.distinct) == 1 and _shares_differ(
            now.present, now.present, like.counts.max(), like.present, self._effect
        ):
            text = f"{self._column!r} has one value, against {len(like.distinct):,}."
            # A release's number has several values only while it rolls out.
            may_stop = all(len(values.distinct) > 1 for values in self._usual)
        elif now.is_number:
            sizes = _typical_size(now), _typical_size(like)
            text += f": its typical size is {sizes[0]:.4g}, against {sizes[1]:.4g}."
            may_stop = max(sizes) > UNITS_FACTOR * min(sizes)
        else:
            text, distance, may_stop = f"{text}.", distance / 2, False
        yield _Change("drift", self._column, distance, self._config.drift, text, may_stop=may_stop)


def _shares_differ(hits: float, total: int, others: float, other_total: int, effect: float) -> bool:
    """A likelihood-ratio test, which unlike the normal one holds for a handful of hits."""
    table = np.array([[hits, total - hits], [others, other_total - others]]) / effect
    expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
    filled = table > 0
    return bool(2 * table[filled] @ np.log(table[filled] / expected[filled]) > CHANCE**2)


def _unseen(now: Values, usual: Sequence[Values]) -> float:
    is_known = np.isin(now.distinct, np.concatenate([values.distinct for values in usual]))
    return float(now.counts[~is_known].sum() / now.present)


def _distance(now: Values, usual: Values, effect: float) -> float:
    """How far a feature has drifted, from 0 to 1, less what chance explains.

    For numbers it is Kolmogorov and Smirnov's, also without the zeros, which new units leave in
    place. For ids it is the share of the lookups that would have to move.
    """
    union = np.union1d(now.distinct, usual.distinct)
    counts = np.zeros((2, len(union)))
    for row, values in zip(counts, (now, usual), strict=True):
        row[np.searchsorted(union, values.distinct)] = values.counts / effect
    if now.is_number:
        return max(_widest_gap(counts), _widest_gap(counts[:, union != 0]))
    shares, noise = counts / counts.sum(1, keepdims=True), (1 / counts.sum(1)).sum()
    by_chance = 2 * np.sqrt(counts.sum(0) / counts.sum() * noise)
    return float((np.abs(shares[0] - shares[1]) - by_chance).clip(min=0).sum() / 2)


def _widest_gap(counts: np.ndarray) -> float:
    if not (totals := counts.sum(1, keepdims=True)).all():
        return 0.0
    gap = np.abs(np.diff(counts.cumsum(1) / totals, axis=0)).max()
    return max(float(gap - CHANCE / 2 * np.sqrt((1 / totals).sum())), 0.0)


def _typical_size(values: Values) -> float:
    sizes = np.repeat(np.abs(values.distinct), values.counts)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
