"""One MLflow run for one job, however many drivers it takes. Logging never waits for MLflow."""

import json
import logging
import platform
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import yaml

import crossfuse
from crossfuse.pipeline.credentials import redacted
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.files import home
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.outbox import Outbox
from crossfuse.pipeline.tracking.store import (
    RUN_ANNOUNCEMENT,
    connect,
    describe,
    is_embedded,
    is_refusal,
    mlflow_errors,
    require_embedded_store,
    run_link,
)
from crossfuse.pipeline.train.events import (
    TIME_USES,
    EpochEnded,
    Event,
    Incident,
    Launched,
    Outcome,
    Progress,
    Started,
    Traced,
)
from crossfuse.pipeline.train.record import StoredRun

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun
    from mlflow.entities import RunInfo

MAX_TEXT_LENGTH = 5000
# PostgreSQL and MySQL refuse a longer name, which MLflow itself lets through.
MAX_TITLE_LENGTH = 250
MAX_BATCH_METRICS = 1000
KEY_TAG, FOLDER_TAG, NIGHT_TAG = "crossfuse.key", "crossfuse.folder", "night.date"
FOLDERS_FILE = "train_folders.json"
_TOTALS = (
    "epochs",
    "best_epoch",
    "rows_trained",
    "rows_per_second",
    *TIME_USES,
    "peak_memory_mb",
)

log = logging.getLogger(__name__)


class Run:
    """An embedded store is opened at `Launched`, so that loading MLflow overlaps Ray's start."""

    def __init__(self, stored: StoredRun) -> None:
        self._record, self._folder = stored.record, str(stored.folder.root)
        self._began = _now()
        self._unsent: deque[tuple[str, float, int, int]] = deque()
        self._sent: set[tuple[str, int]] = set()
        self._outbox = Outbox(self._send_metrics)
        self._outbox.add(self._send_inputs)

    @cached_property
    def client(self) -> "MlflowClient":
        return connect()

    @cached_property
    def info(self) -> "RunInfo":
        """Finds the run by its key, or creates it."""
        client, config = self.client, self._record.config
        experiment = experiment_id(client, config["name"])
        if run := find_run(client, experiment, self._record.key):
            for key in run.data.metrics:
                history = client.get_metric_history(run.info.run_id, key)
                self._sent |= {(key, metric.step) for metric in history}
            client.update_run(run.info.run_id, "RUNNING")
            if "error" in run.data.tags:
                client.delete_tag(run.info.run_id, "error")
        else:
            tags = {KEY_TAG: self._record.key, FOLDER_TAG: self._folder}
            night = self._record.night
            tags |= {NIGHT_TAG: night.date} if night else {}
            title = f"night {night.date}" if night else config["model"]["type"]
            if self._record.parent:
                tags["mlflow.parentRunId"], title = self._record.parent
            run = client.create_run(experiment, self._began, tags, title[:MAX_TITLE_LENGTH])
        if not self._record.parent:
            log.info(RUN_ANNOUNCEMENT + (run_link(experiment, run.info.run_id) or run.info.run_id))
        return run.info

    def begin(self) -> None:
        """Wrong settings for a server are refused now. A server that is down is waited for."""
        if not is_embedded():
            self._outbox.send_once()
            self._raise_problem()
            self._outbox.start()

    def log(self, event: Event) -> None:
        self._raise_problem()
        match event:
            case Launched():
                self._outbox.start()
            case Started():
                self._outbox.add(partial(self._send_start, event))
            case Progress():
                metrics = {"train_loss": event.loss, "learning_rate": event.learning_rate}
                self._queue(metrics | {"step_rows_per_second": event.rows_per_second}, event.step)
            case EpochEnded():
                valid = {f"epoch_valid_{name}": value for name, value in event.valid.items()}
                self._queue(valid | {"epoch_train_loss": event.train_loss}, event.epoch)
            case Traced():
                self._outbox.add(partial(self._put, "trace.json.gz", event.trace))
            case Outcome():
                self._queue(event.metrics | {k: getattr(event, k) for k in _TOTALS}, event.steps)
                self._outbox.add(partial(self._send_parameters, self._parameters()))
                if "auc" in event.evaluations["valid"].metrics:
                    self._outbox.add(partial(self._send_plots, event))
        if isinstance(event, Started | Outcome):
            for earlier in event.history:
                self.log(earlier)
        if isinstance(event, Started | Incident | Outcome):
            self._outbox.add(self._send_incidents)

    def flush(self, patience: float) -> None:
        self._outbox.close(patience)

    def fail(self, error: BaseException) -> None:
        """The job's own error matters more than a failure to record it."""
        failed = isinstance(error, Exception)
        with suppress(Exception):
            self.flush(0)
        with suppress(Exception):
            self._tag({"error": str(error) if failed else "interrupted"})
            self.client.set_terminated(self.info.run_id, "FAILED" if failed else "KILLED")

    def abandon(self) -> None:
        self._outbox.stop()

    def _raise_problem(self) -> None:
        if (problem := self._outbox.problem) is not None:
            raise problem if isinstance(problem, InputError) else InputError(describe(problem))

    def _queue(self, metrics: Mapping[str, float | None], step: int) -> None:
        self._unsent += [(k, v, _now(), step) for k, v in metrics.items() if v is not None]

    def _send_metrics(self) -> None:
        """Steps are replayed after a failure, and only their first values are sent.

        A batch that is sent again has the same timestamps, which MLflow stores once.
        """
        run_id = self.info.run_id
        from mlflow.entities import Metric

        while count := min(len(self._unsent), MAX_BATCH_METRICS):
            entries = [self._unsent[place] for place in reversed(range(count))]
            first = {(key, step): Metric(key, value, at, step) for key, value, at, step in entries}
            if fresh := [first[place] for place in first.keys() - self._sent]:
                self.client.log_batch(run_id, metrics=fresh)
            self._sent.update(first)
            for _ in range(count):
                self._unsent.popleft()

    def _parameters(self) -> dict[str, Any]:
        record = self._record
        parameters = {
            f"{section}.{key}": value
            for section in ("data", "model", "train", "cluster", "speed", "checkpoint")
            for key, value in record.scaled_config[section].items()
        }
        parameters["train.batch_size"] = record.batch_size
        parameters |= {f"rows.{split}": rows for split, rows in record.rows.items()}
        return parameters | {f"fingerprint.{split}": f for split, f in record.fingerprints.items()}

    def _send_inputs(self) -> None:
        self._send_settings()
        versions = {package: version(package) for package in ("ray", "pyarrow", "mlflow-skinny")}
        versions |= {"crossfuse": crossfuse.__version__, "python": platform.python_version()}
        self._tag({FOLDER_TAG: self._folder} | {f"version.{p}": v for p, v in versions.items()})
        self._put(FOLDERS_FILE, json.dumps(self._record.train_folders, indent=1).encode())

    def _send_settings(self) -> None:
        """A parameter can't change, so those that depend on the workers wait for them.

        The test rows are logged with their metrics, since a resumed run may have others.
        """
        waiting = self._record.to_scale
        known = {k: v for k, v in self._parameters().items() if k not in waiting}
        self._send_parameters({key: value for key, value in known.items() if ".test" not in key})
        config = yaml.safe_dump(self._record.scaled_config, sort_keys=False)
        self._put("config.yaml", config.encode())

    def _send_start(self, event: Started) -> None:
        self._send_settings()
        sizes = ("workers", "hosts", "device", "precision", "tower_parameters", "table_parameters")
        self._send_parameters({name: getattr(event, name) for name in sizes})
        self._tag({f"version.{package}": found for package, found in event.versions.items()})
        self._tag({"fast_paths": ", ".join(event.fast_paths) or "none"})
        if event.verdicts:
            verdicts = json.dumps(list(map(asdict, event.verdicts)), indent=1, ensure_ascii=False)
            self._put("fast_paths.json", verdicts.encode())
        plan = {"shards": [asdict(placement) for placement in event.plan]}
        self._put("sharding_plan.json", json.dumps(plan, indent=1).encode())

    def _send_incidents(self) -> None:
        if self._record.resumed_from:
            self._tag({"resumed_from": json.dumps(self._record.resumed_from)})
        if self._record.incidents:
            self._put("incidents.txt", "".join(f"{i}\n" for i in self._record.incidents).encode())

    def _send_plots(self, outcome: Outcome) -> None:
        from crossfuse.pipeline.tracking.plots import as_png, calibration_plot, roc_plot

        self._put("roc.png", as_png(roc_plot(outcome.evaluations)))
        self._put("calibration.png", as_png(calibration_plot(outcome.evaluations)))

    def _send_parameters(self, parameters: Mapping[str, Any]) -> None:
        """MLflow refuses a new value for a parameter, so a resumed run keeps its first ones."""
        from mlflow.entities import Param

        logged = self.client.get_run(self.info.run_id).data.params
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in parameters.items()}
        fresh = [Param(key, texts[key][:MAX_TEXT_LENGTH]) for key in texts.keys() - logged.keys()]
        self.client.log_batch(self.info.run_id, params=fresh)

    def _tag(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        entries = [RunTag(key, redacted(text)[:MAX_TEXT_LENGTH]) for key, text in tags.items()]
        self.client.log_batch(self.info.run_id, tags=entries)

    def _put(self, name: str, contents: bytes) -> None:
        artifacts.put(self.client, self.info, name, contents)


def folder_of_run(run_id: str) -> str:
    """Where an MLflow run keeps its checkpoints."""
    require_embedded_store(f"The run {run_id} can't be found")
    with mlflow_errors():
        try:
            tags = connect().get_run(run_id).data.tags
        except Exception as error:
            if not is_refusal(error):
                raise
            raise InputError(f"{describe(error)} Give a run's id, or its folder.") from None
    if FOLDER_TAG not in tags:
        raise InputError(f"The run {run_id} was not started by `crossfuse train`.")
    return tags[FOLDER_TAG]


def _now() -> int:
    return int(time.time() * 1000)


def find_run(client: "MlflowClient", experiment: str, key: str) -> "MlflowRun | None":
    return next(iter(client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'")), None)


def experiment_id(client: "MlflowClient", name: str) -> str:
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        # Without a location, an embedded store puts artifacts in the working folder.
        location = (home() / "artifacts").as_uri() if is_embedded() else None
        try:
            return client.create_experiment(name, artifact_location=location)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage == "deleted":
        raise InputError(
            f"The MLflow experiment {name!r} was deleted. Set another `name`, or restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment.experiment_id
