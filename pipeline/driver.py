"""One training run, from a config to a registered model. The functions stand in that order.

Every step can be repeated, so a later driver goes on from wherever an earlier one stopped. Ray is
imported late, so that bad input is refused without waiting for it to load.
"""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from crossfuse.pipeline.cluster.preparation import prepared_on_cluster
from crossfuse.pipeline.cluster.submitted_job import ACCEPTED
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.sources.scans import pause_preparing
from crossfuse.pipeline.errors import DivergedError, InputError, OutageError, RunError
from crossfuse.pipeline.reports.training_progress import TrainingDisplay
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.checksummed import DamagedError
from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.storage.local_files import home, in_ray_job
from crossfuse.pipeline.storage.locations import is_remote
from crossfuse.pipeline.tables.description import check_device_options
from crossfuse.pipeline.tracking.artifacts import is_local
from crossfuse.pipeline.tracking.outbox import retrying
from crossfuse.pipeline.tracking.registry import register
from crossfuse.pipeline.tracking.run import TrackedRun
from crossfuse.pipeline.tracking.store import is_embedded
from crossfuse.pipeline.train.checkpoint.files import Checkpoint
from crossfuse.pipeline.train.checkpoint.run_folder import TakenOverError
from crossfuse.pipeline.train.checkpoint.warm_start import (
    obstacle_to_warm_start,
    stage_model,
    staged_model,
)
from crossfuse.pipeline.train.events import Event, Incident, Metrics, Outcome, Started
from crossfuse.pipeline.train.prepare import CheckedData, check_data
from crossfuse.pipeline.train.run_record import StoredRun, unfinished_run
from crossfuse.pipeline.train.training_setup import TrainingSetup, local_paths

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


def run_to_registry(
    config: Config, stored: StoredRun | None = None, start: Predictor | None = None
) -> TrainResult:
    """Starts a new run, or finishes the `stored` one. `start` is the model to fine-tune."""
    config.warn_of_ignored_keys()
    if stored is not None and stored.record.outcome is not None:
        return train_and_register(stored, None, config.tracking.wait_seconds, is_new=False)
    is_new = stored is None
    with prepared_on_cluster(config):
        data = check_data(config, stored.record.row_groups if stored else {})
        if is_new and (earlier := unfinished_run(data.config)):
            log.warning(
                "A run of this config has not finished, and this one starts anew. To go on with "
                f"that one instead, unless it is still running: {_resume_command(earlier)}"
            )
        from crossfuse.pipeline.cluster.session import check_local_machine

        check_local_machine(data.config)
        if start and (
            why := obstacle_to_warm_start(start, data.config, data.splits["train"].target)
        ):
            raise InputError(f"train.start_from: this config can't go on from that model: {why}.")
        stored = stored or StoredRun.create(data, uses_mlflow_server=not is_embedded())
        stored.check_same_model(data.config)
        stored.adopt(data)
        if config.train.start_from:
            folder = stored.folder.start
            staged = stage_model(start.path, folder) if start else staged_model(folder)
            data = replace(data, warm_start=staged)
        return train_and_register(stored, data, config.tracking.wait_seconds, is_new)


def train_and_register(
    stored: StoredRun, data: CheckedData | None, patience: float, is_new: bool
) -> TrainResult:
    """`data` is None if the training is done. `patience` is how long to wait for MLflow."""
    stored.folder.claim()
    if in_ray_job() and is_embedded():
        log.warning(f"MLFLOW_TRACKING_URI is not set, so the run stays on this node, in {home()}.")
    with _tracked(stored, is_new) as run:
        if data is not None:
            try:
                _train_on_ray(data, stored, run)
            except InputError as error:
                _allow_repair(stored, data, str(error))
                raise
        return _register(stored, run, patience)


def _allow_repair(stored: StoredRun, data: CheckedData, error: str) -> None:
    path, is_about_a_column, _ = error.partition(": column ")
    files = (file for dataset in data.datasets.values() for file in dataset.files)
    file = next((file for file in files if file.path == path), None)
    if not (file and is_about_a_column) or stored.record.night:
        return
    with suppress(RunError, OSError):
        stored.await_repair(data)
    # A table is corrected by a new version, which a resumed run would not read.
    repair = "in the table and start anew" if file.stored.is_in_table else "in its file"
    log.info(f"Correct the value {repair}, or let it count as null: data.max_unusable=N.")


def _train_on_ray(data: CheckedData, stored: StoredRun, run: TrackedRun) -> None:
    from crossfuse.pipeline.cluster.capacity import scale_up, wanted_workers
    from crossfuse.pipeline.cluster.launch import are_idle
    from crossfuse.pipeline.cluster.recovery import Recovery
    from crossfuse.pipeline.cluster.session import ray_session
    from crossfuse.pipeline.cluster.shared_paths import check_nodes

    cluster = data.config.cluster
    with ray_session(cluster.workers or cluster.min_workers, data.config.model.type):
        scale_up(cluster)
        workers = wanted_workers(cluster)
        check_device_options(data.config, workers.use_gpu)
        check_nodes(local_paths(stored.folder, data.splits), "GPU" if workers.use_gpu else "CPU")
        log.info(f"{ACCEPTED}{stored.folder.root}")
        setup = fitted_setup(stored, data, workers.count, workers.use_gpu)
        if not are_idle(workers):
            log.info(f"Starting workers: {workers.count}, on {workers.cpus_each} core(s) each")
        with TrainingDisplay(setup) as display:

            def on_event(event: Event) -> None:
                _record(stored, event)
                display.show(event)
                run.log(event)

            Recovery(setup, workers, on_event).run()


def fitted_setup(
    stored: StoredRun, data: CheckedData, workers: int = 1, use_gpu: bool = False
) -> TrainingSetup:
    """Fits and stores the encoders, unless an earlier driver did. Gives what the workers need."""
    stored.scale_defaults(data.config, workers, use_gpu)
    if not stored.has_spec():
        stored.save_spec(data.fit())
    pause_preparing()
    return stored.setup(data)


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


def _register(stored: StoredRun, run: TrackedRun, patience: float) -> TrainResult:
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
            files = retrying(partial(stored.model_files, outcome.checkpoint), patience)
            record.model_uri = register(run.client, run.info, record, files, patience)
            # A copy on the driver's own disk may go with its node.
            record.is_kept = is_remote(str(stored.folder.root)) and is_local(run.info.artifact_uri)
        retrying(end_run, patience)
    except TakenOverError:
        raise
    except DamagedError as error:
        record.outcome = None
        stored.save()
        raise RunError(f"The model was damaged in storage: {error}.") from None
    except RunError as error:
        raise RunError(
            f"The model is trained, but not registered. {error}\nIt is safe in storage, and this "
            f"registers it: {_resume_command(stored)}"
        ) from None
    with suppress(RunError, OSError):
        _remove_checkpoints(stored, outcome)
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


def _remove_checkpoints(stored: StoredRun, outcome: Outcome) -> None:
    checkpoints = stored.folder.checkpoints
    if stored.record.night:
        for name in set(checkpoints.names()) - {outcome.checkpoint}:
            Checkpoint(checkpoints / name).remove()
    elif stored.record.is_kept:
        log.warning(f"MLflow has the model on a local disk, so {stored.folder.root} is kept.")
    else:
        checkpoints.remove()
        stored.folder.spec.remove()
        stored.folder.start.remove()


@contextmanager
def _tracked(stored: StoredRun, is_new: bool) -> Iterator[TrackedRun]:
    """If the block fails, so does the run, and the user learns how to go on with it."""
    run = TrackedRun(stored)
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


def _resume_command(stored: StoredRun) -> str:
    if night := stored.record.night:
        return f"crossfuse nightly CONFIG --date {night.date}"
    return shlex.join(["crossfuse", "train", "--resume", str(stored.folder.root)])
