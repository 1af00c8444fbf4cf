"""One attempt at training on Ray Train, with its events brought back to the driver."""

import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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
from crossfuse.pipeline.cluster.session import keeping_handler
from crossfuse.pipeline.cluster.watchdog import Watchdog
from crossfuse.pipeline.cluster.worker import work
from crossfuse.pipeline.errors import full_traceback
from crossfuse.pipeline.storage.credentials import for_workers
from crossfuse.pipeline.system.heartbeat import Heartbeat
from crossfuse.pipeline.train.events import Event, Launched, Outcome, Saved, Started
from crossfuse.pipeline.train.training_setup import TrainingSetup

POLL_SECONDS = 0.2


def launch(setup: TrainingSetup, workers: Workers, on_event: Callable[[Event], None]) -> Outcome:
    """`on_event` is called on another thread. An error that it raises ends the attempt."""
    channel = EventChannel(pickle.dumps((setup, for_workers(), setup.local_paths())))
    watchdog = Watchdog(setup.config.cluster.stuck_seconds, time.monotonic())
    ended = threading.Event()
    with (
        tempfile.TemporaryDirectory(prefix="crossfuse-") as scratch,
        ThreadPoolExecutor(1, thread_name_prefix="events") as thread,
    ):
        trainer = _trainer(channel, workers, scratch, own_package(setup.config.model.type))
        relay = thread.submit(_relay, channel, watchdog, on_event, ended)
        try:
            _fit(trainer)
        except (TrainingFailedError, RayError) as error:
            ended.set()
            cause: Exception = AttemptError(f"Training failed on Ray: {one_line(error)}")
            if failures := getattr(error, "worker_failures", None):
                cause = attempt_error(failures, watchdog)
            if not hasattr(cause, "__notes__"):
                cause.add_note(full_traceback(error))
            raise relay.exception() or cause from None
        finally:
            ended.set()
    outcome = relay.result()
    assert outcome is not None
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


def _fit(trainer: TorchTrainer) -> None:
    with keeping_handler(signal.SIGINT):
        try:
            trainer.fit()
        except SystemExit:
            # Ray Train answers Ctrl-C by ending the workers, and then tries to end the process.
            raise KeyboardInterrupt from None


def _drain_notice(heartbeats: Iterable[Heartbeat]) -> str | None:
    leaving = draining_nodes()
    workers = [str(heartbeat) for heartbeat in heartbeats if heartbeat.node in leaving]
    return f"The node of {workers[0]} is being drained" if workers else None


def _relay(
    channel: EventChannel,
    watchdog: Watchdog,
    on_event: Callable[[Event], None],
    ended: threading.Event,
) -> Outcome | None:
    """Passes events on until the attempt has ended. After a drain notice, a checkpoint ends it."""
    outcome, notice = None, None
    try:
        ended.wait(POLL_SECONDS)
        on_event(Launched())
        while True:
            is_last_round = ended.wait(POLL_SECONDS)
            events, heartbeats = channel.collect()
            stuck = watchdog.stuck(heartbeats, time.monotonic())
            for event in events:
                watchdog.has_started |= isinstance(event, Started)
                outcome = event if isinstance(event, Outcome) else outcome
                on_event(event)
            if is_last_round:
                return outcome
            if stuck:
                raise AttemptError(stuck)
            has_saved = any(isinstance(event, Saved) for event in events)
            if notice and outcome is None and (has_saved or not watchdog.has_started):
                raise AttemptError(notice)
            if notice is None and (notice := _drain_notice(heartbeats)):
                channel.ask_to_save()
    except RayError as error:
        raise AttemptError(f"The driver lost touch with its workers: {one_line(error)}") from None
    finally:
        with suppress(RayError):
            channel.kill_workers()
        channel.close()
