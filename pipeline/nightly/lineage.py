"""What a model has learnt from, which each version keeps beside it in its run."""

import json
import logging
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.metrics.intervals import Interval
from crossfuse.pipeline.nightly.day_split import DaySplit
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.checksummed import DamagedError, parse_checksummed, with_checksum
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.aliases import BASELINE_TAG, CHAMPION, Registry
from crossfuse.pipeline.tracking.registry import open_model
from crossfuse.pipeline.tracking.run import COUNTS_FILE, FOLDERS_FILE
from crossfuse.pipeline.tracking.store import Client, Run, RunInfo

LINEAGE_FILE = "lineage.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineage:
    """What a model and its parents have learnt, back to the last full retrain.

    `days` has each day's fingerprint, or None for a model that was trained by hand. `cut` marks
    the rows of the newest day that are still to be learnt, and `held` those of earlier days.
    `recipe` is a hash of the settings. `elsewhere` has the rows and positives of the days that it
    learnt by hand, from other folders.
    """

    days: dict[date, str | None] = field(default_factory=dict)
    cut: DaySplit | None = None
    last_full: date | None = None
    recipe: str | None = None
    folder: str | None = None
    table_steps: int = 0
    auc: Interval | None = None
    held: list[DaySplit] = field(default_factory=list)
    elsewhere: dict[date, tuple[int, int]] = field(default_factory=dict)

    @property
    def cuts(self) -> dict[date, DaySplit]:
        return {cut.day: cut for cut in (self.cut, *self.held) if cut}

    def without(self, days: Container[date]) -> "Lineage":
        return replace(self, days={day: own for day, own in self.days.items() if day not in days})

    @property
    def newest(self) -> date:
        return max(self.days, default=date.min)


@dataclass(frozen=True)
class Champion:
    """`baseline` is the version of the last champion with a clear gain, which may be this one."""

    version: str
    baseline: str
    lineage: Lineage
    batch_size: int
    load: Callable[[str], Predictor]

    @cached_property
    def rivals(self) -> dict[str, Predictor]:
        """The models that a candidate is held against."""
        rivals = {"champion": self.predictor}
        if self.baseline != self.version:
            try:
                rivals["baseline"] = self.load(self.baseline)
            except InputError as error:
                log.warning(f"The gate goes without its baseline, version {self.baseline}: {error}")
        return rivals

    @cached_property
    def predictor(self) -> Predictor:
        return self.load(self.version)


@contextmanager
def open_champion(registry: Registry, calendar: Calendar) -> Iterator[Champion | None]:
    """The champion, if there is one. Its files are fetched when they are first needed."""
    if (version := registry.aliases().get(CHAMPION)) is None:
        yield None
        return
    lineage, batch_size = Lineage(), 0
    if run_id := (registered := registry.version(version)).run_id:
        run = registry.client.get_run(run_id)
        lineage = read_lineage(registry.client, run, calendar)
        batch_size = int(run.data.params.get("train.batch_size", 0))
    baseline = registered.tags.get(BASELINE_TAG, version)
    if baseline != version and baseline not in (str(v.version) for v in registry.versions()):
        baseline = version
    with ExitStack() as stack:

        def load(number: str) -> Predictor:
            return stack.enter_context(open_model(registry.uri(number)))

        yield Champion(version, baseline, lineage, batch_size, load)


def write_lineage(client: Client, run: RunInfo, lineage: Lineage) -> None:
    artifacts.put(client, run, LINEAGE_FILE, with_checksum(lineage))


def read_lineage(client: Client, run: Run, calendar: Calendar) -> Lineage:
    if contents := artifacts.get(client, run.info, LINEAGE_FILE):
        try:
            return parse_checksummed(contents, f"{run.info.artifact_uri}/{LINEAGE_FILE}", Lineage)
        except DamagedError as error:
            raise RunError(f"{error}. Promote another version, or roll back.") from None
    folders = json.loads(artifacts.get(client, run.info, FOLDERS_FILE) or "[]")
    # A day that had not ended can't have been learnt whole.
    today = calendar.today(datetime.fromtimestamp(run.info.start_time / 1000, UTC))
    dates = {folder: day for folder in folders if (day := calendar.date_of(folder)) and day < today}
    days, elsewhere = sorted(dates.values()), dict[date, tuple[int, int]]()
    counts = json.loads(artifacts.get(client, run.info, COUNTS_FILE) or "{}")
    for folder in (f for f in dates if f in counts and not calendar.holds(f)):
        rows, positives = elsewhere.get(dates[folder], (0, 0))
        elsewhere[dates[folder]] = rows + counts[folder][0], positives + counts[folder][1]
    auc = run.data.metrics.get("valid_auc")
    last, interval = days[-1] if days else None, Interval(auc, auc, auc) if auc else None
    return Lineage(dict.fromkeys(days), last_full=last, auc=interval, elsewhere=elsewhere)
