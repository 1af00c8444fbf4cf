"""One MLflow run for one job."""

import json
import logging
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import yaml

import crossfuse
from crossfuse.pipeline.config import Config
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.files import home
from crossfuse.pipeline.tracking.store import connect, is_embedded, mlflow_errors
from crossfuse.pipeline.train.job import EpochEnded, Event, Job, Outcome, Progress, Started
from crossfuse.pipeline.train.prepare import CheckedData

if TYPE_CHECKING:
    from mlflow import MlflowClient

# A request for each report would load the server, and draw the same curves.
FLUSH_SECONDS = 3.0
MAX_PARAMETER_LENGTH = 6000

log = logging.getLogger(__name__)


class Run:
    """Created in the store on first use, so that loading MLflow can overlap the workers' start."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._unsent: list[tuple[str, float, int, int]] = []
        self._flushed_at = time.monotonic()
        self._began = int(time.time() * 1000)

    @cached_property
    def client(self) -> "MlflowClient":
        return connect()

    @cached_property
    def id(self) -> str:
        versions = {package: version(package) for package in ("ray", "pyarrow", "mlflow-skinny")}
        versions |= {"crossfuse": crossfuse.__version__, "python": platform.python_version()}
        tags = {f"version.{package}": found for package, found in versions.items()}
        experiment = _experiment_id(self.client, self._config.name)
        created = self.client.create_run(experiment, self._began, tags, self._config.model.type)
        return created.info.run_id

    @mlflow_errors()
    def log_inputs(self, data: CheckedData, job: Job) -> None:
        config = data.config.resolved()
        self.client.log_text(self.id, yaml.safe_dump(config, sort_keys=False), "config.yaml")
        parameters = {
            f"{section}.{key}": value
            for section in ("data", "model", "train", "cluster")
            for key, value in config[section].items()
        }
        parameters["train.batch_size"] = job.batch_size
        parameters |= {f"rows.{name}": split.rows for name, split in data.splits.items()}
        parameters |= {f"fingerprint.{name}": d.fingerprint for name, d in data.datasets.items()}
        self._log_parameters(parameters)

    @mlflow_errors()
    def log(self, event: Event) -> None:
        match event:
            case Started():
                self._log_parameters(
                    {
                        "workers": event.workers,
                        "device": event.device,
                        "tower_parameters": event.tower_parameters,
                    }
                )
                plan = [asdict(placement) for placement in event.plan]
                self.client.log_dict(self.id, {"shards": plan}, "sharding_plan.json")
                for package, found in event.versions.items():
                    self.client.set_tag(self.id, f"version.{package}", found)
            case Progress():
                metrics = {"train_loss": event.loss, "learning_rate": event.learning_rate}
                self._queue(metrics | {"step_rows_per_second": event.rows_per_second}, event.step)
            case EpochEnded():
                valid = {f"epoch_valid_{k}": v for k, v in event.valid.metrics.items()}
                self._queue(valid | {"epoch_train_loss": event.train_loss}, event.epoch)
            case Outcome():
                self._log_outcome(event)
        if not isinstance(event, Progress) or time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        from mlflow.entities import Metric

        if self._unsent:
            self.client.log_batch(self.id, metrics=[Metric(*entry) for entry in self._unsent])
        self._unsent, self._flushed_at = [], time.monotonic()

    def _log_outcome(self, outcome: Outcome) -> None:
        from crossfuse.pipeline.tracking.plots import calibration_plot, roc_plot

        totals = ("epochs", "best_epoch", "rows_trained", "rows_per_second", "peak_memory_mb")
        self._queue(outcome.metrics | {k: getattr(outcome, k) for k in totals}, outcome.steps)
        self.client.log_figure(self.id, roc_plot(outcome.evaluations), "roc.png")
        self.client.log_figure(self.id, calibration_plot(outcome.evaluations), "calibration.png")

    def _queue(self, metrics: Mapping[str, float | None], step: int) -> None:
        now = int(time.time() * 1000)
        self._unsent += [(k, v, now, step) for k, v in metrics.items() if v is not None]

    def _log_parameters(self, parameters: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in parameters.items()}
        params = [Param(key, text[:MAX_PARAMETER_LENGTH]) for key, text in texts.items()]
        self.client.log_batch(self.id, params=params)


@contextmanager
def start_run(config: Config) -> Iterator[Run]:
    """The run ends as finished, failed or, after Ctrl-C, killed."""
    run = Run(config)
    if not is_embedded():
        with mlflow_errors():
            log.info(f"Tracking in run {run.id}")
    try:
        yield run
    except BaseException as error:
        # The job's own error matters more than a failure to record it.
        with suppress(Exception):
            failed = isinstance(error, Exception)
            run.client.set_terminated(run.id, "FAILED" if failed else "KILLED")
            run.client.set_tag(run.id, "error", str(error)[:5000] if failed else "interrupted")
            run.flush()
        raise
    with mlflow_errors():
        run.client.set_terminated(run.id)


def _experiment_id(client: "MlflowClient", name: str) -> str:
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
