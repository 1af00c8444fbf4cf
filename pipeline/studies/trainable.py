"""What Ray Tune runs for each trial."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import tune

from crossfuse.models.catalog import own_package
from crossfuse.pipeline.cluster.capacity import Workers
from crossfuse.pipeline.cluster.failures import WorkerError, with_notes
from crossfuse.pipeline.cluster.recovery import Recovery
from crossfuse.pipeline.errors import InputError, RunError, full_traceback
from crossfuse.pipeline.metrics.catalog import as_loss
from crossfuse.pipeline.system.versions import installed_versions
from crossfuse.pipeline.train.events import Event, Outcome, Started, Validated
from crossfuse.pipeline.train.training_setup import TrainingSetup


@dataclass(frozen=True)
class Failed:
    """A trial's error. It is reported, not raised, so the process lives on for the next trial."""

    error: InputError | RunError


def best_epoch_in(event: Event | Failed) -> Validated | None:
    """The latest best epoch that an event tells of. `Started` has a resumed trial's history."""
    told = event.history if isinstance(event, Started) else [event]
    return next((e for e in reversed(told) if isinstance(e, Validated) and e.is_best), None)


def attempt(config: dict[str, Any], workers: Workers, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    setup: TrainingSetup = pickle.loads(config["setup"])
    unsent: list[Event | Failed] = []
    losses: list[float] = []

    def report(event: Event | Failed) -> None:
        unsent.append(event)
        progress = {}
        if best := best_epoch_in(event):
            losses.append(as_loss(setup.monitor, best.valid[setup.monitor] or 0.0))
        if isinstance(event, Validated) and event.part == event.parts and losses:
            progress = {"epoch": event.epoch, "loss": losses[-1]}
        # Each report waits for the driver.
        if isinstance(event, Started | Validated | Outcome | Failed):
            events = [unsent.pop(0) for _ in range(len(unsent))]
            tune.report({"events": pickle.dumps(events), **progress})

    try:
        if workers.count == 1:
            _train_here(setup, workers, report)
        else:
            Recovery(setup, workers, report).run()
    except (InputError, RunError) as error:
        error.add_note(full_traceback(error))
        report(Failed(error))
    except Exception as error:
        failure = WorkerError.of(error, own_package(setup.config.model.type))
        if failure.may_pass:
            raise
        report(Failed(with_notes(RunError(f"Training failed: {failure}."), [failure])))


def _train_here(setup: TrainingSetup, workers: Workers, report: Callable[[Event], None]) -> None:
    """Trains in this process. Starting a Ray Train worker takes longer than most small trials."""
    if problems := installed_versions().problems(workers.use_gpu):
        raise RunError(problems[0])
    import torch
    import torch.distributed as dist

    from crossfuse.pipeline.system.hardware import join_alone, share_cores
    from crossfuse.pipeline.train.loop import run_training

    device = torch.device("cuda", 0) if workers.use_gpu else torch.device("cpu")
    threads, readers = share_cores(workers.cpus_each, device)
    torch.set_num_threads(threads)
    if not dist.is_initialized():
        join_alone(device)
    run_training(setup, device, report, readers)
