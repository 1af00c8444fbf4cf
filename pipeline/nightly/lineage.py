"""What a model has learnt from, which each version keeps beside it in its run."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cached_property

from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.metrics.intervals import Interval
from crossfuse.pipeline.nightly.day_split import DaySplit
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.checksummed import DamagedError, parse_checksummed, with_checksum
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.aliases import CHAMPION, Registry
from crossfuse.pipeline.tracking.registry import open_model
from crossfuse.pipeline.tracking.run import FOLDERS_FILE
from crossfuse.pipeline.tracking.store import Client, Run, RunInfo

LINEAGE_FILE = "lineage.json"


@dataclass(frozen=True)
class Lineage:
    """What a model and its parents have learnt, back to the last full retrain.

    `days` has each day's fingerprint, or None for a model that was trained by hand. `cut` marks
    the rows of the newest day that are still to be learnt. `recipe` is a hash of the settings.
    """

    days: dict[date, str | None] = field(default_factory=dict)
    cut: DaySplit | None = None
    last_full: date | None = None
    recipe: str | None = None
    folder: str | None = None
    table_steps: int = 0
    auc: Interval | None = None

    @property
    def newest(self) -> date:
        return max(self.days, default=date.min)


@dataclass(frozen=True)
class Champion:
    version: str
    lineage: Lineage
    batch_size: int
    load: Callable[[], Predictor]

    @cached_property
    def predictor(self) -> Predictor:
        return self.load()


@contextmanager
def open_champion(registry: Registry, calendar: Calendar) -> Iterator[Champion | None]:
    """The champion, if there is one. Its files are fetched when they are first needed."""
    if (version := registry.aliases().get(CHAMPION)) is None:
        yield None
        return
    lineage, batch_size = Lineage(), 0
    if run_id := registry.version(version).run_id:
        run = registry.client.get_run(run_id)
        lineage = read_lineage(registry.client, run, calendar)
        batch_size = int(run.data.params.get("train.batch_size", 0))
    with ExitStack() as stack:
        uri = registry.uri(version)
        yield Champion(version, lineage, batch_size, lambda: stack.enter_context(open_model(uri)))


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
    days = sorted(day for day in map(calendar.date_of, folders) if day and day < today)
    auc = run.data.metrics.get("valid_auc")
    last, interval = days[-1] if days else None, Interval(auc, auc, auc) if auc else None
    return Lineage(dict.fromkeys(days), last_full=last, auc=interval)
