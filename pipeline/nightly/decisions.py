"""The days that a person has skipped or accepted."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import date

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.nightly.days import Day
from crossfuse.pipeline.storage.checksummed import DamagedError, read_checksummed, write_checksummed
from crossfuse.pipeline.storage.locations import Folder

DECISIONS_FILE = "decisions.json"

log = logging.getLogger(__name__)


@dataclass
class Decisions:
    """`accepted` has each day's stamp, so that accepting a day doesn't cover later files."""

    skipped: list[date] = field(default_factory=list)
    accepted: dict[date, str] = field(default_factory=dict)


def read_decisions(folder: Folder) -> Decisions:
    try:
        is_stored = DECISIONS_FILE in folder.names()
        return read_checksummed(folder, DECISIONS_FILE, Decisions) if is_stored else Decisions()
    except DamagedError as error:
        raise RunError(f"{error}. Delete it, and repeat each --skip and --accept.") from None


def decide(
    folder: Folder, days: Mapping[date, Day], skip: Collection[date], accept: Collection[date]
) -> None:
    decisions = read_decisions(folder)
    for day in accept:
        if day in skip:
            raise InputError(f"{day} can't be both skipped and accepted.")
        if day in days:
            decisions.accepted[day] = days[day].stamp
        elif day not in decisions.skipped:
            raise InputError(f"{day} has no files to accept. Check the date.")
    for day in skip:
        decisions.accepted.pop(day, None)
        if day not in days:
            log.warning(f"{day} has no files. Any that come will be skipped.")
    decisions.skipped = sorted({*decisions.skipped, *skip}.difference(accept))
    write_checksummed(folder, DECISIONS_FILE, decisions)
