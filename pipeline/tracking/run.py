"""One MLflow run for a training, however many drivers it takes. Logging never waits for MLflow."""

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
from statistics import fmean
from typing import Any

import yaml

import crossfuse
from crossfuse.pipeline.errors import InputError, RunError, full_traceback
from crossfuse.pipeline.reports.plots import calibration_plot, roc_plot
from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.tracking import artifacts, store
from crossfuse.pipeline.tracking.outbox import Outbox, deliver
from crossfuse.pipeline.train import events
from crossfuse.pipeline.train.run_record import StoredRun

# PostgreSQL and MySQL refuse a longer name, which MLflow itself lets through.
MAX_TITLE_LENGTH = 250
MAX_BATCH_METRICS = 1000
FOLDERS_FILE, COUNTS_FILE = "train_folders.json", "folder_counts.json"
VERSION_TAG = "crossfuse.version"
_TOTALS = (
    "epochs",
    "best_epoch",
    "rows_trained",
    "rows_per_second",
    *events.TIME_USES,
    "peak_memory_mb",
)

log = logging.getLogger(__name__)


class TrackedRun:
    """Logs a training's events. An embedded store opens at `Launched`, while Ray is starting."""

    def __init__(self, stored: StoredRun) -> None:
        self._record, self._folder = stored.record, stored.folder.root
        self._began = _now()
        self._unsent: deque[tuple[str, float, int, int]] = deque()
        self._sent: set[tuple[str, int]] = set()
        self._part_losses: dict[int, float] = {}
        self._outbox = Outbox(self._send_metrics)
        self._outbox.add(self._send_inputs)

    @cached_property
    def client(self) -> store.Client:
        return store.connect()

    @cached_property
    def info(self) -> store.RunInfo:
        """Finds the run by its key, or creates it."""
        client, config = self.client, self._record.config
        experiment = store.experiment_id(client, config["name"])
        if run := store.find_run(client, experiment, self._record.key):
            for key in run.data.metrics:
                history = client.get_metric_history(run.info.run_id, key)
                self._sent |= {(key, metric.step) for metric in history}
            client.update_run(run.info.run_id, "RUNNING")
            if "error" in run.data.tags:
                client.delete_tag(run.info.run_id, "error")
        else:
            tags = {store.KEY_TAG: self._record.key, store.FOLDER_TAG: str(self._folder)}
            night = self._record.night
            tags |= {store.NIGHT_TAG: night.date} if night else {}
            title = f"night {night.date}" if night else config["model"]["type"]
            if self._record.parent:
                tags["mlflow.parentRunId"], title = self._record.parent
            run = client.create_run(experiment, self._began, tags, title[:MAX_TITLE_LENGTH])
        if not self._record.parent:
            store.announce_run(run.info)
        return run.info

    def begin(self) -> None:
        """Refuses wrong settings for a server now. Training goes on if the server is only down."""
        if not store.is_embedded():
            self._outbox.send_once()
            self._raise_problem()
            if not self._outbox.is_down:
                self._check_access()
            self._outbox.start()

    def _check_access(self) -> None:
        """Tries the writes that registering takes, which would otherwise fail after training."""
        name, tags = self._record.config["name"], {VERSION_TAG: crossfuse.__version__}
        try:
            self._put_folders()
            if not self._record.parent:
                store.create_model(self.client, name)
                self.client.set_registered_model_tag(name, *store.registry_tags(tags).popitem())
        except Exception as error:
            if not store.is_outage(error):
                why = store.describe(error)
                raise InputError(f"The model could not be registered as {name}. {why}") from error

    def log(self, event: events.Event) -> None:
        self._raise_problem()
        match event:
            case events.Launched():
                self._outbox.start()
            case events.Started():
                self._outbox.add(partial(self._send_start, event))
            case events.Progress():
                metrics = {"train_loss": event.loss, "learning_rate": event.learning_rate}
                self._queue(metrics | {"step_rows_per_second": event.rows_per_second}, event.step)
            case events.Validated():
                valid = {f"valid_{name}": value for name, value in event.valid.items()}
                if event.parts > 1:
                    self._queue({f"step_{name}": valid[name] for name in valid}, event.step)
                self._part_losses[event.part] = event.train_loss
                if event.part == event.parts:
                    valid["train_loss"] = fmean(self._part_losses.values())
                    self._queue({f"epoch_{name}": valid[name] for name in valid}, event.epoch)
            case events.Incident() if event.traceback:
                log.debug(event.traceback)
                self._keep_traceback(event.traceback)
            case events.Traced():
                self._outbox.add(partial(self._put, "trace.json.gz", event.trace))
            case events.Outcome():
                self._queue(event.metrics | {k: getattr(event, k) for k in _TOTALS}, event.steps)
                self._outbox.add(partial(self._send_parameters, self._parameters()))
                if "auc" in event.evaluations["valid"].metrics:
                    self._outbox.add(partial(self._send_plots, event))
        if isinstance(event, events.Started | events.Outcome):
            for earlier in event.history:
                self.log(earlier)
        if isinstance(event, events.Started | events.Incident | events.Outcome):
            self._outbox.add(self._send_incidents)

    def flush(self, patience: float) -> None:
        self._outbox.close(patience)

    def fail(self, error: BaseException) -> None:
        """Marks the run failed or killed. It never raises, so the training's own error shows."""
        if failed := isinstance(error, Exception):
            self._keep_traceback(full_traceback(error))
        with suppress(Exception):
            self.flush(0)
        with suppress(Exception):
            self._tag({"error": str(error) if failed else "interrupted"})
            self.client.set_terminated(self.info.run_id, "FAILED" if failed else "KILLED")

    def abandon(self) -> None:
        self._outbox.stop()

    def _keep_traceback(self, text: str) -> None:
        """In the run's folder too, since MLflow may be what has failed."""
        name, contents = f"tracebacks/{_now()}.txt", redacted(text).encode()
        self._outbox.add(partial(self._put, name, contents))
        with suppress(InputError, RunError, OSError):
            self._folder.write(name, contents)

    def _raise_problem(self) -> None:
        if (problem := self._outbox.problem) is not None:
            raise InputError(store.describe(problem)) from problem

    def _queue(self, metrics: Mapping[str, float | None], step: int) -> None:
        self._unsent += [(k, v, _now(), step) for k, v in metrics.items() if v is not None]

    def _send_metrics(self) -> None:
        """Sends the queued metrics. A step that is replayed after a failure keeps its first values.

        A batch that is sent again has the same timestamps, which MLflow stores once.
        """
        run_id = self.info.run_id
        from mlflow.entities import Metric

        while count := min(len(self._unsent), MAX_BATCH_METRICS):
            entries = [self._unsent[place] for place in reversed(range(count))]
            first = {(key, step): Metric(key, value, at, step) for key, value, at, step in entries}
            if fresh := [first[place] for place in first.keys() - self._sent]:
                deliver(partial(self.client.log_batch, run_id, metrics=fresh))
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
        self._tag(
            {store.FOLDER_TAG: str(self._folder)} | {f"version.{p}": v for p, v in versions.items()}
        )
        self._put_folders()
        if counts := self._record.folder_counts:
            self._put(COUNTS_FILE, json.dumps(counts).encode())

    def _put_folders(self) -> None:
        self._put(FOLDERS_FILE, json.dumps(self._record.train_folders, indent=1).encode())

    def _send_settings(self) -> None:
        """Logs the config, except keys that still wait for the workers: a parameter can't change.

        The test rows are logged with their metrics, since a resumed run may have others.
        """
        waiting = self._record.to_scale
        known = {k: v for k, v in self._parameters().items() if k not in waiting}
        self._send_parameters({key: value for key, value in known.items() if ".test" not in key})
        config = yaml.safe_dump(self._record.scaled_config, sort_keys=False)
        self._put("config.yaml", config.encode())

    def _send_start(self, event: events.Started) -> None:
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

    def _send_plots(self, outcome: events.Outcome) -> None:
        for name, plot in {"roc.png": roc_plot, "calibration.png": calibration_plot}.items():
            if png := plot(outcome.evaluations):
                self._put(name, png)

    def _send_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Logs the parameters that the run lacks. MLflow refuses to change one that it has."""
        from mlflow.entities import Param

        logged = self.client.get_run(self.info.run_id).data.params
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in parameters.items()}
        missing = texts.keys() - logged.keys()
        fresh = [Param(key, texts[key][: store.MAX_TEXT_LENGTH]) for key in missing]
        self.client.log_batch(self.info.run_id, params=fresh)

    def _tag(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        entries = [RunTag(k, redacted(text)[: store.MAX_TEXT_LENGTH]) for k, text in tags.items()]
        self.client.log_batch(self.info.run_id, tags=entries)

    def _put(self, name: str, contents: bytes) -> None:
        artifacts.put(self.client, self.info, name, contents)


def folder_of_run(run_id: str) -> str:
    """Where an MLflow run keeps its checkpoints."""
    store.require_embedded_store(f"The run {run_id} can't be found")
    with store.mlflow_errors():
        try:
            tags = store.connect().get_run(run_id).data.tags
        except Exception as error:
            if store.is_outage(error):
                raise
            raise InputError(f"{store.describe(error)} Give a run's id, or its folder.") from None
    if store.FOLDER_TAG not in tags:
        raise InputError(f"The run {run_id} was not started by `crossfuse train`.")
    return tags[store.FOLDER_TAG]


def _now() -> int:
    return int(time.time() * 1000)
