"""The workers' machines, and their process group."""

import os
import resource
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from crossfuse.pipeline.system.memory import host_memory

Value = TypeVar("Value")

CORES_TO_SPARE_ONE, CORES_PER_READER = 6, 24
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16"}


@dataclass(frozen=True)
class Hardware:
    """The memory and layout of a group of equal workers.

    `host_bytes` is one worker's share of its host, and `gpu_bytes` its card's memory or 0.
    `workers_per_host` is 1 if the hosts differ in that.
    """

    workers: int
    hosts: int
    host_bytes: int
    gpu_bytes: int
    workers_per_host: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_bytes else "cpu"


def gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16 instructions. Emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(_BFLOAT16_FLAGS & set(Path("/proc/cpuinfo").read_text().split()))


def device_name(device: torch.device) -> str:
    """A card's name, or a processor's with its features, since a VM may hide some."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    keys = "model name", "flags", "Features"
    return " ".join(line for line in first_core if line.startswith(keys))


def share_cores(cores: int, device: torch.device) -> tuple[int, int]:
    """A worker's threads for torch, and for its reader. docs/performance.md gives the reasons."""
    if device.type == "cuda":
        return 1, max(cores - 1, 1)
    readers = 1 + cores // CORES_PER_READER
    return (cores - readers if cores >= CORES_TO_SPARE_ONE else cores), readers


def local_hardware(workers: int, per_host: int, use_gpu: bool) -> Hardware:
    """The hardware of so many workers, if every host is like this one."""
    gpu_bytes = gpu_memory(torch.device("cuda", 0)) if use_gpu else 0
    even = per_host if workers % per_host == 0 else 1
    return Hardware(workers, -(-workers // per_host), host_memory()[0] // per_host, gpu_bytes, even)


def group_hardware(device: torch.device) -> Hardware:
    """The process group's hardware, taking each worker to have the least memory of any."""
    everyone = gathered((socket.gethostname(), host_memory()[0], gpu_memory(device)))
    hosts = [host for host, _, _ in everyone]
    sharing = {hosts.count(host) for host in hosts}
    per_host = sharing.pop() if len(sharing) == 1 else 1
    least = min(total // hosts.count(host) for host, total, _ in everyone)
    gpu_bytes = min(gpu for _, _, gpu in everyone)
    return Hardware(len(hosts), len(set(hosts)), least, gpu_bytes, per_host)


def peak_memory_mb(device: torch.device) -> float:
    """The largest resident memory that any worker has had."""
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item() * 1024 / 1e6


def gathered(own: Value, group: Any = None) -> list[Value]:
    """Every worker's value, by rank."""
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own, group)
    return everyone


def exchanged(pieces: list[np.ndarray], device: torch.device) -> np.ndarray:
    """Sends each worker its piece, and joins those that this one gets."""
    if len(pieces) == 1:
        return pieces[0]
    sizes = [piece.nbytes for piece in pieces]
    coming = [own[dist.get_rank()] for own in gathered(sizes)]
    sent = torch.from_numpy(np.concatenate([piece.view(np.uint8) for piece in pieces])).to(device)
    dist.all_to_all_single(arrived := sent.new_empty(sum(coming)), sent, coming, sizes)
    return arrived.cpu().numpy().view(pieces[0].dtype)


def join_alone(device: torch.device) -> None:
    """Makes this process a group of one, which listens on loopback only."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
