"""Which days are good. Each is checked once, and again only if it or the checks change."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import lru_cache
from itertools import islice

import numpy as np

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.ids import row_keys
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.intervals import labelled_rows, numbered_groups
from crossfuse.pipeline.nightly.checks import Finding, Shift, check_day, check_signal, softened
from crossfuse.pipeline.nightly.day_split import DaySplit
from crossfuse.pipeline.nightly.days import Day
from crossfuse.pipeline.nightly.decisions import Decisions
from crossfuse.pipeline.nightly.gate import FEW_ROWS
from crossfuse.pipeline.nightly.gate_rows import read_gate_columns, readable_by
from crossfuse.pipeline.nightly.lineage import Champion
from crossfuse.pipeline.nightly.summary import SAMPLE_ROWS, Summary, read_whole, summarise
from crossfuse.pipeline.storage.checksummed import DamagedError, read_checksummed, write_checksummed
from crossfuse.pipeline.storage.locations import Folder

RECENT_DAYS, HISTORY_DAYS, WEEK = 7, 28, timedelta(7)


@dataclass(frozen=True)
class DayStatus:
    """A day's findings. `stamp` and `settings` identify the files and the checks that gave them.

    `accepted_as` is the stamp of earlier files with the same rows, which a person accepted.
    """

    stamp: str
    settings: int
    fingerprint: str = ""
    rows: int = 0
    positives: int = 0
    findings: list[Finding] = field(default_factory=list)
    shifts: list[Shift] = field(default_factory=list)
    filter: str | None = None
    accepted_as: str | None = None
    changes: dict[str, float] = field(default_factory=dict)

    @property
    def stops(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "stop"]

    @property
    def is_readable(self) -> bool:
        return not any(stop.check == "schema" for stop in self.stops)


class DayStatuses:
    def __init__(
        self,
        folder: Folder,
        config: Config,
        target: Target,
        ready: Mapping[date, Day],
        decisions: Decisions,
    ) -> None:
        assert config.features is not None
        self._folder, self._config, self._features = folder / "days", config, config.features
        self.target, self.ready, self._decisions = target, ready, decisions
        self._known: dict[date, DayStatus | None] = {}
        self._opened = lru_cache(2 * RECENT_DAYS)(lambda day: ready[day].open(config))
        self._summary = lru_cache(2 * RECENT_DAYS)(self._summarise)
        kinds = {column: feature.kind for column, feature in self._features.items()}
        accepted = sorted(str(d) for d in ready if decisions.accepted.get(d) == ready[d].stamp)
        settings = [config.checks.model_dump(), kinds, target.roles, target.positive, accepted]
        settings.append(config.gate.model_dump(include={"slices", "group"}))
        self._filter = config.data.filter
        settings += [str(config.data.max_unusable)] if config.data.max_unusable else []
        self._settings = zlib.crc32(json.dumps(settings, sort_keys=True).encode())

    def __getitem__(self, day: date) -> DayStatus:
        status = self._stored(day)
        assert status is not None
        return status

    def is_skipped(self, day: date) -> bool:
        return day in self._decisions.skipped

    def is_accepted(self, day: date) -> bool:
        if (stamp := self._decisions.accepted.get(day)) is None:
            return False
        status = self._stored(day)
        return stamp in (self.ready[day].stamp, status and status.accepted_as)

    def is_good(self, day: date) -> bool:
        if day not in self.ready or self.is_skipped(day) or (status := self._stored(day)) is None:
            return False
        return not status.stops or (self.is_accepted(day) and status.is_readable)

    def has_rows_of(self, cut: DaySplit | None) -> bool:
        """Whether the rows that a model was judged on can still be told from those it learnt."""
        return cut is not None and self.is_good(cut.day) and cut.fits(self.open(cut.day))

    def open(self, day: date) -> Dataset:
        return self._opened(day)

    def check(self, days: Iterable[date], champion: Champion | None) -> None:
        due = [day for day in days if not self.is_skipped(day) and self._stored(day) is None]
        learnt = champion.lineage.days if champion else {}
        for day in [day for day in due if day in learnt]:
            # The champion vouches for its days, as long as they are what it learnt.
            status = self._check(day, [], None)
            if learnt[day] in (None, status.fingerprint):
                self._store(day, status)
                due.remove(day)
        if due and not any(map(self.is_good, self.ready)):
            standard = self._most_typical(due[-RECENT_DAYS:])
            due.sort(key=lambda day: day != standard)
        for day in due:
            self._store(day, self._check(day, self._recent(day), champion))

    def mark_bad(self, error: InputError) -> bool:
        """Rereads the day that a training's error names. True if it is now marked as bad."""
        for day in filter(self.is_good, list(self._known)):
            if self.ready[day].is_named_in(str(error)):
                try:
                    # The error may have been a worker's own, such as a wrong key.
                    read_whole(self.open(day), self._features)
                except InputError as fault:
                    findings = [_unreadable(fault), *self[day].findings]
                    self._store(day, replace(self[day], findings=findings))
                    return True
        return False

    def _check(self, day: date, recent: Sequence[Summary], champion: Champion | None) -> DayStatus:
        stamp = self.ready[day].stamp
        try:
            summary = self._summary(day)
            read_gate_columns(self.open(day), self._config.gate)
            history = [self[other].changes for other in islice(self._before(day), HISTORY_DAYS)]
            findings, shifts, changes = check_day(
                summary, recent, list(self._features), self._config.checks, history
            )
            findings += self._check_signal(day, champion) if champion else []
        except InputError as error:
            return DayStatus(stamp, self._settings, findings=[_unreadable(error)])
        findings = softened(findings, self._config.checks)
        counts = summary.fingerprint, summary.rows, summary.positives
        return DayStatus(
            stamp, self._settings, *counts, findings, shifts, self._filter, changes=changes
        )

    def _check_signal(self, day: date, champion: Champion) -> list[Finding]:
        model, group, labels, logits, keys = champion.predictor, self._config.gate.group, [], [], []
        columns = [*model.encoders.roles, *filter(None, [group])]
        dataset = self.open(day).with_nulls_for(columns)
        for file, raw in sample_rows(dataset, [self.target.label, *columns], SAMPLE_ROWS):
            with file.named_in_errors():
                labels.append(self.target.labels(raw))
                logits.append(model.logits(readable_by(model, raw)))
                keys += [row_keys(group, raw[group])] if group else []
        weights = np.ones(sum(map(len, labels)))
        groups = numbered_groups(np.concatenate(keys)) if group else None
        rows = labelled_rows(self.target.is_regression, np.concatenate(labels), weights, groups)
        if rows.rarer_class < FEW_ROWS:
            return []
        auc = rows.auc(np.concatenate(logits))
        return check_signal(auc, champion.lineage.auc, self.target.label)

    def _before(self, day: date) -> Iterator[date]:
        """The earlier good days, from the latest."""
        return (
            other for other in reversed(list(self.ready)) if other < day and self.is_good(other)
        )

    def _recent(self, day: date) -> list[Summary]:
        """The good days just before it and those of its weekday or, without any, just after."""
        same_weekday = filter(self.is_good, (day - WEEK * weeks for weeks in (1, 2)))
        days = {*islice(self._before(day), RECENT_DAYS), *same_weekday}
        after = (other for other in self.ready if other > day and self.is_good(other))
        return self._readable(sorted(days)) or self._readable(islice(after, RECENT_DAYS))

    def _most_typical(self, days: Sequence[date]) -> date | None:
        """The day that most others agree with, as a baseline while there is no good day yet."""
        summaries, checks = self._readable(days), self._config.checks

        def disagreements(anchor: Summary) -> int:
            found = (softened(check_day(day, [anchor], [], checks)[0], checks) for day in summaries)
            return sum(any(finding.level == "stop" for finding in each) for each in found)

        return min(summaries, key=disagreements).date if summaries else None

    def _readable(self, days: Iterable[date]) -> list[Summary]:
        summaries = []
        for day in days:
            with suppress(InputError):
                summaries.append(self._summary(day))
        return summaries

    def _summarise(self, day: date) -> Summary:
        return summarise(day, self.open(day), self.target, self._features, self._config.gate.group)

    def _stored(self, day: date) -> DayStatus | None:
        """A day's stored status, or None if its files or the checks it failed have changed."""
        if day not in self._known:
            self._known[day] = None
            if status := self._read(day):
                is_current = status.rows and (status.settings == self._settings or not status.stops)
                is_same = status.stamp == self.ready[day].stamp and status.filter == self._filter
                if is_current and is_same:
                    self._known[day] = status
        return self._known[day]

    def _read(self, day: date) -> DayStatus | None:
        with suppress(DamagedError):
            return read_checksummed(self._folder, f"{day}.json", DayStatus)
        return None

    def _store(self, day: date, status: DayStatus) -> None:
        accepted = self._decisions.accepted.get(day)
        earlier = self._read(day) if accepted else None
        if earlier and accepted in (earlier.stamp, earlier.accepted_as):
            is_same = status.fingerprint == earlier.fingerprint != ""
            status = replace(status, accepted_as=accepted if is_same else None)
        write_checksummed(self._folder, f"{day}.json", status)
        self._known[day] = status


def _unreadable(error: InputError) -> Finding:
    return Finding("schema", None, "stop", str(error))
