"""Asks TorchRec's planner where each table should live. It needs no process group."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import ParameterConstraints, PlannerError
from torchrec.distributed.types import CacheParams, ShardingPlan

from crossfuse.pipeline.config.training import TrainConfig
from crossfuse.pipeline.errors import InputError, NoRoomError
from crossfuse.pipeline.system.hardware import Hardware
from crossfuse.pipeline.tables.description import Placement, Table, floats_per_weight

# Splitting a smaller table costs more in messages than it saves in memory, and copying a larger
# one sends all of its gradient on every step.
SMALL_TABLE_ROWS = 4096
# The planner's search takes time in the square of the tables. More of them are placed by size.
SEARCHED_TABLES, SPLIT_SHARES = 64, (0.5, 0.05)
# For the towers, the activations, the reader and saving.
RESERVED_MEMORY_SHARE = 0.2
# The share of a table in host memory that a GPU caches: the first of these that fits.
GPU_CACHES = 0.2, 0.05, 0.01
# FBGEMM's CUDA kernels are built for no wider rows.
WIDEST_GPU_SHARD = 2048
EPSILON = 1e-8
_CACHED = "fused_uvm_caching"
_FUSED_OPTIMIZERS = {
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
}


class _Choices(BaseEmbeddingSharder):
    """Offers only the shardings that all train the same model with the chosen optimizer."""

    def __init__(self, config: TrainConfig, codecs: dict[str, Any] | None = None) -> None:
        self.optimizer = config.table_optimizer
        super().__init__(
            fused_params={
                "optimizer": _FUSED_OPTIMIZERS[self.optimizer],
                "learning_rate": config.table_learning_rate,
                "eps": EPSILON,
            },
            qcomm_codecs_registry=codecs,
        )

    def sharding_types(self, compute_device_type: str) -> list[str]:
        if self.optimizer == "adam" and compute_device_type == "cpu":
            return ["data_parallel"]
        left_out = {"adam": "data_parallel", "rowwise_adagrad": "column_wise"}.get(self.optimizer)
        every = ["table_wise", "row_wise", "column_wise", "data_parallel"]
        return [sharding for sharding in every if sharding != left_out]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        if sharding_type == "data_parallel":
            return ["dense"]
        return ["fused", _CACHED] if compute_device_type == "cuda" else ["fused"]


class TableSharder(_Choices, EmbeddingBagCollectionSharder):
    pass


class SequenceSharder(_Choices, EmbeddingCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        """On a CPU, the kernel of a copied table pools its rows whatever it is told."""
        offered = super().sharding_types(compute_device_type)
        return [sharding for sharding in offered if sharding != "data_parallel"]


class _SortedEnumerator(EmbeddingEnumerator):
    """Sorts the planner's options. TorchRec's order varies, and so would the plan in a tie."""

    def enumerate(self, *arguments: Any, **keywords: Any) -> list[Any]:
        options = super().enumerate(*arguments, **keywords)
        return sorted(options, key=lambda o: (int(o.name[1:]), o.sharding_type, o.compute_kernel))


class _FirstThatFits(GreedyProposer):
    """Skips ever more of the greedy proposals, each of which changes one table, until one fits."""

    _current_proposal: dict[str, int]
    _stride, _fits = 1, False

    def propose(self) -> Any:
        return None if self._fits else super().propose()

    def feedback(self, partitionable: bool, *_: Any, **__: Any) -> None:
        self._fits = partitionable
        for _step in range(0 if partitionable else self._stride):
            last = self._current_proposal.copy()
            super().feedback(partitionable)
            if not self._current_proposal:
                # The last proposal needs the least of a GPU's memory, so it is never skipped.
                self._current_proposal = last if _step else {}
                break
        self._stride *= 2


def unsharded_tables(tables: Sequence[Table]) -> nn.ModuleDict:
    """TorchRec's modules on the meta device. Tables are named by index, not by column."""
    collections = nn.ModuleDict()
    for name in sorted({table.collection for table in tables}):
        config = torchrec.EmbeddingBagConfig if name == "bags" else torchrec.EmbeddingConfig
        collection = (
            torchrec.EmbeddingBagCollection if name == "bags" else torchrec.EmbeddingCollection
        )
        configs = [
            config(
                name=f"t{place}",
                feature_names=[f"f{field}" for field in table.fields],
                num_embeddings=table.rows,
                embedding_dim=table.width,
                init_fn=lambda weights: None,
            )
            for place, table in enumerate(tables)
            if table.collection == name
        ]
        collections[name] = collection(configs, device=torch.device("meta"))
    return collections


@contextmanager
def _without_logging() -> Iterator[None]:
    """Silences the planner, which logs every copied table and every failed try."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


@_without_logging()
def plan_tables(
    tables: Sequence[Table], config: TrainConfig, batch_size: int, hardware: Hardware
) -> ShardingPlan:
    if not tables:
        return ShardingPlan({})
    sharders = [TableSharder(config), SequenceSharder(config)]
    # The planner counts the weights alone, so it is offered their share of the memory.
    floats = floats_per_weight(config.table_optimizer, min(table.width for table in tables))
    topology = Topology(
        world_size=hardware.workers,
        local_world_size=hardware.workers_per_host,
        compute_device=hardware.device,
        hbm_cap=int(hardware.gpu_bytes / floats) or None,
        ddr_cap=max(int(_host_room(tables, hardware) / floats), 1),
    )
    batch_size = -(-batch_size // hardware.workers)
    is_searched = len(tables) <= SEARCHED_TABLES
    layouts = [tables] if is_searched else [_settled(tables, hardware, s) for s in SPLIT_SHARES]
    for gpu_cache, layout in product(GPU_CACHES if hardware.gpu_bytes else [None], layouts):
        constraints = {
            f"t{place}": _constraints(
                table, sharders[bool(table.sequence_fields)], hardware, table.gpu_cache or gpu_cache
            )
            for place, table in enumerate(layout)
        }
        planner = EmbeddingShardingPlanner(
            topology=topology,
            batch_size=batch_size,
            enumerator=_SortedEnumerator(topology, batch_size, constraints),
            storage_reservation=FixedPercentageStorageReservation(RESERVED_MEMORY_SHARE),
            proposer=[GreedyProposer(), UniformProposer()] if is_searched else _FirstThatFits(),
            constraints=constraints,
            stats=NoopEmbeddingStats(),
            debug=False,
        )
        with suppress(PlannerError):
            return planner.plan(unsharded_tables(tables), sharders)
    raise NoRoomError(_what_to_change(tables, config, hardware))


def _settled(tables: Sequence[Table], hardware: Hardware, share: float) -> list[Table]:
    """Splits by rows each table above this share of a worker's load, and keeps the others whole."""
    most = share * sum(table.rows * table.width for table in tables) / hardware.workers

    def sharding(table: Table) -> Any:
        can_split = hardware.workers > 1 and table.rows >= SMALL_TABLE_ROWS
        return "row_wise" if can_split and table.rows * table.width > most else "table_wise"

    return [
        replace(table, sharding=sharding(table))
        if table.sharding == "auto" and table.width <= WIDEST_GPU_SHARD
        else table
        for table in tables
    ]


def _constraints(
    table: Table, sharder: _Choices, hardware: Hardware, gpu_cache: float | None
) -> ParameterConstraints:
    wanted: set[str] = {table.sharding}
    offered = sharder.sharding_types(hardware.device)
    if table.sharding == "auto":
        wanted = {"table_wise"}
        if hardware.workers > 1 and table.rows <= SMALL_TABLE_ROWS and not table.gpu_cache:
            wanted.add("data_parallel")
        if hardware.workers > 1 and table.rows >= SMALL_TABLE_ROWS * hardware.workers:
            wanted |= {"row_wise", "column_wise"}
    # The widest slices that give every worker one. By itself the planner cuts none below 128.
    slices = [n for n in range(4, table.width // hardware.workers + 1, 4) if table.width % n == 0]
    is_too_wide = hardware.device == "cuda" and table.width > WIDEST_GPU_SHARD
    if is_too_wide:
        if "column_wise" not in offered or table.sharding not in ("auto", "column_wise"):
            raise InputError(
                f"The table of {table.column!r} is {table.width:,} wide, so a GPU needs it split "
                f"into slices of at most {WIDEST_GPU_SHARD:,} columns. Leave its sharding to auto "
                "and use another train.table_optimizer than rowwise_adagrad, or lower "
                "model.embedding_dim."
            )
        wanted, slices = {"column_wise"}, [n for n in slices if n <= WIDEST_GPU_SHARD]
    return ParameterConstraints(
        sharding_types=[sharding for sharding in offered if sharding in wanted] or offered,
        min_partition=max(slices, default=4) if wanted == {"column_wise"} else None,
        compute_kernels=[_CACHED] if table.gpu_cache else None,
        cache_params=CacheParams(load_factor=gpu_cache) if gpu_cache else None,
    )


def _host_room(tables: Sequence[Table], hardware: Hardware) -> float:
    vocabularies = sum(table.vocabulary_bytes for table in tables)
    return hardware.host_bytes * (1 - RESERVED_MEMORY_SHARE) - vocabularies


def move_to_devices(plan: ShardingPlan, devices: Sequence[torch.device]) -> None:
    """Gives each shard its worker's real card. The planner assumes equal hosts, from card 0."""
    for choices in plan.plan.values():
        for spec in (choice.sharding_spec for choice in choices.values()):
            for shard in spec.shards if spec is not None else ():
                rank = shard.placement.rank()
                shard.placement = type(shard.placement)(f"rank:{rank}/{devices[rank]}")


def placements(
    plan: ShardingPlan, tables: Sequence[Table], optimizer: str, hardware: Hardware
) -> list[Placement]:
    found = []
    for place, table in enumerate(tables):
        choice = plan.get_plan_for_module(table.collection)[f"t{place}"]
        kernel, spec = choice.compute_kernel, choice.sharding_spec
        rectangles = [((0, 0), (table.rows, table.width))] * len(choice.ranks)
        if spec is not None:
            rectangles = [(shard.shard_offsets, shard.shard_sizes) for shard in spec.shards]
        for rank, ((row, column), (rows, width)) in zip(choice.ranks, rectangles, strict=True):
            # A copied table also holds its gradient.
            floats = floats_per_weight(optimizer, width) + (kernel == "dense")
            size = round(4 * rows * width * floats)
            host, gpu = (0, size) if hardware.gpu_bytes else (size, 0)
            if kernel == _CACHED:
                host, gpu = size, round(4 * rows * width * choice.cache_params.load_factor)
            where = table.column, choice.sharding_type, kernel, rank, row, rows, column, width
            found.append(Placement(*where, host, gpu))
    return found


def _what_to_change(tables: Sequence[Table], config: TrainConfig, hardware: Hardware) -> str:
    optimizer, narrowest = config.table_optimizer, min(table.width for table in tables)
    floats = floats_per_weight(optimizer, narrowest)
    sizes = {table.column: 4 * table.rows * table.width * floats for table in tables}
    needed, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__)
    room = hardware.gpu_bytes * (1 - RESERVED_MEMORY_SHARE) or _host_room(tables, hardware)
    changes = [
        f"let the planner split {table.column!r}, which is set to {table.sharding}"
        for table in tables
        if table.sharding in ("table_wise", "data_parallel") and sizes[table.column] > room
    ]
    if optimizer == "adam" and hardware.device == "cpu":
        changes = ["set train.table_optimizer=adagrad, as Adam copies the tables to every CPU"]
    elif room > 0 and needed > room * hardware.workers:
        changes.append(f"use {math.ceil(needed / room)} such workers or more")
    if hardware.gpu_bytes:
        changes.append("give the hosts more memory, for the GPUs to cache from")
    if optimizer != "rowwise_adagrad":
        lighter = needed / floats * floats_per_weight("rowwise_adagrad", narrowest)
        changes.append(f"set train.table_optimizer=rowwise_adagrad ({lighter / 1e9:,.1f} GB)")
    changes.append("lower model.embedding_dim")
    changes.append(f"shrink the largest table, {largest!r} ({sizes[largest] / 1e9:,.1f} GB)")
    cached = ", even with the rest in host memory" if hardware.gpu_bytes else ""
    return (
        f"The tables and their optimizer need {needed / 1e9:,.1f} GB, which doesn't fit "
        f"{hardware.workers} worker(s) with room for {max(room, 0) / 1e9:,.1f} GB each{cached}. "
        f"To make it fit: {'; or '.join(changes)}."
    )
