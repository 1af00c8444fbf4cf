"""Which candidates a night tries, given the good days and what the champion has learnt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.nightly.candidate import Candidate, recipe
from crossfuse.pipeline.nightly.day_status import DayStatuses
from crossfuse.pipeline.nightly.lineage import Champion, Lineage
from crossfuse.pipeline.train.checkpoint.warm_start import obstacle_to_warm_start


@dataclass(frozen=True)
class NightPlan:
    """`since` starts a backfill. `last_full_try` is the last night that tried a full retrain.

    `warm_config` is the config with the champion's defaults.
    """

    night: date
    config: Config
    warm_config: Config
    statuses: DayStatuses
    champion: Champion | None
    since: date | None
    wants_full: bool
    last_full_try: date | None

    @cached_property
    def days(self) -> list[date]:
        """The ready days that matter tonight. Without a champion, that is all of them."""
        last = max(self.night, self._lineage.newest)
        return [
            day
            for day in self.statuses.ready
            if day <= last
            and (
                self.champion is None
                or self._in_window(day, last)
                or day == self._lineage.newest
                or (self.since or self.night) <= day <= self.night
            )
        ]

    @property
    def new_days(self) -> list[date]:
        """The good days that the champion lacks, including late ones and rejected ones."""
        return [day for day in self._good if day <= self.night and day not in self._lineage.days]

    @property
    def bad_days(self) -> list[date]:
        statuses = self.statuses
        return [day for day in self.days if not (statuses.is_good(day) or statuses.is_skipped(day))]

    @property
    def wrongly_learnt(self) -> str | None:
        """Says which day the champion has learnt that was since skipped or rewritten, if any."""
        learnt, statuses = self._lineage.days, self.statuses
        for day in (day for day in self.days if day in learnt):
            if statuses.is_skipped(day):
                return f"{day} is skipped, and the champion has learnt it"
            is_watched = statuses.is_good(day) and self.config.nightly.on_rewrite == "retrain"
            if is_watched and learnt[day] not in (None, statuses[day].fingerprint):
                return f"{day} was rewritten"
        return None

    def candidates(self) -> Iterator[Candidate]:
        """The candidates to try in turn: a full retrain if one is due, and then a warm start."""
        if (gate_day := self._gate_day) is None:
            return
        make = partial(Candidate, self.night, self.config, self.statuses, self.champion)
        if self.champion is None:
            yield make(self._good, gate_day, "there is no champion")
            return
        obstacle = obstacle_to_warm_start(
            self.champion.predictor, self.warm_config, self.statuses.target
        )
        reason = (obstacle if self.new_days else None) or self._reason_for_full(gate_day)
        if reason:
            window = [day for day in self._good if self._in_window(day, gate_day)]
            yield make(window, gate_day, reason)
        if self.new_days and not obstacle:
            yield replace(make(self.new_days, gate_day, None), settings=self.warm_config)

    @property
    def _gate_day(self) -> date | None:
        """The newest day, if it has rows that the champion has not learnt."""
        newest = max([*self.new_days, self._lineage.newest])
        if newest > self._lineage.newest or self.statuses.has_rows_of(self._lineage.cut):
            return newest
        return None

    def _reason_for_full(self, gate_day: date) -> str | None:
        lineage, nightly = self._lineage, self.config.nightly
        is_fresh = lineage.last_full == gate_day and lineage.recipe == recipe(self.config)
        if self.wants_full and not is_fresh:
            return "--full was given"
        if self.wrongly_learnt:
            return self.wrongly_learnt
        if self.new_days and nightly.full_every_days and lineage.last_full:
            waited = (gate_day - max(lineage.last_full, self.last_full_try or date.min)).days
            if waited >= nightly.full_every_days:
                return f"the last one was {waited} days ago"
        return None

    @property
    def _good(self) -> Sequence[date]:
        return list(filter(self.statuses.is_good, self.days))

    @property
    def _lineage(self) -> Lineage:
        return self.champion.lineage if self.champion else Lineage()

    def _in_window(self, day: date, last: date) -> bool:
        return 0 <= (last - day).days < self.config.nightly.window_days
