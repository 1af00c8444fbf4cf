"""A study's folder and its MLflow run. A rerun finds both, and whatever trials had ended."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import crossfuse
from crossfuse.pipeline.config import Config
from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.fields import model_fields
from crossfuse.pipeline.digest import digest
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage import Folder
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.run import KEY_TAG, experiment_id, find_run
from crossfuse.pipeline.tracking.store import (
    RUN_ANNOUNCEMENT,
    connect,
    is_embedded,
    mlflow_errors,
    run_link,
)
from crossfuse.pipeline.train.events import Metrics
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.prepare import CheckedData, check_data, check_splits, check_task
from crossfuse.pipeline.train.record import RECORD_FILE, StoredRun, runs_folder, shaping_keys
from crossfuse.pipeline.train.sealed import DamagedError, read_sealed, write_sealed

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo

STUDY_FILE, ENDING_FILE = "study.json", "ending.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """A trial that was `stopped` early has only its best epoch's validation metrics."""

    status: Literal["finished", "stopped", "failed"]
    run_id: str
    reason: str | None = None
    metrics: Metrics = field(default_factory=dict)
    parameters: int = 0
    rows_per_second: float = 0.0


@dataclass
class Trial:
    """One that is `spared` is never stopped early."""

    title: str
    data: CheckedData
    folder: Folder
    is_spared: bool
    ending: Ending | None


@dataclass(frozen=True)
class _Identity:
    token: str


class Study:
    """It is named after its kind and its data, so more models, seeds or trials extend it."""

    def __init__(self, kind: str, config: Config, restart: bool) -> None:
        self._kind = kind
        self._checked: dict[str, CheckedData] = {}
        self._fitted: tuple[str, Encoders] | None = None
        self.data = self._check(config)
        self.config = self.data.config
        self.folder = runs_folder(config) / f"{kind}-{digest(self.data.fingerprints)}"
        if restart:
            self.folder.remove()
        self._identity = _Identity(uuid.uuid4().hex[:12])
        with suppress(DamagedError):
            self._identity = read_sealed(self.folder, STUDY_FILE, _Identity)

    @cached_property
    def client(self) -> "MlflowClient":
        return connect()

    @cached_property
    def run(self) -> "RunInfo":
        write_sealed(self.folder, STUDY_FILE, self._identity)
        experiment, token = experiment_id(self.client, self.config.name), self._identity.token
        run = find_run(self.client, experiment, token) or self.client.create_run(
            experiment, tags={KEY_TAG: token}, run_name=self._kind
        )
        self.client.update_run(run.info.run_id, "RUNNING")
        log.info(RUN_ANNOUNCEMENT + (run_link(experiment, run.info.run_id) or run.info.run_id))
        return run.info

    @contextmanager
    def tracked(self) -> Iterator[None]:
        with mlflow_errors():
            run_id = self.run.run_id
            try:
                yield
            except BaseException as error:
                with suppress(Exception):
                    failed = isinstance(error, Exception)
                    self.client.set_terminated(run_id, "FAILED" if failed else "KILLED")
                if not isinstance(error, InputError):
                    log.info("To go on, run the same command again.")
                raise
            self.client.set_terminated(run_id)

    def put(self, name: str, contents: bytes) -> None:
        artifacts.put(self.client, self.run, name, contents)

    def trial(self, title: str, config: Config, is_spared: bool = True) -> Trial:
        data = self._check(config)
        # These change a run's speed, which a comparison reports.
        pace = config.model_dump(
            include={"cluster": {"workers", "device", "sharding"}, "speed": True, "features": True}
        )
        inputs = [shaping_keys(data.config), data.fingerprints, pace, crossfuse.__version__]
        folder = self.folder / f"{self._identity.token}-{digest(inputs)}"
        if is_spared and (ending := _ending(folder)) and ending.status == "stopped":
            # An earlier search gave up on these settings, and now they are the ones to beat.
            folder = Folder(f"{folder}-whole")
        return Trial(title, data, folder, is_spared, _ending(folder))

    def start(self, trial: Trial, workers: int, use_gpu: bool) -> tuple[StoredRun, Job]:
        """A trial never shrinks: the trials' samples of held-out rows must line up."""
        data = trial.data
        if RECORD_FILE in trial.folder.names():
            stored = StoredRun.open(str(trial.folder))
            stored.folder.claim()
        else:
            stored = StoredRun.create(data, not is_embedded(), trial.folder)
        stored.record.parent = self.run.run_id, trial.title
        key = digest([data.config.data.model_dump(), repr(model_fields(data.config))])
        if self._fitted is None or self._fitted[0] != key:
            self._fitted = key, data.fit().encoders
        job = stored.make_job(replace(data, fitted=self._fitted[1]), workers, use_gpu)
        cluster = job.config.cluster.model_copy(update={"min_workers": workers})
        config = job.config.model_copy(update={"cluster": cluster})
        return stored, replace(job, config=config, keeps_sample=True)

    def _check(self, config: Config) -> CheckedData:
        """The data is read once for each `data` and `features` section."""
        key = digest(config.model_dump(include={"data", "features"}))
        if key not in self._checked:
            self._checked[key] = check_data(config)
        data = self._checked[key]
        found = {"data": data.config.data, "features": data.config.features}
        config = config.model_copy(update=found)
        check_task(config, data.splits["train"].target)
        if config.train.monitor == "auc":
            check_splits(data.splits, config)
        model_fields(config)
        return replace(data, config=config)


def _ending(folder: Folder) -> Ending | None:
    with suppress(DamagedError):
        return read_sealed(folder, ENDING_FILE, Ending)
    return None
