"""What each Ray Train worker runs.

Ray's controller loads this module too, and needs no torch. The driver may be on a head node that
can't load TorchRec at all. So both are imported only once a worker is running.
"""

import os
import pickle
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import ray.train
from ray.exceptions import ActorDiedError, ActorUnavailableError

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.train.mailbox import Heartbeat, Mailbox
from crossfuse.pipeline.train.process import stop_preempting
from crossfuse.pipeline.train.pulse import PULSE
from crossfuse.pipeline.train.rendezvous import join_group
from crossfuse.pipeline.train.visibility import require_visible, unseen
from crossfuse.pipeline.train.watchdog import HEARTBEAT_SECONDS, SILENT_SECONDS


def work(arguments: dict[str, Any]) -> None:
    mailbox, rank = arguments["mailbox"], ray.train.get_context().get_world_rank()
    threading.Thread(target=_send_heartbeats, args=(mailbox, rank), daemon=True).start()
    try:
        _train(mailbox, rank, arguments["cores"], arguments["rendezvous"])
    except (InputError, RunError):
        raise
    except Exception:
        # This is often a collective that another worker's death broke. Let that one's silence show.
        time.sleep(SILENT_SECONDS + 2 * HEARTBEAT_SECONDS)
        raise


def _train(mailbox: Mailbox, rank: int, cores: int, rendezvous: str | None) -> None:
    parcel = mailbox.check_in()
    import torch
    from ray.train.torch import get_device

    from crossfuse.pipeline.stack import installed_stack

    job, variables, paths = pickle.loads(parcel)
    os.environ.update(variables)
    # A node may have joined since the driver looked.
    require_visible(paths, socket.gethostname(), unseen(list(paths)))
    device = get_device()
    if problems := installed_stack().problems(device.type == "cuda"):
        raise RunError(f"On {socket.gethostname()}: {problems[0]}")
    from crossfuse.pipeline.train.loop import run_training
    from crossfuse.pipeline.train.machine import share_cores

    threads, readers = share_cores(cores, device)
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    join_group(device, rendezvous)
    if device.type == "cpu":
        stop_preempting()
    run_training(job, device, mailbox.post if rank == 0 else lambda event: None, readers)


def _send_heartbeats(mailbox: Mailbox, rank: int) -> None:
    """A worker that has lost its driver ends itself, wherever its main thread is waiting."""
    host = f"{socket.gethostname()}, {ray.util.get_node_ip_address()}"
    with suppress(ActorDiedError):
        while True:
            chore = next(iter(PULSE.chores[:]), None)
            with suppress(ActorUnavailableError):
                mailbox.send_heartbeat(Heartbeat(rank, host, os.getpid(), PULSE.beats, chore))
            time.sleep(HEARTBEAT_SECONDS)
    os._exit(1)
