"""Asks TorchRec's planner where each table should live."""

import socket

import psutil
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import ParameterConstraints, PlannerError
from torchrec.distributed.types import ShardingPlan

from crossfuse.pipeline.config import TrainConfig
from crossfuse.pipeline.errors import InputError

# Splitting a smaller table costs more in messages than it saves in memory.
MIN_ROWS_PER_SHARD = 4096
# For the towers, the activations and the reader.
RESERVED_MEMORY_SHARE = 0.2
_FUSED_OPTIMIZERS = {"adagrad": EmbOptimType.EXACT_ADAGRAD, "adam": EmbOptimType.ADAM}
# The weights, and the optimizer's state for each.
_FLOATS_PER_WEIGHT = {"adagrad": 2, "adam": 3}
EPSILON = 1e-8


class TableSharder(EmbeddingBagCollectionSharder):
    """Offers whole rows only, table-wise or row-wise, with the optimizer fused into the kernel.

    FBGEMM has no fused Adam on a CPU. There, Adam's tables are copied to every worker and use the
    dense kernel. The two kinds are never mixed, since copied tables ignore the fused optimizer.
    """

    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        self.is_fused = config.table_optimizer != "adam" or device.type == "cuda"
        self.floats_per_weight = _FLOATS_PER_WEIGHT[config.table_optimizer]
        fused_params = {
            "optimizer": _FUSED_OPTIMIZERS[config.table_optimizer],
            "learning_rate": config.table_learning_rate,
            "eps": EPSILON,
        }
        super().__init__(fused_params=fused_params if self.is_fused else None)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["table_wise", "row_wise"] if self.is_fused else ["data_parallel"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused" if self.is_fused else "dense"]


def plan_tables(
    module: nn.Module,
    tables: list[EmbeddingBagConfig],
    sharder: TableSharder,
    batch_size: int,
    device: torch.device,
) -> ShardingPlan:
    """Every worker plans for itself, from the same inputs.

    With TorchRec's `collective_plan`, a failure raises on one worker and the others hang.
    """
    if not tables:
        return ShardingPlan({})
    workers = dist.get_world_size()
    memory, local_workers = _smallest_worker(device)
    # The planner counts the weights alone, so it is offered their share of the memory.
    room = memory // sharder.floats_per_weight
    planner = EmbeddingShardingPlanner(
        topology=Topology(
            world_size=workers,
            local_world_size=local_workers,
            compute_device=device.type,
            hbm_cap=room if device.type == "cuda" else None,
            ddr_cap=int(room * (1 - RESERVED_MEMORY_SHARE)),
        ),
        batch_size=-(-batch_size // workers),
        storage_reservation=FixedPercentageStorageReservation(RESERVED_MEMORY_SHARE),
        proposer=[GreedyProposer(), UniformProposer()],
        constraints={
            table.name: ParameterConstraints(sharding_types=["table_wise"])
            for table in tables
            if sharder.is_fused and table.num_embeddings < MIN_ROWS_PER_SHARD * workers
        },
        debug=False,
    )
    try:
        return planner.plan(module, [sharder])
    except PlannerError:
        weights = sum(table.num_embeddings * table.embedding_dim for table in tables)
        raise InputError(
            f"The tables and their optimizer need {4e-9 * weights * sharder.floats_per_weight:.1f} "
            f"GB, which doesn't fit {workers} worker(s) with {memory / 1e9:.1f} GB each. Lower the "
            "features' size or model.embedding_dim, or add machines."
        ) from None


def _smallest_worker(device: torch.device) -> tuple[int, int]:
    """The least memory that a worker has to itself, and the workers on each host if all agree."""
    is_gpu = device.type == "cuda"
    memory = torch.cuda.mem_get_info(device)[1] if is_gpu else psutil.virtual_memory().total
    everyone: list[tuple[str, int]] = [("", 0)] * dist.get_world_size()
    dist.all_gather_object(everyone, (socket.gethostname(), memory))
    hosts = [host for host, _ in everyone]
    sharing = {hosts.count(host) for host in hosts}
    least = min(total // (1 if is_gpu else hosts.count(host)) for host, total in everyone)
    return least, sharing.pop() if len(sharing) == 1 else 1
