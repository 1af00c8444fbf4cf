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
from crossfuse.pipeline.bench import workload
from crossfuse.pipeline.bench.contender import Work
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.data.loader.reader import PREFETCH_BATCHES
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.system.hardware import multiplies_bfloat16
from crossfuse.pipeline.system.process import COLLECTIVE_TIMEOUT, keep_freed_memory, stop_preempting
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.events import TIME_USES
from crossfuse.pipeline.train.fast_paths.check import check
from crossfuse.pipeline.train.fast_paths.paths import open_paths, settled_paths
from crossfuse.pipeline.train.run_record import StoredRun
from crossfuse.pipeline.train.training_setup import TrainingSetup

log = logging.getLogger(__name__)


def step(setting: Setting, model: str, table_scale: int = 1) -> Work:
    """The trainer's own step, on batches that are already in memory."""
    run = _stepper(setting, _setup(setting, model, table_scale), join_group(setting))
    return Work(run, is_compiled="compile" in setting.paths(model))


def workers(setting: Setting, model: str, size: int) -> Work:
    """Steps with their reading, on one core for each worker. They share one global batch."""
    setup, context = _setup(setting, model), multiprocessing.get_context("spawn")
    for rank in range(1, size):
        context.Process(target=_follow, args=(setting, setup, rank, size), daemon=True).start()
    run = _worker(setting, setup, 0, size)
    run()
    # Long enough that most of the reading happens on the clock.
    return Work(lambda: sum(run() for _ in range(3 * PREFETCH_BATCHES)), counted=False)


def reader(setting: Setting, table_scale: int | None) -> Work:
    """An epoch of shuffled and encoded batches, by the processor time of all threads."""
    keep_freed_memory()
    made = workload.reader_of(
        workload.checked_data(setting, "dcn", table_scale), workload.long_clicks(setting)
    )
    epochs = count()
    return Work(lambda: sum(batch.rows for batch in made.batches(next(epochs))), time.process_time)


def job(setting: Setting, model: str, steps: int) -> Work:
    """`crossfuse train`, timed from its first step to its last checkpoint."""
    config, tree = Path(setting.folder, f"job-{steps}.yaml"), workload.config_tree(setting, model)
    tree["data"]["train"] = str(workload.long_clicks(setting, steps))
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
    setup = _setup(setting, model)
    device = torch.device("cuda", 0) if setting.device == "cuda" else torch.device("cpu")
    spec = ModelSpec.read(setup.folder.spec)
    settled = settled_paths(setup.config, device, multiplies_bfloat16(device))
    wanted = open_paths(setup.config, Network(spec.shape, spec.options), device, workers=1)
    verdicts = check(setup, device, settled, wanted)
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


def _setup(setting: Setting, model: str, table_scale: int = 1) -> TrainingSetup:
    data = workload.checked_data(setting, model, table_scale)
    return fitted_setup(StoredRun.create(data, uses_mlflow_server=False), data)


def _worker(setting: Setting, setup: TrainingSetup, rank: int, size: int) -> Callable[[], int]:
    torch.set_num_threads(1)
    if setting.device == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, [cores[rank % len(cores)]])
    device = join_group(setting, rank, size)
    stop_preempting()
    return _stepper(setting, setup, device, reads=True)


def _follow(setting: Setting, setup: TrainingSetup, rank: int, size: int) -> None:
    """Runs a worker after the first. It waits in a collective between laps."""
    run = _worker(setting, setup, rank, size)
    while True:
        run()


def _stepper(
    setting: Setting, setup: TrainingSetup, device: torch.device, reads: bool = False
) -> Callable[[], int]:
    from crossfuse.pipeline.train.learner import Learner
    from crossfuse.pipeline.train.loop import training_reader

    spec = ModelSpec.read(setup.folder.spec)
    learner, numbers = Learner(setup, spec, device), count(1)
    learner.tables.initialise()
    batches = chain.from_iterable(map(training_reader(setup, spec.encoders).batches, count()))
    moved = learner.input_pipeline(
        batches if reads else cycle(list(islice(batches, workload.STORED_BATCHES)))
    )

    def run() -> int:
        learner.step(next(moved), next(numbers), 1.0)
        return setting.batch_size

    return run
