"""`crossfuse nightly`"""

import datetime as dt
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crossfuse.pipeline.config.defaults import LATEST
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.nightly.catch_up import Request, catch_up
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.nightly.decisions import decide
from crossfuse.pipeline.nightly.preflight import check_config
from crossfuse.pipeline.tracking.aliases import CHAMPION, Registry
from crossfuse.pipeline.tracking.nights import Night, Status
from crossfuse.pipeline.tracking.store import mlflow_errors

POLL_SECONDS = 30.0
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
    configs = {n: load_config(config, overrides, defaults=n) for n in range(1, LATEST + 1)}
    settings = configs[LATEST]
    last = _parse(date) if date else Calendar(settings).default_date(dt.datetime.now(dt.UTC))
    request = Request(configs, last, _parse(since) if since else None, full)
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
            nights += catch_up(request, registry)
            left = deadline - time.monotonic()
            if nights[-1].status != "waiting" or left <= 0:
                break
            log.info(f"{nights.pop().reason} Waiting for up to {left / 60:.1f} more minutes.")
            time.sleep(min(POLL_SECONDS, left))
        night, version = nights[-1], registry.aliases().get(CHAMPION)
    champion = registry.uri(version) if version else None
    details = night.model_uri, night.run_id, night.report
    return NightlyResult(night.status, night.date, night.reason, champion, *details, nights)


def _parse(day: DateLike) -> dt.date:
    try:
        return dt.date.fromisoformat(str(day))
    except ValueError:
        raise InputError(f"{day!r} is not a date. Write it as YYYY-MM-DD.") from None
