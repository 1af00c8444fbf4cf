"""The training loop. It needs a torch process group, and knows neither Ray nor MLflow."""

import math
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from importlib.metadata import version
from itertools import islice

import fbgemm_gpu
import torch
import torch.distributed as dist

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.data.loader.split import Split
from crossfuse.pipeline.errors import DivergedError
from crossfuse.pipeline.metrics.catalog import loss_name
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.system.hardware import peak_memory_mb
from crossfuse.pipeline.system.heartbeat import ACTIVITY
from crossfuse.pipeline.tables.lookups import DeviceBatch
from crossfuse.pipeline.train import events
from crossfuse.pipeline.train.checkpoint.checkpointer import Checkpointer
from crossfuse.pipeline.train.checkpoint.state import Sums, TrainingState
from crossfuse.pipeline.train.fast_paths.choice import choose_paths
from crossfuse.pipeline.train.held_out_sample import evaluation_reader, save_sample
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.schedule import Schedule, parts_per_epoch
from crossfuse.pipeline.train.trace import traced
from crossfuse.pipeline.train.training_setup import TrainingSetup

# Steps between looks at the loss. Each look waits for every worker and device.
LOOK_STEPS = {"cpu": 10, "cuda": 50}
# Checkpoints carry the reports, so their number must not grow with the data.
REPORTS_PER_EPOCH = 2000
# These decide the order of rows, so a stored run must go on with the same: see `config.defaults`.
SHUFFLE_BYTES, SHUFFLE_GROUPS = 192 << 20, 1024

Report = Callable[[events.Event], None]


def run_training(
    setup: TrainingSetup, device: torch.device, report: Report, readers: int = 1
) -> Learner:
    """Runs on every worker, from the job's latest whole checkpoint if it has one.

    `readers` is how many threads may read.
    """
    spec = ModelSpec.read(setup.folder.spec)
    choice = choose_paths(setup, spec, device)
    learner = Learner(setup, spec, device, choice.paths)
    reader = replace(training_reader(setup, spec.encoders), threads=readers)
    valid_reader = replace(_held_out_reader(setup.valid, reader, device), is_reread=True)
    with Checkpointer(setup, learner, report) as checkpointer:
        state = checkpointer.resume()
        config, steps = setup.config.train, reader.order.steps
        parts = parts_per_epoch(config, setup.train.rows, steps)
        lengths = setup.pretraining_steps, parts, setup.last_pass_steps
        schedule = Schedule(config, steps, state.standing, setup.monitor, *lengths)
        report(_started(learner, choice.verdicts, schedule, state))
        for notice in [*learner.notices, *choice.warnings()]:
            report(events.Incident(notice))

        is_traced = setup.config.speed.profile and dist.get_rank() == 0
        coming = _batches_from(reader, state.step)
        while not schedule.finished:
            epoch, part = state.standing.epochs_done + 1, state.standing.parts_done + 1
            count = schedule.next_stop - state.step
            batches = learner.input_pipeline(ACTIVITY.reading(islice(coming, count)))
            if is_traced:
                batches, is_traced = traced(batches, count, report), False
            _train_part(learner, batches, schedule, state, checkpointer, report)
            if part == parts:
                # This frees the epoch's shuffle buffer.
                coming = _batches_from(reader, state.step)
            valid = _evaluate(learner, valid_reader, state, picks_thresholds=True)
            _require_finite("validation", valid.metrics[loss_name(valid.metrics)], state.step)
            if is_best := schedule.record(valid.metrics):
                state.best_valid = valid
            figures = state.epoch.mean_loss, valid.metrics, is_best
            state.history.append(events.Validated(epoch, state.step, *figures, part, parts))
            report(state.history[-1])
            state.total, state.epoch = state.total + state.epoch, Sums()
            if is_best or checkpointer.is_due(state.step):
                checkpointer.save(state, is_best)
        coming.close()
        if setup.last_pass is not None:
            last = replace(reader, split=setup.last_pass, is_reread=False)
            _last_pass(learner, last, schedule, state, checkpointer, report)
        checkpointer.restore_best(state)

    assert state.best_valid is not None and state.best_checkpoint is not None
    evaluations = {"valid": state.best_valid}
    if setup.test is not None:
        evaluations["test"] = _evaluate(
            learner, _held_out_reader(setup.test, reader, device), state
        )
    if setup.keeps_sample:
        save_sample(setup, learner, evaluation_reader(setup.test or setup.valid, spec.encoders))
    outcome = events.Outcome(
        -(-(state.standing.stopped_at or state.step) // steps),
        state.standing.best_epoch,
        state.best_checkpoint,
        state.step,
        state.total.rows,
        state.total.rows_per_second,
        state.total.waited,
        # On a GPU the three overlap.
        max(state.total.seconds - state.total.waited - state.total.talked, 0),
        state.total.talked,
        state.evaluation_seconds,
        state.checkpoint_seconds,
        peak_memory_mb(device),
        evaluations,
        state.history,
    )
    report(outcome)
    return learner


def _batches_from(reader: Reader, step: int) -> Generator[Batch, None, None]:
    """The rest of the epoch that this step is in. Nothing is read before the first is asked for."""
    yield from reader.batches(*divmod(step, reader.order.steps))


def _last_pass(
    learner: Learner,
    reader: Reader,
    schedule: Schedule,
    state: TrainingState,
    checkpointer: Checkpointer,
    report: Report,
) -> None:
    """Trains the best weights on the validation rows, once. The result takes their place."""
    if state.standing.stopped_at is None:
        checkpointer.restore_best(state)
        state.standing.stopped_at = state.step
    if state.step < schedule.next_stop:
        coming = reader.batches(0, state.step - state.standing.stopped_at)
        batches = learner.input_pipeline(ACTIVITY.reading(coming))
        _train_part(learner, batches, schedule, state, checkpointer, report)
        state.total, state.epoch = state.total + state.epoch, Sums()
        checkpointer.save(state, is_best=True)


def _train_part(
    learner: Learner,
    batches: Iterable[DeviceBatch],
    schedule: Schedule,
    state: TrainingState,
    checkpointer: Checkpointer,
    report: Report,
) -> None:
    """Trains up to the schedule's next stop."""
    steps, collectives = schedule.steps_per_epoch, learner.collectives
    look_steps, workers = LOOK_STEPS[learner.device.type], collectives.workers
    report_steps = look_steps * math.ceil(steps / look_steps / REPORTS_PER_EPOCH)
    recent, since = torch.zeros(2, dtype=torch.float64, device=learner.device), time.perf_counter()
    own_rows, waited = 0, ACTIVITY.waited
    collectives.take_seconds()
    for batch in batches:
        factor = schedule.rate_factor(state.step)
        state.step = step = state.step + 1
        recent += learner.step(batch, step, factor)
        own_rows += batch.batch.rows
        is_last = step == schedule.next_stop
        is_reported = step == 1 or is_last or step % report_steps == 0
        if not (is_reported or step % look_steps == 0 or checkpointer.is_numbered(step)):
            continue
        idle = [t / workers for t in (ACTIVITY.waited - waited, collectives.take_seconds())]
        dist.all_reduce(totals := torch.cat([recent, recent.new_tensor([own_rows, *idle])]))
        loss, weight, rows, *idle_seconds = totals.tolist()
        _require_finite("training", loss, step)
        now = time.perf_counter()
        state.unreported += Sums(loss, weight, int(rows), now - since, *idle_seconds)
        recent, own_rows, since, waited = torch.zeros_like(recent), 0, now, ACTIVITY.waited
        if is_reported:
            sums, rate = state.unreported, factor * schedule.config.learning_rate
            figures = sums.mean_loss, sums.rows_per_second, rate, state.standing.stopped_at
            state.history.append(events.Progress(step, *figures))
            report(state.history[-1])
            state.epoch, state.unreported = state.epoch + sums, Sums()
        # The last step is saved after its validation.
        if not is_last and checkpointer.is_due(step):
            checkpointer.save(state)
            since = time.perf_counter()


def _held_out_reader(split: Split, like: Reader, device: torch.device) -> Reader:
    reader = evaluation_reader(split, like.encoders)
    # On a GPU, small batches would leave the card waiting for the host.
    batch_size = max(reader.batch_size, like.batch_size if device.type == "cuda" else 0)
    return replace(reader, batch_size=batch_size, threads=like.threads, cache=like.cache)


def _evaluate(
    learner: Learner, reader: Reader, state: TrainingState, picks_thresholds: bool = False
) -> events.Evaluation:
    start = time.perf_counter()
    evaluation = learner.evaluate(reader, picks_thresholds)
    state.evaluation_seconds += time.perf_counter() - start
    return evaluation


def _started(
    learner: Learner, verdicts: list[events.PathVerdict], schedule: Schedule, state: TrainingState
) -> events.Started:
    versions = {module.__name__: str(module.__version__) for module in (torch, fbgemm_gpu)}
    return events.Started(
        learner.hardware.workers,
        learner.hardware.hosts,
        learner.device.type,
        learner.precision,
        schedule.steps_per_epoch,
        sum(parameter.numel() for parameter in learner.network.parameters()),
        learner.tables.parameters,
        learner.tables.placements,
        versions | {"torchrec": version("torchrec")},
        state.step,
        list(state.history),
        sorted(learner.paths),
        verdicts,
    )


def training_reader(setup: TrainingSetup, encoders: Encoders) -> Reader:
    data, seed = setup.config.data, setup.config.train.seed
    place = dist.get_rank(), dist.get_world_size()
    order = setup.batch_size, data.lanes, shuffled_rows(setup.config, encoders, setup.train), seed
    cache, is_reread = setup.config.speed.cache, setup.config.train.epochs != 1
    return Reader(setup.train, encoders, *order, *place, cache=cache, is_reread=is_reread)


def shuffled_rows(config: Config, encoders: Encoders, train: Split) -> int:
    """`data.shuffle_rows`, or fewer if they are long or in tiny row groups.

    The first step waits for a full buffer. The first release's runs keep their order.
    """
    fitting = int(SHUFFLE_BYTES / encoders.row_bytes)
    wanted = config.data.shuffle_rows
    in_groups = SHUFFLE_GROUPS * train.rows // len(train.parts)
    return min(wanted, fitting, in_groups) if config.defaults > 1 else wanted


def _require_finite(stage: str, loss: float | None, step: int) -> None:
    if loss is None or not math.isfinite(loss):
        raise DivergedError(
            f"Training diverged: the {stage} loss is {loss} by step {step}. Lower "
            "train.learning_rate and train.table_learning_rate, or set train.warmup_steps."
        )
