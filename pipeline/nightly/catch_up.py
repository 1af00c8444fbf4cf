"""Takes the lock, and runs each night that is due, in order."""

import datetime as dt
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from crossfuse.pipeline.cluster.preparation import prepared_on_cluster
from crossfuse.pipeline.config.defaults import LATEST
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.nightly.candidate import Candidate
from crossfuse.pipeline.nightly.candidate_run import CandidateRunner
from crossfuse.pipeline.nightly.day_status import HISTORY_DAYS, DayStatuses
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.nightly.decisions import read_decisions
from crossfuse.pipeline.nightly.lineage import Champion, open_champion
from crossfuse.pipeline.nightly.plan import NightPlan
from crossfuse.pipeline.nightly.preflight import check_column_names, target_of
from crossfuse.pipeline.nightly.verdicts import VerdictLog
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.storage.lock import LockHeldError, locked
from crossfuse.pipeline.tracking.aliases import Registry
from crossfuse.pipeline.tracking.nights import Night
from crossfuse.pipeline.train.run_record import runs_folder

_OVERRULED = (
    "The champion was chosen by hand since this night. The next new day starts from it, and learns "
    "any days that it lacks. To retrain now, add --full."
)
_REMEDY = " The next new day retrains from the start. To go back now, use `crossfuse rollback`."


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """`last` is the night that was asked for. `since` starts a backfill.

    `configs` has the config as each value of `defaults` would fill it in.
    """

    configs: Mapping[int, Config]
    last: dt.date
    since: dt.date | None
    full: bool

    @property
    def config(self) -> Config:
        return self.configs[LATEST]

    @property
    def state(self) -> Folder:
        return runs_folder(self.config) / "nightly"


def catch_up(request: Request, registry: Registry) -> list[Night]:
    state = request.state
    try:
        with (
            locked(state, request.config.nightly.lock_seconds) as confirm,
            prepared_on_cluster(request.config),
            ExitStack() as session,
        ):
            verdicts = VerdictLog(registry)
            runner = CandidateRunner(registry, verdicts, state / "runs", session, confirm)
            return list(_CatchUp(request, runner).nights())
    except LockHeldError:
        return [Night(str(request.last), "waiting", f"Another run holds the lock in {state}.")]


class _CatchUp:
    def __init__(self, request: Request, runner: CandidateRunner) -> None:
        self._request, self._runner = request, runner
        self._registry, self._verdicts = runner.registry, runner.verdicts
        self._choice = self._registry.choice()
        self._calendar = Calendar(config := request.config)
        listed = self._calendar.days(dt.datetime.now(dt.UTC), self._first_needed())
        # A scheduled writer leaves a marker, or a file without rows, on a day off too.
        self._days = {
            date: day
            for date, day in listed.items()
            if not (config.nightly.is_day_off(date) and day.is_empty(config))
        }
        self._ready = {date: day for date, day in self._days.items() if day.awaits is None}

    def _first_needed(self) -> dt.date | None:
        """The first day that these nights could learn, judge on or compare with."""
        request, config = self._request, self._request.config
        with open_champion(self._registry, self._calendar) as champion:
            if champion is None:
                return None
            first = min(request.since or request.last, max(champion.lineage.days or [request.last]))
        span = max(config.nightly.window_days, config.gate.max_days, HISTORY_DAYS)
        return dt.date.fromordinal(max(first.toordinal() - span, 1))

    @contextmanager
    def _champion(self) -> Iterator[Champion | None]:
        """A day that it learnt from another folder counts only if ours holds the same."""
        with open_champion(self._registry, self._calendar) as champion:
            if champion and (elsewhere := champion.lineage.elsewhere):
                target, days = champion.predictor.target, elsewhere.keys() & self._ready.keys()
                others = {day for day in days if self._counts(day, target) != elsewhere[day]}
                champion = replace(champion, lineage=champion.lineage.without(others))
            yield champion

    def _counts(self, day: dt.date, target: Target) -> tuple[int, int] | None:
        with suppress(InputError):
            split = count_split(self._ready[day].open(self._request.config), target)
            return split.rows, split.positives
        return None

    def nights(self) -> Iterator[Night]:
        for missed in self._missed():
            if not self._is_skipped(missed):
                yield from self._night(missed)
        last = self._request.last
        if self._is_skipped(last):
            reason = "The day is skipped."
            if last in self._learnt():
                reason = f"The day is skipped, and the champion has learnt it.{_REMEDY}"
            yield Night(str(last), "up_to_date", reason)
        elif last not in self._days and self._request.config.nightly.is_day_off(last):
            yield Night(str(last), "up_to_date", "No data is expected on this day.")
        elif last not in self._ready:
            cause = self._days[last].awaits if last in self._days else self._calendar.absence(last)
            first = min(self._days, default=last)
            hint = f" The first day is {first}." if last < first else ""
            yield Night(str(last), "waiting", f"The day is not ready: {cause}.{hint}")
        else:
            yield from self._night(last)

    def _missed(self) -> list[dt.date]:
        """The earlier days that are due a night of their own. Any others join a later night."""
        learnt, last = self._learnt(), self._request.last
        # Days that always come late must still give a first champion.
        newest = max((day for day in self._ready if day <= last), default=last)
        first = self._request.since or max(learnt, default=newest)
        settled = {n.date: n.status != "promoted" for n in self._verdicts.nights.recent()}
        days = [day for day in self._ready if first <= day < last and day not in learnt]
        return [day for day in days if not (settled.get(str(day)) or self._is_overruled(day))]

    def _night(self, night: dt.date) -> list[Night]:
        request, config = self._request, self._request.config
        wants_full = request.full and night == request.last
        is_interrupted = self._registry.choice() != self._choice
        if is_interrupted or (self._is_overruled(night) and not wants_full):
            return [Night(str(night), "up_to_date", _OVERRULED)]
        check_column_names(config, self._ready, night)
        earlier = (n for n in self._verdicts.nights.recent() if n.date < str(night))
        last_full = max(
            (dt.date.fromisoformat(n.date) for n in earlier if n.start == "full"), default=None
        )
        with self._champion() as champion:
            warm = request.configs[champion.predictor.spec.defaults] if champion else config
            target = target_of(config, champion, self._ready, night)
            statuses = DayStatuses(
                request.state, config, target, self._ready, read_decisions(request.state)
            )
            plan = NightPlan(
                night, config, warm, statuses, champion, request.since, wants_full, last_full
            )
            statuses.check(plan.days, champion)
            _warn_of_accepted(plan)
            while True:
                bad = {day: self._verdicts.bad_day(day, statuses[day]) for day in plan.bad_days}
                try:
                    return [bad[night]] if night in bad else self._try(plan)
                except InputError as error:
                    if not statuses.mark_bad(error):
                        raise

    def _try(self, plan: NightPlan) -> list[Night]:
        nights, is_overruled = [], self._is_overruled(plan.night)
        for candidate in map(self._as_begun, plan.candidates()):
            if (is_overruled and not candidate.full) or self._registry.choice() != self._choice:
                break
            known = self._verdicts.nights.find(candidate.key)
            if known is None or self._is_cut_short(known):
                nights.append(self._runner.run(candidate, self._choice))
                if nights[-1].status == "promoted":
                    break
            elif known.status == "rejected" and plan.new_days:
                nights.append(known)
        reason = _OVERRULED if is_overruled else _why_idle(plan)
        return nights or [Night(str(plan.night), "up_to_date", reason)]

    def _as_begun(self, candidate: Candidate) -> Candidate:
        """A full retrain that an earlier release began keeps that release's defaults."""
        begun = self._runner.runs.names() if candidate.full else []
        others = (replace(candidate, settings=config) for config in self._request.configs.values())
        return next((other for other in others if begun and other.key in begun), candidate)

    def _learnt(self) -> Collection[dt.date]:
        with self._champion() as champion:
            return champion.lineage.days if champion else ()

    def _is_skipped(self, day: dt.date) -> bool:
        """Reads the decisions again, since a person may skip a day during a catch-up."""
        return day in read_decisions(self._request.state).skipped

    def _is_overruled(self, night: dt.date) -> bool:
        return self._choice is not None and str(night) <= self._choice.through

    def _is_cut_short(self, night: Night) -> bool:
        """Whether the night's candidate passed the gate, but a crash kept it from the alias."""
        return night.status == "promoted" and not self._registry.was_champion(str(night.model_uri))


def _warn_of_accepted(plan: NightPlan) -> None:
    statuses = plan.statuses
    for day in filter(statuses.is_accepted, [*plan.new_days, *plan.bad_days]):
        if stops := statuses[day].stops:
            outcome = "is accepted despite this" if statuses.is_good(day) else "can't be accepted"
            log.warning(f"{day} {outcome}: {stops[0].text}")


def _why_idle(plan: NightPlan) -> str:
    if plan.wrongly_learnt:
        return f"{plan.wrongly_learnt}.{_REMEDY}"
    if plan.new_days:
        return f"{plan.new_days[0]} waits for a new day, which has rows to judge on."
    return "The champion has learnt every good day."
