"""How the workers find each other.

Ray's controller loads this module, so it imports torch only inside the workers.
"""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero

from crossfuse.pipeline.system.process import COLLECTIVE_TIMEOUT

if TYPE_CHECKING:
    import torch


@dataclass
class JoinLater(BackendConfig):
    """Replaces Ray's `TorchConfig`, so that a worker sends heartbeats before it joins the group."""

    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class _SharedDevices(Backend):
    share_cuda_visible_devices = True


def join_group(device: "torch.device", file: str | None) -> None:
    """Joins the process group. A local one meets in `file`: a TCP store would open a port."""
    import torch.distributed as dist

    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, workers = context.get_world_rank(), context.get_world_size()
    # TorchRec reads these to learn which workers share a host.
    os.environ["LOCAL_RANK"] = str(context.get_local_rank())
    os.environ["LOCAL_WORLD_SIZE"] = str(context.get_local_world_size())
    # Gloo would go by the host's name, which often resolves to loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    store: dist.Store
    if file is not None:
        store = dist.FileStore(file, workers)
    elif rank == 0:
        store = dist.TCPStore(address, 0, workers, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((address, store.port))
    else:
        first: Any = broadcast_from_rank_zero(None)
        store = dist.TCPStore(first[0], first[1], workers)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=workers, timeout=COLLECTIVE_TIMEOUT
    )
