"""Takes a stored run from wherever it stands to a registered model."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from crossfuse.jobs.progress import TrainingDisplay
from crossfuse.jobs.summaries import ACCEPTED
from crossfuse.pipeline.credentials import redacted
from crossfuse.pipeline.errors import DivergedError, InputError, OutageError, RunError
from crossfuse.pipeline.files import home, in_ray_job
from crossfuse.pipeline.storage import is_remote
from crossfuse.pipeline.tracking.artifacts import is_local
from crossfuse.pipeline.tracking.outbox import patiently
from crossfuse.pipeline.tracking.registry import register
from crossfuse.pipeline.tracking.run import Run
from crossfuse.pipeline.tracking.store import is_embedded
from crossfuse.pipeline.train.checkpoint import Checkpoint
from crossfuse.pipeline.train.events import Event, Incident, Metrics, Outcome, Started
from crossfuse.pipeline.train.job import local_paths
from crossfuse.pipeline.train.prepare import CheckedData
from crossfuse.pipeline.train.record import StoredRun
from crossfuse.pipeline.train.run_folder import TakenOverError
from crossfuse.pipeline.train.sealed import DamagedError
from crossfuse.pipeline.train.tables import check_device_options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """`metrics` are the best epoch's. `rows_trained` counts the rows of every epoch, once."""

    run_id: str
    model_uri: str
    rows_trained: int
    epochs: int
    best_epoch: int
    rows_per_second: float
    metrics: Metrics
    resumed_from: list[int]


def carry_out(
    stored: StoredRun, data: CheckedData | None, patience: float, is_new: bool
) -> TrainResult:
    """`data` is None if the training is done. `patience` is for an MLflow that is down."""
    stored.folder.claim()
    if in_ray_job() and is_embedded():
        log.warning(f"MLFLOW_TRACKING_URI is not set, so the run stays on this node, in {home()}.")

    with _tracked(stored, is_new) as run:
        if data is not None:
            _train_on_ray(data, stored, run)
        return _finish(stored, run, patience)


@contextmanager
def _tracked(stored: StoredRun, is_new: bool) -> Iterator[Run]:
    """If the block fails, so does the run, and the user learns how to go on with it."""
    run = Run(stored)
    try:
        run.begin()
        yield run
    except BaseException as error:
        try:
            with suppress(OutageError, OSError):
                stored.folder.check_owner()
        except TakenOverError:
            run.abandon()
            raise
        run.fail(error)
        if is_new and isinstance(error, InputError) and stored.record.started is None:
            with suppress(RunError, OSError):
                stored.folder.root.remove()
        elif not isinstance(error, DivergedError) and (
            stored.record.outcome is None or not isinstance(error, RunError)
        ):
            log.info(f"To go on from the last checkpoint: {_resume_command(stored)}")
        raise


def _train_on_ray(data: CheckedData, stored: StoredRun, run: Run) -> None:
    from crossfuse.pipeline.train.capacity import wait_for_a_node, wanted_workers
    from crossfuse.pipeline.train.cluster import ray_session
    from crossfuse.pipeline.train.recovery import Recovery
    from crossfuse.pipeline.train.visibility import check_nodes

    cluster = data.config.cluster
    with ray_session(cluster.workers or cluster.min_workers, data.config.model.type):
        wait_for_a_node(cluster)
        workers = wanted_workers(cluster)
        check_device_options(data.config, workers.use_gpu)
        check_nodes(local_paths(stored.folder, data.splits), "GPU" if workers.use_gpu else "CPU")
        log.info(f"{ACCEPTED}{stored.folder.root}")
        job = stored.make_job(data, workers.count, workers.use_gpu)
        log.info("Starting workers")
        with TrainingDisplay(job) as display:

            def on_event(event: Event) -> None:
                _record(stored, event)
                display.show(event)
                run.log(event)

            Recovery(job, workers, on_event).run()


def _record(stored: StoredRun, event: Event) -> None:
    record, note = stored.record, None
    match event:
        case Started():
            if record.started is not None:
                record.resumed_from.append(event.step)
                note = f"Resumed at step {event.step:,} on {event.workers} worker(s)."
                log.info(note)
            record.started = event
        case Incident():
            note = redacted(event.text)
            log.warning(note)
        case Outcome():
            record.outcome = event
        case _:
            return
    if note is not None:
        record.incidents.append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {note}")
    # Without this save, a later driver would only lack a note, or repeat some steps.
    with suppress(OutageError):
        stored.save()


def _finish(stored: StoredRun, run: Run, patience: float) -> TrainResult:
    """Every step can be repeated, by this driver or by a later one."""
    record, outcome = stored.record, stored.record.outcome
    assert record.started is not None and outcome is not None
    run.log(record.started)
    run.log(outcome)

    def end_run() -> None:
        run.client.set_terminated(run.info.run_id)
        stored.save()

    try:
        run.flush(patience)
        if record.model_uri is None or record.is_kept or record.night:
            files = patiently(partial(stored.model_files, outcome.checkpoint), patience)
            record.model_uri = register(run.client, run.info, record, files, patience)
            # A copy on the driver's own disk may go with its node.
            record.is_kept = is_remote(str(stored.folder.root)) and is_local(run.info.artifact_uri)
        patiently(end_run, patience)
    except DamagedError as error:
        record.outcome = None
        stored.save()
        raise RunError(f"The model was damaged in storage: {error}.") from None
    except OutageError as error:
        raise RunError(
            f"The model is trained, but not registered. {error}\nIt is safe in storage, and this "
            f"registers it: {_resume_command(stored)}"
        ) from None
    with suppress(RunError, OSError):
        _tidy(stored, outcome)
    return TrainResult(
        run.info.run_id,
        record.model_uri,
        outcome.rows_trained,
        outcome.epochs,
        outcome.best_epoch,
        outcome.rows_per_second,
        outcome.metrics,
        record.resumed_from,
    )


def _tidy(stored: StoredRun, outcome: Outcome) -> None:
    checkpoints = stored.folder.checkpoints
    if stored.record.night:
        for name in set(checkpoints.names()) - {outcome.checkpoint}:
            Checkpoint(checkpoints / name).remove()
    elif stored.record.is_kept:
        log.warning(f"MLflow has the model on a local disk, so {stored.folder.root} is kept.")
    else:
        checkpoints.remove()
        stored.folder.blueprint.remove()


def _resume_command(stored: StoredRun) -> str:
    if night := stored.record.night:
        return f"crossfuse nightly CONFIG --date {night.date}"
    return shlex.join(["crossfuse", "train", "--resume", str(stored.folder.root)])
