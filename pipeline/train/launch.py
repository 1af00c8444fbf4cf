"""One attempt at a job on Ray Train, with its events brought back to the driver."""

import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ray
from ray.exceptions import RayError
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2.api.config import FailureConfig

from crossfuse.pipeline.credentials import for_workers
from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.train.capacity import Workers
from crossfuse.pipeline.train.cluster import keeping_handler
from crossfuse.pipeline.train.events import Event, Launched, Outcome, Started
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.mailbox import Mailbox
from crossfuse.pipeline.train.rendezvous import JoinLater
from crossfuse.pipeline.train.watchdog import Watchdog
from crossfuse.pipeline.train.worker import work

POLL_SECONDS = 0.2


class WorkersLostError(Exception):
    """The attempt failed in a way that another one may not."""


def launch(job: Job, workers: Workers, on_event: Callable[[Event], None]) -> Outcome:
    """`on_event` is called on another thread. An error that it raises ends the attempt."""
    mailbox = Mailbox(pickle.dumps((job, for_workers(), job.local_paths())))
    watchdog = Watchdog(job.config.cluster.stuck_seconds, time.monotonic())
    ended = threading.Event()
    with (
        tempfile.TemporaryDirectory(prefix="crossfuse-") as scratch,
        ThreadPoolExecutor(1, thread_name_prefix="events") as thread,
    ):
        trainer = _trainer(mailbox, workers, scratch)
        relay = thread.submit(_relay, mailbox, watchdog, on_event, ended)
        try:
            _fit(trainer)
        except (TrainingFailedError, RayError) as error:
            ended.set()
            raise relay.exception() or _explain(error, watchdog) from None
        finally:
            ended.set()
    outcome = relay.result()
    assert outcome is not None
    return outcome


def _trainer(mailbox: Mailbox, workers: Workers, scratch: str) -> TorchTrainer:
    is_local = {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    return TorchTrainer(
        work,
        train_loop_config={
            "mailbox": mailbox,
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
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
        ),
    )


def _fit(trainer: TorchTrainer) -> None:
    with keeping_handler(signal.SIGINT):
        try:
            trainer.fit()
        except SystemExit:
            # Ray Train answers Ctrl-C by ending the workers, and then tries to end the process.
            raise KeyboardInterrupt from None


def _relay(
    mailbox: Mailbox, watchdog: Watchdog, on_event: Callable[[Event], None], ended: threading.Event
) -> Outcome | None:
    """Passes events on until the attempt has ended."""
    outcome = None
    try:
        ended.wait(POLL_SECONDS)
        on_event(Launched())
        while True:
            is_last_round = ended.wait(POLL_SECONDS)
            events, heartbeats = mailbox.collect()
            stuck = watchdog.stuck(heartbeats, time.monotonic())
            for event in events:
                watchdog.has_started |= isinstance(event, Started)
                outcome = event if isinstance(event, Outcome) else outcome
                on_event(event)
            if is_last_round:
                return outcome
            if stuck:
                raise WorkersLostError(stuck)
    except RayError as error:
        raise WorkersLostError(f"The driver lost touch with its workers: {_gist(error)}") from None
    finally:
        with suppress(RayError):
            mailbox.kill_workers()
        mailbox.close()


def _explain(error: BaseException, watchdog: Watchdog) -> Exception:
    """One worker's failure makes the others' collectives fail too. This picks the cause."""
    failures: dict[int, Exception] = getattr(error, "worker_failures", {})
    for failure in failures.values():
        if isinstance(failure, InputError | RunError) and not isinstance(failure, OutageError):
            return failure
    died = {rank for rank in failures if isinstance(failures[rank], WorkerHealthCheckFailedError)}
    if lost := sorted(died | watchdog.silent()):
        is_memory = any("low on memory" in str(failure) for failure in failures.values())
        cause = ": its node ran out of memory" * is_memory
        return WorkersLostError(f"Lost {' and '.join(map(watchdog.name, lost))}{cause}")
    causes = [f"{watchdog.name(rank)}: {_gist(failure)}" for rank, failure in failures.items()]
    return WorkersLostError(f"Training failed on {'; '.join(causes[:3]) or f'Ray: {_gist(error)}'}")


def _gist(error: BaseException) -> str:
    kind = "" if isinstance(error, RunError) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:500].rstrip(".")
