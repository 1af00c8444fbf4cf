"""Runs a function on the ranks of a real process group, without Ray."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from crossfuse.pipeline.system.process import stop_preempting

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["crossfuse.pipeline.train.loop", "pandas", "pytest"])


def on_ranks(workers, function, *arguments, backend="gloo"):
    """Gives each rank's result, or raises the first rank's error."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(workers, _CONTEXT) as pool,
    ):
        ranks = [
            pool.submit(_run, f"{folder}/store", backend, rank, workers, function, arguments)
            for rank in range(workers)
        ]
        return [rank.result() for rank in ranks]


def _run(store, backend, rank, workers, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    stop_preempting()
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, workers),
        rank=rank,
        world_size=workers,
        timeout=timedelta(seconds=120),
    )
    try:
        return function(*arguments)
    finally:
        dist.destroy_process_group()
