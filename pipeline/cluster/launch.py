"""One attempt at training on Ray Train, with its events brought back to the driver."""

import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import ray
from ray.exceptions import RayError
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from crossfuse.models.catalog import own_package
from crossfuse.pipeline.cluster.capacity import Workers
from crossfuse.pipeline.cluster.event_channel import EventChannel
from crossfuse.pipeline.cluster.failures import AttemptError, attempt_error, one_line
from crossfuse.pipeline.cluster.ray_private import draining_nodes
from crossfuse.pipeline.cluster.rendezvous import JoinLater
from crossfuse.pipeline.cluster.watchdog import Watchdog
from crossfuse.pipeline.cluster.worker import work
from crossfuse.pipeline.errors import full_traceback
from crossfuse.pipeline.storage.credentials import for_workers
from crossfuse.pipeline.system.heartbeat import Heartbeat
from crossfuse.pipeline.train.events import Event, Launched, Outcome, Saved, Started
from crossfuse.pipeline.train.training_setup import TrainingSetup

POLL_SECONDS, ENDING_SECONDS, SHORT_SECONDS = 0.2, 30.0, 120.0
# After Ctrl-C. Workers that are still starting end by themselves, when they find no channel.
INTERRUPTED_SECONDS = 5.0


class _Group:
    """Ray Train's workers, which train what the channel gives them until they are dismissed."""

    def __init__(self, workers: Workers, own: str | None) -> None:
        self.workers, self.channel, self.ended = workers, EventChannel(), Future[None]()
        self.is_draining = False
        self._scratch = tempfile.TemporaryDirectory(prefix="crossfuse-")
        trainer = _trainer(self.channel, workers, self._scratch.name, own)
        threading.Thread(target=self._fit, args=(trainer,), daemon=True).start()

    def has_ended(self, seconds: float) -> bool:
        return bool(wait([self.ended], seconds).done)

    def dismiss(self) -> None:
        self.channel.submit(b"")
        self.has_ended(ENDING_SECONDS)
        self.kill()

    def kill(self, patience: float = ENDING_SECONDS) -> None:
        with suppress(RayError):
            self.channel.kill_workers()
        self.channel.close()
        # Their cores are free only once Ray Train has noticed.
        self.has_ended(patience)
        self._scratch.cleanup()

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)


_idle: ContextVar[list[_Group] | None] = ContextVar("idle", default=None)


@contextmanager
def keeping_workers() -> Iterator[None]:
    """In this block, the workers of a short training stay for the next, of the same model type.

    Those of a long one leave, since preparing as much data again can use their cores.
    """
    if _idle.get() is not None:
        yield
        return
    token = _idle.set([])
    try:
        yield
    finally:
        dismiss_idle()
        _idle.reset(token)


def dismiss_idle() -> None:
    """Frees the cores of any workers that wait for a training."""
    if idle := _idle.get():
        idle.pop().dismiss()


def are_idle(workers: Workers) -> bool:
    """Whether just these workers are waiting for a training. Any others are dismissed."""
    idle = _idle.get()
    if idle and (idle[0].workers != workers or idle[0].ended.done()):
        dismiss_idle()
    return bool(idle)


def launch(setup: TrainingSetup, workers: Workers, on_event: Callable[[Event], None]) -> Outcome:
    """An error that `on_event` raises ends the attempt."""
    idle, began = _idle.get(), time.monotonic()
    is_kept = are_idle(workers)
    group = (
        idle.pop() if idle and is_kept else _Group(workers, own_package(setup.config.model.type))
    )
    try:
        group.channel.submit(pickle.dumps((setup, for_workers(), setup.local_paths())))
        outcome = _relay(group, Watchdog(setup.config.cluster.stuck_seconds, began), on_event)
    except BaseException as error:
        group.kill(ENDING_SECONDS if isinstance(error, Exception) else INTERRUPTED_SECONDS)
        raise
    if idle is not None and time.monotonic() - began < SHORT_SECONDS and not group.is_draining:
        idle.append(group)
    else:
        group.dismiss()
    return outcome


def _trainer(
    channel: EventChannel, workers: Workers, scratch: str, own: str | None
) -> TorchTrainer:
    is_local = {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    return TorchTrainer(
        work,
        train_loop_config={
            "channel": channel,
            "own_package": own,
            "cores": workers.cpus_each,
            "rendezvous": f"{scratch}/rendezvous" if is_local else None,
        },
        torch_config=JoinLater("nccl" if workers.use_gpu else "gloo"),  # type: ignore[arg-type]
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.use_gpu,
            resources_per_worker={"CPU": workers.cpus_each},
        ),
        # Ray would retry bad input too, and always on as many workers. recovery.py decides instead.
        run_config=RunConfig(
            name="ray",
            storage_path=scratch,
            failure_config=FailureConfig(  # type: ignore[call-arg]
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )


def _failure(error: BaseException | None, watchdog: Watchdog) -> BaseException:
    assert error is not None
    if not isinstance(error, TrainingFailedError | RayError):
        return error
    cause: Exception = AttemptError(f"Training failed on Ray: {one_line(error)}")
    if failures := getattr(error, "worker_failures", None):
        cause = attempt_error(failures, watchdog)
    if not hasattr(cause, "__notes__"):
        cause.add_note(full_traceback(error))
    return cause


def _drain_notice(heartbeats: Iterable[Heartbeat]) -> str | None:
    leaving = draining_nodes()
    workers = [str(heartbeat) for heartbeat in heartbeats if heartbeat.node in leaving]
    return f"The node of {workers[0]} is being drained" if workers else None


def _relay(group: _Group, watchdog: Watchdog, on_event: Callable[[Event], None]) -> Outcome:
    """Passes events on until the outcome. After a drain notice, a checkpoint ends the attempt."""
    notice = None
    group.has_ended(POLL_SECONDS)
    on_event(Launched())
    try:
        while True:
            is_last_round = group.has_ended(POLL_SECONDS)
            events, heartbeats = group.channel.collect()
            stuck = watchdog.stuck(heartbeats, time.monotonic())
            for event in events:
                watchdog.has_started |= isinstance(event, Started)
                on_event(event)
                if isinstance(event, Outcome):
                    return event
            if is_last_round:
                raise _failure(group.ended.exception(), watchdog)
            if stuck:
                raise AttemptError(stuck)
            has_saved = any(isinstance(event, Saved) for event in events)
            if notice and (has_saved or not watchdog.has_started):
                raise AttemptError(notice)
            if notice is None and (notice := _drain_notice(heartbeats)):
                group.is_draining = True
                group.channel.ask_to_save()
    except RayError as error:
        raise AttemptError(f"The driver lost touch with its workers: {one_line(error)}") from None
