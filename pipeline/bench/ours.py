"""crossfuse's own contenders."""

import logging
import multiprocessing
import os
import time
from collections.abc import Callable
from itertools import chain, count, cycle, islice
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import yaml

import crossfuse
from crossfuse.models.network import Network
from crossfuse.pipeline.bench.contender import Work
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.bench.workload import (
    STORED_BATCHES,
    checked_data,
    config_tree,
    long_clicks,
    reader_of,
)
from crossfuse.pipeline.data.reader import PREFETCH_BATCHES
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.events import TIME_USES
from crossfuse.pipeline.train.fast_paths.check import check
from crossfuse.pipeline.train.fast_paths.paths import open_paths, settled_paths
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.machine import multiplies_bfloat16
from crossfuse.pipeline.train.process import COLLECTIVE_TIMEOUT, keep_freed_memory, stop_preempting
from crossfuse.pipeline.train.record import StoredRun

log = logging.getLogger(__name__)


def step(setting: Setting, model: str, table_scale: int = 1) -> Work:
    """The trainer's own step, on batches that are already in memory."""
    run = _stepper(setting, _job(setting, model, table_scale), join_group(setting))
    return Work(run, is_compiled="compile" in setting.paths(model))


def workers(setting: Setting, model: str, size: int) -> Work:
    """Steps with their reading, on one core for each worker. They share one global batch."""
    job, context = _job(setting, model), multiprocessing.get_context("spawn")
    for rank in range(1, size):
        context.Process(target=_follow, args=(setting, job, rank, size), daemon=True).start()
    run = _worker(setting, job, 0, size)
    run()
    # Long enough that most of the reading happens on the clock.
    return Work(lambda: sum(run() for _ in range(3 * PREFETCH_BATCHES)), counted=False)


def reader(setting: Setting, table_scale: int | None) -> Work:
    """An epoch of shuffled and encoded batches, by the processor time of all threads."""
    keep_freed_memory()
    made = reader_of(checked_data(setting, "dcn", table_scale), long_clicks(setting))
    epochs = count()
    return Work(lambda: sum(batch.rows for batch in made.batches(next(epochs))), time.process_time)


def job(setting: Setting, model: str, steps: int) -> Work:
    """`crossfuse train`, timed from its first step to its last checkpoint."""
    config, tree = Path(setting.folder, f"job-{steps}.yaml"), config_tree(setting, model)
    tree["data"]["train"] = str(long_clicks(setting, steps))
    config.write_text(yaml.safe_dump(tree, sort_keys=False))
    runs: list[dict[str, float]] = []

    def run() -> int:
        result = crossfuse.train(config)
        runs.append(connect().get_run(result.run_id).data.metrics)
        return result.rows_trained

    return Work(
        run,
        lambda: sum(metrics[name] for metrics in runs for name in TIME_USES),
        counted=False,
        peak_bytes=lambda: int(1e6 * runs[-1]["peak_memory_mb"]),
    )


def checked_paths(setting: Setting, model: str) -> list[str]:
    """The fast paths that a long job would take here."""
    job = _job(setting, model)
    device = torch.device("cuda", 0) if setting.device == "cuda" else torch.device("cpu")
    blueprint = Blueprint.read(job.folder.blueprint)
    settled = settled_paths(job.config, device, multiplies_bfloat16(device))
    wanted = open_paths(job.config, Network(blueprint.shape, blueprint.options), device, workers=1)
    verdicts = check(job, device, settled, wanted)
    for verdict in verdicts:
        log.info(f"  {verdict.path}: {verdict.outcome}, {verdict.reason}")
    return sorted(settled | {verdict.path for verdict in verdicts if verdict.is_used})


def join_group(setting: Setting, rank: int = 0, size: int = 1) -> torch.device:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    # The others' parent is the first worker.
    meeting = f"{setting.folder}/group-{os.getppid() if rank else os.getpid()}"
    device = torch.device("cuda", rank) if setting.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.FileStore(meeting, size),
        rank=rank,
        world_size=size,
        timeout=COLLECTIVE_TIMEOUT,
    )
    return device


def _job(setting: Setting, model: str, table_scale: int = 1) -> Job:
    data = checked_data(setting, model, table_scale)
    return StoredRun.create(data, uses_mlflow_server=False).make_job(data)


def _worker(setting: Setting, job: Job, rank: int, size: int) -> Callable[[], int]:
    torch.set_num_threads(1)
    if setting.device == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, [cores[rank % len(cores)]])
    device = join_group(setting, rank, size)
    stop_preempting()
    return _stepper(setting, job, device, reads=True)


def _follow(setting: Setting, job: Job, rank: int, size: int) -> None:
    """Between laps it waits in a collective, and it ends with the first worker."""
    run = _worker(setting, job, rank, size)
    while True:
        run()


def _stepper(
    setting: Setting, job: Job, device: torch.device, reads: bool = False
) -> Callable[[], int]:
    from crossfuse.pipeline.train.learner import Learner
    from crossfuse.pipeline.train.loop import training_reader

    blueprint = Blueprint.read(job.folder.blueprint)
    learner, numbers = Learner(job, blueprint, device), count(1)
    learner.tables.initialise()
    batches = chain.from_iterable(map(training_reader(job, blueprint.encoders).batches, count()))
    fed = learner.feed(batches if reads else cycle(list(islice(batches, STORED_BATCHES))))

    def run() -> int:
        learner.step(next(fed), next(numbers), 1.0)
        return setting.batch_size

    return run
