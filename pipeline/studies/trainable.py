"""What Ray Tune runs for each trial."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import tune

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.metrics import as_loss
from crossfuse.pipeline.stack import installed_stack
from crossfuse.pipeline.train.capacity import Workers
from crossfuse.pipeline.train.events import EpochEnded, Event, Outcome, Started
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.recovery import Recovery


@dataclass(frozen=True)
class Failed:
    """It is reported and not raised, so that the process lives on for the next trial."""

    error: InputError | RunError


def best_epoch_in(event: Event | Failed) -> EpochEnded | None:
    """A resumed trial's earlier epochs come with its start."""
    told = event.history if isinstance(event, Started) else [event]
    return next((e for e in reversed(told) if isinstance(e, EpochEnded) and e.is_best), None)


def attempt(config: dict[str, Any], workers: Workers, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    job: Job = pickle.loads(config["job"])
    unsent: list[Event | Failed] = []
    losses: list[float] = []

    def report(event: Event | Failed) -> None:
        unsent.append(event)
        standing = {}
        if best := best_epoch_in(event):
            losses.append(as_loss(job.monitor, best.valid[job.monitor] or 0.0))
        if isinstance(event, EpochEnded) and losses:
            standing = {"epoch": event.epoch, "loss": losses[-1]}
        # Each report waits for the driver.
        if isinstance(event, Started | EpochEnded | Outcome | Failed):
            events = [unsent.pop(0) for _ in range(len(unsent))]
            tune.report({"events": pickle.dumps(events), **standing})

    try:
        if workers.count == 1:
            _train_here(job, workers, report)
        else:
            Recovery(job, workers, report).run()
    except (InputError, RunError) as error:
        report(Failed(error))


def _train_here(job: Job, workers: Workers, report: Callable[[Event], None]) -> None:
    """Starting a Ray Train worker would take longer than most small trials do."""
    if problems := installed_stack().problems(workers.use_gpu):
        raise RunError(problems[0])
    import torch
    import torch.distributed as dist

    from crossfuse.pipeline.train.loop import run_training
    from crossfuse.pipeline.train.machine import share_cores

    device = torch.device("cuda", 0) if workers.use_gpu else torch.device("cpu")
    threads, readers = share_cores(workers.cpus_each, device)
    torch.set_num_threads(threads)
    if not dist.is_initialized():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "nccl" if workers.use_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    run_training(job, device, report, readers)
