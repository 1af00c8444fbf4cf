"""How the workers find each other."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


def torch_config(scratch: Path) -> TorchConfig:
    """Torch's TCP store listens on every address, so a Ray that is all on loopback uses a file."""
    if {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}:
        return _FileConfig(path=str(scratch / "rendezvous"))
    return TorchConfig()


@dataclass
class _FileConfig(TorchConfig):
    path: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        Path(backend_config.path).unlink(missing_ok=True)
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        workers = len(worker_group)
        joins = [
            worker_group.execute_single_async(rank, _join, backend_config, backend, rank, workers)
            for rank in range(workers)
        ]
        ray.get(joins)


def _join(config: _FileConfig, backend: str, rank: int, workers: int) -> None:
    # TorchRec reads these to learn which workers share a host.
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(workers))
    dist.init_process_group(
        backend,
        store=dist.FileStore(config.path, workers),
        rank=rank,
        world_size=workers,
        timeout=timedelta(seconds=config.timeout_s),
    )
