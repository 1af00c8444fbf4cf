"""Runs a job on Ray Train, and brings its events back to the driver."""

import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.train.cluster import Workers, keeping_handler
from crossfuse.pipeline.train.job import Event, Job, Launched, Outcome
from crossfuse.pipeline.train.mailbox import Mailbox
from crossfuse.pipeline.train.rendezvous import FileRendezvous
from crossfuse.pipeline.train.worker import work

POLL_SECONDS = 0.2


def launch(job: Job, workers: Workers, on_event: Callable[[Event], None]) -> Outcome:
    """`on_event` is called on another thread, with `Launched` and then the workers' events."""
    mailbox = Mailbox()
    scratch = job.folder.path.parent
    trainer = TorchTrainer(
        work,
        train_loop_config={
            "job": pickle.dumps(job),
            "mailbox": mailbox,
            "threads": workers.cpus_each,
        },
        torch_config=_torch_config(scratch, workers),
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.use_gpu,
            resources_per_worker={"CPU": workers.cpus_each},
        ),
        run_config=RunConfig(name="ray", storage_path=str(scratch)),
    )
    ended = threading.Event()
    with ThreadPoolExecutor(1, thread_name_prefix="events") as thread:
        relay = thread.submit(_relay, mailbox, on_event, ended)
        try:
            _fit(trainer)
        except TrainingFailedError as error:
            ended.set()
            raise relay.exception() or _explain(error) from None
        finally:
            ended.set()
    outcome = relay.result()
    assert isinstance(outcome, Outcome)
    return outcome


def _torch_config(scratch: Path, workers: Workers) -> Any:
    backend = "nccl" if workers.use_gpu else "gloo"
    if {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}:
        return FileRendezvous(str(scratch / "rendezvous"), backend)
    return TorchConfig(backend)


def _fit(trainer: TorchTrainer) -> None:
    with keeping_handler(signal.SIGINT):
        try:
            trainer.fit()
        except SystemExit:
            # Ray Train answers Ctrl-C by ending the workers, and then tries to end the process.
            raise KeyboardInterrupt from None


def _relay(mailbox: Mailbox, on_event: Callable[[Event], None], ended: threading.Event) -> Event:
    """Passes events on until the run has ended, and gives the last one."""
    event: Event = Launched()
    try:
        ended.wait(POLL_SECONDS)
        on_event(event)
        while True:
            is_last_round = ended.wait(POLL_SECONDS)
            for event in mailbox.collect():
                on_event(event)
            if is_last_round:
                return event
    finally:
        # If the driver is leaving early, the next report fails and so ends the workers.
        mailbox.close()


def _explain(error: BaseException) -> Exception:
    """One worker's error makes the others' collectives fail too. Ours is the cause."""
    failures = getattr(error, "worker_failures", {}).values()
    for failure in failures:
        if isinstance(failure, InputError | RunError):
            return failure
    return RunError(f"Training failed on Ray. {error}")
