"""What each Ray Train worker runs.

Ray's controller loads this module too, and needs no torch. The driver may be on a head node that
can't load TorchRec at all. So both are imported only once a worker is running.
"""

import gc
import os
import pickle
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import ray.train
from ray.exceptions import ActorDiedError, ActorUnavailableError

from crossfuse.pipeline.cluster.event_channel import EventChannel
from crossfuse.pipeline.cluster.failures import WorkerError
from crossfuse.pipeline.cluster.rendezvous import join_group
from crossfuse.pipeline.cluster.shared_paths import require_visible, unseen
from crossfuse.pipeline.cluster.watchdog import HEARTBEAT_SECONDS, SILENT_SECONDS
from crossfuse.pipeline.errors import InputError, RunError, full_traceback
from crossfuse.pipeline.system.heartbeat import ACTIVITY, Heartbeat
from crossfuse.pipeline.system.process import stop_preempting


def work(arguments: dict[str, Any]) -> None:
    channel, rank = arguments["channel"], ray.train.get_context().get_world_rank()
    threading.Thread(target=_send_heartbeats, args=(channel, rank), daemon=True).start()
    try:
        for payload in channel.payloads():
            _train(payload, channel, rank, arguments["cores"], arguments["rendezvous"])
    except (InputError, RunError) as error:
        error.add_note(full_traceback(error))
        raise
    except Exception as error:
        failure = WorkerError.of(error, arguments["own_package"])
        if failure.may_pass:
            # Another worker's death may have broken a collective. Wait until its silence shows.
            time.sleep(SILENT_SECONDS + 2 * HEARTBEAT_SECONDS)
        raise failure from None


def _train(payload: bytes, channel: EventChannel, rank: int, cores: int, file: str | None) -> None:
    import torch
    from ray.train.torch import get_device

    from crossfuse.pipeline.system.versions import installed_versions

    setup, variables, paths = pickle.loads(payload)
    os.environ.update(variables)
    # A node may have joined since the driver looked.
    require_visible(paths, socket.gethostname(), unseen(list(paths)))
    device = get_device()
    if problems := installed_versions().problems(device.type == "cuda"):
        raise RunError(f"On {socket.gethostname()}: {problems[0]}")
    from crossfuse.pipeline.system.hardware import share_cores
    from crossfuse.pipeline.train.loop import run_training

    threads, readers = share_cores(cores, device)
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if torch.distributed.is_initialized():
        # The last training's tables must go before the next one's are made.
        gc.collect()
    else:
        join_group(device, file)
    if device.type == "cpu":
        stop_preempting()
    run_training(setup, device, channel.post if rank == 0 else lambda event: None, readers)


def _send_heartbeats(channel: EventChannel, rank: int) -> None:
    """Sends heartbeats until the driver is gone, and then ends this process."""
    host = f"{socket.gethostname()}, {ray.util.get_node_ip_address()}"
    node = ray.get_runtime_context().get_node_id()
    with suppress(ActorDiedError):
        while True:
            task = next(iter(ACTIVITY.tasks[:]), None)
            with suppress(ActorUnavailableError):
                heartbeat = Heartbeat(rank, host, os.getpid(), ACTIVITY.beats, task, node)
                ACTIVITY.must_save = channel.send_heartbeat(heartbeat)
            time.sleep(HEARTBEAT_SECONDS)
    os._exit(1)
