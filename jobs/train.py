"""`crossfuse train`"""

import logging
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from crossfuse.jobs.progress import TrainingDisplay
from crossfuse.pipeline.config_file import load_config
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.files import home
from crossfuse.pipeline.serve.folder import ModelFolder
from crossfuse.pipeline.tracking.registry import register
from crossfuse.pipeline.tracking.run import Run, start_run
from crossfuse.pipeline.train.job import Event, Job, Launched, Metrics, Outcome
from crossfuse.pipeline.train.prepare import CheckedData, check_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """`metrics` are the best epoch's. `rows_trained` counts the rows of every epoch."""

    run_id: str
    model_uri: str
    rows_trained: int
    epochs: int
    best_epoch: int
    rows_per_second: float
    metrics: Metrics
    resumed_from: list[int] = field(default_factory=list)


def train(config: str | Path, overrides: Sequence[str] = ()) -> TrainResult:
    """Trains the model that a YAML config describes, and registers it under the config's name.

    Each override is `KEY=VALUE`, with a dotted key.
    """
    data = check_data(load_config(config, overrides))
    name = data.config.name
    # Imported late, so that bad input is refused without waiting for Ray to load.
    from crossfuse.pipeline.train.cluster import check_local_machine

    check_local_machine(data.config.cluster)
    with start_run(data.config) as run:
        scratch = home() / "work" / uuid.uuid4().hex
        try:
            log.info(f"Fitting encoders on {data.splits['train'].rows:,} training rows")
            job = data.make_job(ModelFolder(scratch / "model"))
            outcome = _train_on_ray(data, job, run)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        try:
            model_uri = register(run.client, run.id, name, job.folder)
        except Exception as error:
            raise RunError(
                f"The model trained but could not be registered: {error}\nIt is kept in "
                f"{job.folder.path}, which `crossfuse predict` and `evaluate` take as MODEL."
            ) from error
        shutil.rmtree(scratch, ignore_errors=True)
    return TrainResult(
        run.id,
        model_uri,
        outcome.rows_trained,
        outcome.epochs,
        outcome.best_epoch,
        outcome.rows_per_second,
        outcome.metrics,
    )


def _train_on_ray(data: CheckedData, job: Job, run: Run) -> Outcome:
    from crossfuse.pipeline.train.cluster import ray_session, size_workers
    from crossfuse.pipeline.train.launch import launch

    cluster = job.config.cluster
    log.info("Starting workers")
    with ray_session(cluster.workers), TrainingDisplay(job) as display:

        def on_event(event: Event) -> None:
            if isinstance(event, Launched):
                run.log_inputs(data, job)
            display.show(event)
            run.log(event)

        return launch(job, size_workers(cluster), on_event)
