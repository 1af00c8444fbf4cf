"""How workers on one machine find each other: by a file, as torch's store listens on every address.

Ray's controller loads this module, so it imports torch only inside the workers.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig


@dataclass
class FileRendezvous(BackendConfig):
    """Stands in for Ray's `TorchConfig`."""

    path: str
    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        Path(backend_config.path).unlink(missing_ok=True)
        workers = len(worker_group)
        joins = [
            worker_group.execute_single_async(rank, _join, backend_config, rank, workers)
            for rank in range(workers)
        ]
        ray.get(joins)


def _join(config: FileRendezvous, rank: int, workers: int) -> None:
    import torch.distributed as dist

    # TorchRec reads these to learn which workers share a host.
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(workers))
    store = dist.FileStore(config.path, workers)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=workers)
