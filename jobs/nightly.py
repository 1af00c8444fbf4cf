"""`crossfuse nightly`"""

import datetime as dt
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from crossfuse.jobs.trial import Trials
from crossfuse.pipeline.config import Config
from crossfuse.pipeline.config_file import load_config
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.nightly.agenda import Agenda
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.nightly.decisions import decide, read_decisions
from crossfuse.pipeline.nightly.journal import Journal
from crossfuse.pipeline.nightly.ledger import Ledger
from crossfuse.pipeline.nightly.lineage import open_champion
from crossfuse.pipeline.nightly.lock import LockHeldError, locked
from crossfuse.pipeline.nightly.preflight import check_column_names, check_config, target_of
from crossfuse.pipeline.storage import Folder
from crossfuse.pipeline.tracking.aliases import CHAMPION, Registry
from crossfuse.pipeline.tracking.nights import Night, Status
from crossfuse.pipeline.tracking.store import mlflow_errors
from crossfuse.pipeline.train.record import runs_folder

POLL_SECONDS = 30.0
_OVERRULED = (
    "The champion was chosen by hand since this night. The next new day starts from it, and learns "
    "any days that it lacks. To retrain now, add --full."
)
_CURE = " The next new day retrains from the start. To go back now, use `crossfuse rollback`."

DateLike = str | dt.date

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NightlyResult:
    """The fields are those of the last of `nights`. `champion` is the one after the run."""

    status: Status
    date: str
    reason: str
    champion: str | None
    model_uri: str | None
    run_id: str | None
    report: str | None
    nights: list[Night]


@dataclass(frozen=True)
class _Request:
    config: Config
    last: dt.date
    since: dt.date | None
    full: bool

    @property
    def state(self) -> Folder:
        return runs_folder(self.config) / "nightly"


def nightly(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    date: DateLike | None = None,
    since: DateLike | None = None,
    skip: Sequence[DateLike] = (),
    accept: Sequence[DateLike] = (),
    full: bool = False,
) -> NightlyResult:
    """Learns the days up to `date` that the champion lacks, and promotes what passes the gate.

    `since` backfills from an earlier day. Days to `skip` or `accept` are remembered. `full`
    retrains from the start on the last night.
    """
    settings = load_config(config, overrides)
    last = _parse(date) if date else Calendar(settings).default_date(dt.datetime.now(dt.UTC))
    request = _Request(settings, last, _parse(since) if since else None, full)
    check_config(settings, last)
    if request.since and request.since > last:
        raise InputError(f"--since {request.since} is after the date, {last}.")
    if skip or accept:
        days = Calendar(settings).days(dt.datetime.now(dt.UTC))
        decide(request.state, days, [*map(_parse, skip)], [*map(_parse, accept)])

    deadline, nights = time.monotonic() + 60 * settings.nightly.wait_minutes, []
    with mlflow_errors():
        registry = Registry(settings.name)
        while True:
            nights += _attempt(request, registry)
            left = deadline - time.monotonic()
            if nights[-1].status != "waiting" or left <= 0:
                break
            log.info(f"{nights.pop().reason} Waiting for up to {left / 60:.1f} more minutes.")
            time.sleep(min(POLL_SECONDS, left))
        night, version = nights[-1], registry.aliases().get(CHAMPION)
    champion = registry.uri(version) if version else None
    details = night.model_uri, night.run_id, night.report
    return NightlyResult(night.status, night.date, night.reason, champion, *details, nights)


def _attempt(request: _Request, registry: Registry) -> list[Night]:
    state = request.state
    try:
        with locked(state, request.config.nightly.lock_seconds) as confirm, ExitStack() as session:
            trials = Trials(registry, Journal(registry), state / "runs", session, confirm)
            return list(_CatchUp(request, trials).nights())
    except LockHeldError:
        return [Night(str(request.last), "waiting", f"Another run holds the lock in {state}.")]


class _CatchUp:
    def __init__(self, request: _Request, trials: Trials) -> None:
        self._request, self._trials = request, trials
        self._registry, self._journal = trials.registry, trials.journal
        self._choice = self._registry.choice()
        self._calendar = Calendar(request.config)
        self._days = self._calendar.days(dt.datetime.now(dt.UTC))
        self._ready = {date: day for date, day in self._days.items() if day.awaits is None}

    def nights(self) -> Iterator[Night]:
        for missed in self._missed():
            if not self._is_skipped(missed):
                yield from self._night(missed)
        last = self._request.last
        if self._is_skipped(last):
            taint = ", and the champion has learnt it" * (last in self._learnt())
            yield Night(
                str(last), "up_to_date", f"The day is skipped{taint}." + _CURE * bool(taint)
            )
        elif last not in self._ready:
            cause = self._days[last].awaits if last in self._days else self._calendar.absence(last)
            first = min(self._days, default=last)
            hint = f" The first day is {first}." * (last < first)
            yield Night(str(last), "waiting", f"The day is not ready: {cause}.{hint}")
        else:
            yield from self._night(last)

    def _missed(self) -> list[dt.date]:
        """The earlier days that are due a night of their own. Any others join a later night."""
        learnt, last = self._learnt(), self._request.last
        # Days that always come late must still give a first champion.
        newest = max((day for day in self._ready if day <= last), default=last)
        first = self._request.since or max(learnt, default=newest)
        settled = {n.date: n.status != "promoted" for n in self._journal.nights.recent()}
        return [
            day
            for day in self._ready
            if first <= day < last
            and not (day in learnt or settled.get(str(day)) or self._is_overruled(day))
        ]

    def _night(self, night: dt.date) -> list[Night]:
        request, config = self._request, self._request.config
        wants_full = request.full and night == request.last
        is_interrupted = self._registry.choice() != self._choice
        if is_interrupted or (self._is_overruled(night) and not wants_full):
            return [Night(str(night), "up_to_date", _OVERRULED)]
        check_column_names(config, self._ready, night)
        earlier = (n for n in self._journal.nights.recent() if n.date < str(night))
        last_full = max((_parse(n.date) for n in earlier if n.start == "full"), default=None)
        with open_champion(self._registry, self._calendar) as champion:
            if champion is not None:
                config = config.keeping_norm_of(champion.predictor.blueprint.options)
            target = target_of(config, champion, self._ready, night)
            ledger = Ledger(
                request.state, config, target, self._ready, read_decisions(request.state)
            )
            agenda = Agenda(night, config, ledger, champion, request.since, wants_full, last_full)
            ledger.check(agenda.days, champion)
            _warn_of_accepted(agenda)
            while True:
                bad = {day: self._journal.bad_day(day, ledger[day]) for day in agenda.bad_days}
                try:
                    return [bad[night]] if night in bad else self._try(agenda)
                except InputError as error:
                    if not ledger.condemn(error):
                        raise

    def _try(self, agenda: Agenda) -> list[Night]:
        nights, is_overruled = [], self._is_overruled(agenda.night)
        for candidate in agenda.candidates():
            if (is_overruled and not candidate.full) or self._registry.choice() != self._choice:
                break
            known = self._journal.nights.find(candidate.key)
            if known is None or self._is_cut_short(known):
                nights.append(self._trials.run(candidate, self._choice))
                if nights[-1].status == "promoted":
                    break
            elif known.status == "rejected" and agenda.new_days:
                nights.append(known)
        reason = _OVERRULED if is_overruled else _why_idle(agenda)
        return nights or [Night(str(agenda.night), "up_to_date", reason)]

    def _learnt(self) -> Collection[dt.date]:
        with open_champion(self._registry, self._calendar) as champion:
            return champion.lineage.days if champion else ()

    def _is_skipped(self, day: dt.date) -> bool:
        """Read anew, since a person may skip a day while this run catches up."""
        return day in read_decisions(self._request.state).skipped

    def _is_overruled(self, night: dt.date) -> bool:
        return self._choice is not None and str(night) <= self._choice.through

    def _is_cut_short(self, night: Night) -> bool:
        """It passed the gate, but never had the alias."""
        return night.status == "promoted" and not self._registry.has_reigned(str(night.model_uri))


def _warn_of_accepted(agenda: Agenda) -> None:
    ledger = agenda.ledger
    for day in filter(ledger.is_accepted, [*agenda.new_days, *agenda.bad_days]):
        if stops := ledger[day].stops:
            outcome = "is accepted despite this" if ledger.is_good(day) else "can't be accepted"
            log.warning(f"{day} {outcome}: {stops[0].text}")


def _why_idle(agenda: Agenda) -> str:
    if agenda.taint:
        return f"{agenda.taint}.{_CURE}"
    if agenda.new_days:
        return f"{agenda.new_days[0]} waits for a new day, which has rows to judge on."
    return "The champion has learnt every good day."


def _parse(day: DateLike) -> dt.date:
    try:
        return dt.date.fromisoformat(str(day))
    except ValueError:
        raise InputError(f"{day!r} is not a date. Write it as YYYY-MM-DD.") from None
