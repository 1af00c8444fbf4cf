"""The training loop. It needs a torch process group, and knows neither Ray nor MLflow."""

import math
import resource
import time
from collections.abc import Callable
from importlib.metadata import version

import fbgemm_gpu
import torch
import torch.distributed as dist

from crossfuse.pipeline.data.encoders import Encoders
from crossfuse.pipeline.data.reader import Reader
from crossfuse.pipeline.data.split import Split
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.train.job import EpochEnded, Event, Job, Outcome, Progress, Started
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.schedule import Schedule

# Steps between looks at the loss. Each look waits for every worker and device.
REPORT_STEPS = 10
EVALUATION_ROWS_PER_WORKER = 2048

Report = Callable[[Event], None]


def run_training(job: Job, device: torch.device, report: Report) -> Learner:
    """Runs on every worker, and leaves the best epoch's weights in the job's folder."""
    blueprint = job.folder.read_blueprint()
    learner = Learner(job, blueprint, device)
    reader = training_reader(job, blueprint.encoders)
    steps = reader.order.steps
    schedule = Schedule(job.config.train, steps)
    parameters = sum(parameter.numel() for parameter in learner.model.network.parameters())
    plan = learner.model.placements()
    versions = {module.__name__: str(module.__version__) for module in (torch, fbgemm_gpu)}
    versions["torchrec"] = version("torchrec")
    report(Started(reader.workers, device.type, steps, parameters, plan, versions))

    rows, seconds, evaluations = 0, 0.0, {}
    while not schedule.finished:
        began = time.perf_counter()
        loss, epoch_rows = _train_epoch(learner, reader, schedule, report)
        rows, seconds = rows + epoch_rows, seconds + time.perf_counter() - began

        valid = learner.evaluate(evaluation_reader(job.valid, blueprint.encoders).batches())
        step = (schedule.epochs_done + 1) * steps
        _require_finite("validation", valid.metrics["logloss"], step)
        if is_best := schedule.end_epoch(valid.metrics):
            learner.save()
            evaluations["valid"] = valid
        report(EpochEnded(schedule.epochs_done, step, loss, valid, is_best))

    learner.restore()
    if job.test is not None:
        test = evaluation_reader(job.test, blueprint.encoders)
        evaluations["test"] = learner.evaluate(test.batches())
    epochs, best = schedule.epochs_done, schedule.best_epoch
    memory = _peak_memory_mb(device)
    report(Outcome(epochs, best, epochs * steps, rows, rows / seconds, memory, evaluations))
    return learner


def _train_epoch(
    learner: Learner, reader: Reader, schedule: Schedule, report: Report
) -> tuple[float, int]:
    """Gives the epoch's mean loss, and the rows that all workers trained on."""
    first_step = schedule.epochs_done * schedule.steps_per_epoch
    last_step = first_step + schedule.steps_per_epoch
    totals = torch.zeros(3, dtype=torch.float64, device=learner.device)
    recent, since = torch.zeros_like(totals), time.perf_counter()
    for step, batch in enumerate(reader.batches(schedule.epochs_done), first_step + 1):
        factor = schedule.rate_factor(step - 1)
        recent += learner.step(batch, factor)
        if step == 1 or step % REPORT_STEPS == 0 or step == last_step:
            dist.all_reduce(recent)
            loss, weight, rows = recent.tolist()
            _require_finite("training", loss, step)
            now, rate = time.perf_counter(), factor * schedule.config.learning_rate
            report(Progress(step, loss / (weight or 1), rows / (now - since), rate))
            totals += recent
            recent, since = torch.zeros_like(totals), now
    loss, weight, rows = totals.tolist()
    return loss / weight, int(rows)


def training_reader(job: Job, encoders: Encoders) -> Reader:
    data, seed = job.config.data, job.config.train.seed
    place = dist.get_rank(), dist.get_world_size()
    return Reader(job.train, encoders, job.batch_size, data.lanes, data.shuffle_rows, seed, *place)


def evaluation_reader(split: Split, encoders: Encoders) -> Reader:
    """Order doesn't matter here, so each worker reads one lane straight through."""
    rank, workers = dist.get_rank(), dist.get_world_size()
    batch_size = EVALUATION_ROWS_PER_WORKER * workers
    return Reader(split, encoders, batch_size, lanes=workers, rank=rank, workers=workers)


def _require_finite(stage: str, loss: float | None, step: int) -> None:
    if loss is None or not math.isfinite(loss):
        raise RunError(
            f"Training diverged: the {stage} loss is {loss} by step {step}. Lower "
            "train.learning_rate and train.table_learning_rate, or set train.warmup_steps."
        )


def _peak_memory_mb(device: torch.device) -> float:
    """The largest resident memory that any worker has had."""
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item() * 1024 / 1e6
