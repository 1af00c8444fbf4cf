"""A study's folder and its MLflow run. A rerun finds both, and whatever trials had ended."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import crossfuse
from crossfuse.pipeline.cluster.preparation import prepared_on_cluster
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage import checksummed
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.tracking import artifacts, store
from crossfuse.pipeline.train.datasets import with_pins
from crossfuse.pipeline.train.events import Metrics
from crossfuse.pipeline.train.prepare import CheckedData, check_data, check_task
from crossfuse.pipeline.train.run_record import RECORD_FILE, StoredRun, runs_folder, shaping_keys
from crossfuse.pipeline.train.splits import check_splits
from crossfuse.pipeline.train.training_setup import TrainingSetup

STUDY_FILE, ENDING_FILE = "study.json", "ending.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialResult:
    """How a trial ended. One that was `stopped` has only its best validation metrics."""

    status: Literal["finished", "stopped", "failed"]
    run_id: str
    reason: str | None = None
    metrics: Metrics = field(default_factory=dict)
    parameters: int = 0
    rows_per_second: float = 0.0


@dataclass
class Trial:
    """One run of a study. With `runs_to_end`, the scheduler never stops it early."""

    title: str
    data: CheckedData
    folder: Folder
    runs_to_end: bool
    result: TrialResult | None


@dataclass(frozen=True)
class _Identity:
    token: str


class Study:
    """A set of trials, named after its kind and data, so more models, seeds or trials extend it."""

    def __init__(self, kind: str, config: Config, restart: bool) -> None:
        self._kind = kind
        self._checked: dict[str, CheckedData] = {}
        self._pins: dict[str, str] = {}
        self._fitted: tuple[str, Encoders] | None = None
        self.data = self._check(config)
        self.config = self.data.config
        self.folder = runs_folder(config) / f"{kind}-{checksummed.digest(self.data.fingerprints)}"
        if restart:
            self.folder.remove()
        self._identity = _Identity(uuid.uuid4().hex[:12])
        with suppress(checksummed.DamagedError):
            self._identity = checksummed.read_checksummed(self.folder, STUDY_FILE, _Identity)

    @cached_property
    def client(self) -> store.Client:
        return store.connect()

    @cached_property
    def run(self) -> store.RunInfo:
        checksummed.write_checksummed(self.folder, STUDY_FILE, self._identity)
        experiment, token = store.experiment_id(self.client, self.config.name), self._identity.token
        run = store.find_run(self.client, experiment, token) or self.client.create_run(
            experiment, tags={store.KEY_TAG: token}, run_name=self._kind
        )
        self.client.update_run(run.info.run_id, "RUNNING")
        store.announce_run(run.info)
        return run.info

    @contextmanager
    def tracked(self) -> Iterator[None]:
        with store.mlflow_errors():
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

    def trial(self, title: str, config: Config, runs_to_end: bool = True) -> Trial:
        data = self._check(config)
        # These change a run's speed, which a comparison reports.
        pace = config.model_dump(
            include={"cluster": {"workers", "device", "sharding"}, "speed": True, "features": True}
        )
        inputs = [shaping_keys(data.config), data.fingerprints, pace, crossfuse.__version__]
        folder = self.folder / f"{self._identity.token}-{checksummed.digest(inputs)}"
        if runs_to_end and (result := _result(folder)) and result.status == "stopped":
            # An earlier search gave up on these settings, and now they are the ones to beat.
            folder = Folder(f"{folder}-whole")
        return Trial(title, data, folder, runs_to_end, _result(folder))

    def start(self, trial: Trial, workers: int, use_gpu: bool) -> tuple[StoredRun, TrainingSetup]:
        """Prepares a trial on a fixed number of workers, so that held-out samples line up."""
        data = trial.data
        if RECORD_FILE in trial.folder.names():
            stored = StoredRun.open(str(trial.folder))
            stored.folder.claim()
        else:
            stored = StoredRun.create(data, not store.is_embedded(), trial.folder)
        stored.record.parent = self.run.run_id, trial.title
        stored.scale_defaults(data.config, workers, use_gpu)
        stored.save_spec(data.spec(self.encoders(data)))
        setup = stored.setup(data)
        cluster = setup.config.cluster.model_copy(update={"min_workers": workers})
        config = setup.config.model_copy(update={"cluster": cluster})
        return stored, replace(setup, config=config, keeps_sample=True)

    def encoders(self, data: CheckedData) -> Encoders:
        """Fitted once for successive trials with the same rows and fields."""
        key = checksummed.digest([data.config.data.model_dump(), repr(data.config.input_fields())])
        if self._fitted is None or self._fitted[0] != key:
            with prepared_on_cluster(data.config):
                self._fitted = key, data.fit().encoders
        return self._fitted[1]

    def _check(self, config: Config) -> CheckedData:
        """Checks a config's data, which is read once for each `data` and `features` section."""
        if config.train.start_from:
            raise InputError(f"train.start_from is for `train`, not `{self._kind}`. Remove it.")
        key = checksummed.digest(config.model_dump(include={"data", "features", "defaults"}))
        if key not in self._checked:
            with prepared_on_cluster(config):
                self._checked[key] = check_data(with_pins(config, self._pins))
            self._pins |= self._checked[key].pins
        data = self._checked[key]
        found = {"data": data.config.data, "features": data.config.features}
        config = config.model_copy(update=found)
        check_task(config, data.splits["train"].target)
        if config.train.monitor:
            check_splits(data.splits, config)
        config.input_fields()
        # Without test rows, the runs are compared on the validation rows, which none may learn.
        last_pass = data.last_pass if "test" in data.splits else None
        return replace(data, config=config, last_pass=last_pass)


def _result(folder: Folder) -> TrialResult | None:
    with suppress(checksummed.DamagedError):
        return checksummed.read_checksummed(folder, ENDING_FILE, TrialResult)
    return None
