"""One worker's part of the tables, on TorchRec."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel

from crossfuse.pipeline.config.training import TrainConfig
from crossfuse.pipeline.errors import InputError, NoRoomError
from crossfuse.pipeline.serve.blocks import WEIGHTS, Block
from crossfuse.pipeline.system.hardware import Hardware, gathered
from crossfuse.pipeline.system.heartbeat import ACTIVITY
from crossfuse.pipeline.tables import sharding
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.tables.copied_tables import CopiedTables
from crossfuse.pipeline.tables.description import Table
from crossfuse.pipeline.tables.jagged_lookups import JaggedLookups
from crossfuse.pipeline.tables.lookups import Lookups
from crossfuse.pipeline.tables.single_id_lookups import ExchangedLookups, LocalLookups

INITIAL_STD = 1e-4
INITIAL_BLOCK_ROWS = 1 << 14


class ShardedTables:
    """This worker's shards. Call `initialise`, or fill `blocks`, before the first lookup."""

    # What the optimizer's state had seen before this run, for Adam's bias correction.
    earlier_steps = 0

    def __init__(
        self,
        tables: Sequence[Table],
        config: TrainConfig,
        batch_size: int,
        hardware: Hardware,
        device: torch.device,
        collectives: Collectives,
    ) -> None:
        self._tables = tables
        self._collectives = collectives
        self._config = config
        self._device = device
        self.parameters = sum(table.rows * (table.embedding + table.linear) for table in tables)
        plan = _agreed_plan(tables, config, batch_size, hardware)
        sharding.move_to_devices(plan, gathered(device))
        self.placements = sharding.placements(plan, tables, config.table_optimizer, hardware)
        self._model = DistributedModelParallel(
            sharding.unsharded_tables(tables),
            device=device,
            plan=plan,
            sharders=[
                kind(config, collectives.codecs())
                for kind in (sharding.TableSharder, sharding.SequenceSharder)
            ],
            init_data_parallel=False,
        )
        self._collections = dict(self._model.module.items())
        # TorchRec's state dicts name a fused table's state unlike a copied one's, so we take both
        # from the kernels.
        for collection in self._collections.values():
            collection._lookups[:] = map(_without_ddp, collection._lookups)
        lookups = [lookup for each in self._collections.values() for lookup in each._lookups]
        self._kernels = [kernel for lookup in lookups for kernel in lookup._emb_modules]
        self._copied = {
            kernel: CopiedTables(
                config.table_optimizer,
                kernel.emb_module.weights,
                [(t.local_rows, t.local_cols) for t in kernel.config.embedding_tables],
            )
            for kernel in self._kernels
            if kernel.config.compute_kernel.value == "dense"
        }

    def lookups(self, linear: int, has_lists: bool) -> Lookups:
        """The fastest lookups that suit these tables. `linear` is the linear term's width."""
        tables, collectives, device = self._tables, self._collectives, self._device
        is_fixed = bool(tables) and not has_lists and all(shard.rows for shard in self.placements)
        if is_fixed and collectives.workers == 1:
            return LocalLookups(self._kernels, tables, linear, device)
        sharded = [kernel for kernel in self._kernels if kernel not in self._copied]
        # Fused Adam would move the rows that padding looks up, though their gradient is zero.
        is_fused_adam = self._config.table_optimizer == "adam" and device.type == "cuda"
        if is_fixed and not is_fused_adam:
            copied = list(self._copied)
            return ExchangedLookups(sharded, copied, tables, linear, collectives, device)
        return JaggedLookups(self._collections, tables, linear, collectives)

    def begin_step(self, rate: float, step: int) -> None:
        """Sets the fused kernels' rate and step count, which they read at the lookup."""
        for kernel in self._kernels:
            if kernel not in self._copied:
                module, done = kernel.emb_module, self.earlier_steps + step - 1
                module.set_learning_rate(rate)
                # Adam's bias correction goes by this count, and every lookup adds one to it, an
                # evaluation's too. While it is 0, FBGEMM takes the count on the device instead.
                module.iter_cpu.fill_(done)
                if not done:
                    module.iter.zero_()

    def update_copies(self, rate: float, step: int) -> None:
        for optimizer in self._copied.values():
            self._collectives.start_averaging(optimizer.gradient)()
            optimizer.step(rate, self.earlier_steps + step)

    def blocks(self, copies: bool = True) -> dict[Block, Tensor]:
        """Views of this worker's weights and optimizer state. After a write, call `rewritten`."""
        blocks = {}
        for kernel in self._kernels:
            if kernel in self._copied and not copies:
                continue
            kernel.flush()
            shards, weights = kernel.config.embedding_tables, kernel.split_embedding_weights()
            for shard, rows, state in zip(shards, weights, self._state(kernel), strict=True):
                corner = shard.local_metadata.shard_offsets if shard.local_metadata else (0, 0)
                for name, values in {WEIGHTS: rows, **state}.items():
                    if len(values):
                        block = Block(name, int(shard.name[1:]), *corner)
                        blocks[block] = values.detach().view(len(rows), -1)
        return blocks

    def rewritten(self) -> None:
        """Empties the GPU caches, which a write to `blocks` has made stale."""
        for kernel in self._kernels:
            if kernel not in self._copied:
                kernel.purge()

    def initialise(self) -> None:
        """Draws the first weights, from the seed and the column's name, whatever the plan."""
        for block, values in self.blocks().items():
            if block.state == WEIGHTS:
                _draw(values, block, self._tables[block.table], self._config.seed)
            else:
                values.zero_()
        self.rewritten()

    def _state(self, kernel: Any) -> list[dict[str, Tensor]]:
        if kernel not in self._copied:
            return kernel.emb_module.get_optimizer_state()
        return self._copied[kernel].states()


def _without_ddp(lookup: Any) -> Any:
    """Unwraps DistributedDataParallel, whose first step rounds differently, also on a resume."""
    if not isinstance(lookup, DistributedDataParallel):
        return lookup
    lookup._remove_autograd_hooks()
    return lookup.module


def _agreed_plan(*arguments: Any) -> Any:
    """Plans on the first worker. TorchRec's `collective_plan` would hang the rest on an error."""
    result: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            result = [sharding.plan_tables(*arguments)]
        except (InputError, NoRoomError) as error:
            result = [error]
    dist.broadcast_object_list(result)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


def _draw(values: Tensor, block: Block, table: Table, seed: int) -> None:
    """Fills a shard at random. Each run of rows has its own seed, so it draws only its own runs."""
    first, last = block.first_row, block.first_row + len(values)
    columns = slice(block.first_column, block.first_column + values.shape[1])
    for start in range(first - first % INITIAL_BLOCK_ROWS, last, INITIAL_BLOCK_ROWS):
        random = np.random.default_rng([seed, zlib.crc32(table.column.encode()), start])
        shape = min(INITIAL_BLOCK_ROWS, last - start), table.width
        drawn = random.standard_normal(shape, np.float32)[max(first - start, 0) :, columns]
        values[max(start - first, 0) :][: len(drawn)].copy_(torch.from_numpy(drawn * INITIAL_STD))
        ACTIVITY.beat()
