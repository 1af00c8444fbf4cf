"""crossfuse's own contenders."""

import time
from itertools import count, islice
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

import crossfuse
from crossfuse.pipeline.bench.contender import Work
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.bench.workload import (
    STORED_BATCHES,
    checked_data,
    config_tree,
    long_clicks,
    reader_of,
)
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.events import TIME_USES
from crossfuse.pipeline.train.record import StoredRun


def step(setting: Setting, model: str, table_scale: int = 1) -> Work:
    """The trainer's own step, on batches that are already in memory."""
    from crossfuse.pipeline.train.learner import Learner
    from crossfuse.pipeline.train.loop import training_reader

    device = join_group_of_one(setting)
    data = checked_data(setting, model, table_scale)
    job = StoredRun.create(data, uses_mlflow_server=False).make_job(data)
    blueprint = Blueprint.read(job.folder.blueprint)
    learner, numbers = Learner(job, blueprint, device), count(1)
    learner.tables.initialise()
    batches = list(islice(training_reader(job, blueprint.encoders).batches(), STORED_BATCHES))

    def run() -> int:
        number = next(numbers)
        learner.step(batches[number % len(batches)], number, 1.0)
        return setting.batch_size

    return Work(run)


def reader(setting: Setting, table_scale: int | None) -> Work:
    """An epoch of shuffled and encoded batches, by the processor time of all threads."""
    made, epochs = (
        reader_of(checked_data(setting, "dcn", table_scale), long_clicks(setting)),
        count(),
    )
    return Work(lambda: sum(batch.rows for batch in made.batches(next(epochs))), time.process_time)


def job(setting: Setting, model: str) -> Work:
    """`crossfuse train`, timed from its first step to its last checkpoint."""
    config = Path(setting.folder, "job.yaml")
    spent: list[float] = []
    config.write_text(yaml.safe_dump(config_tree(setting, model), sort_keys=False))

    def run() -> int:
        result = crossfuse.train(config)
        metrics = connect().get_run(result.run_id).data.metrics
        spent.extend(metrics[name] for name in TIME_USES)
        return result.rows_trained

    return Work(run, lambda: sum(spent))


def join_group_of_one(setting: Setting) -> torch.device:
    on_gpu = setting.device == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    return torch.device("cuda", 0) if on_gpu else torch.device("cpu")
