"""The network on TorchRec: sharded tables under data-parallel towers."""

import zlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedTensor

from crossfuse.models.network import Network, table_width
from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.serve.folder import Blueprint, Shards
from crossfuse.pipeline.train.job import Job, Placement
from crossfuse.pipeline.train.sharding import TableSharder, plan_tables

INITIAL_STD = 1e-4
INITIAL_BLOCK_ROWS = 1 << 14


class _TablesAndNetwork(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.width = table_width(blueprint.options)
        self.configs = [
            EmbeddingBagConfig(
                # Column names may hold characters that torch forbids in a module's name.
                name=f"t{table}",
                feature_names=[f"t{table}"],
                num_embeddings=encoder.table_rows,
                # A fused kernel's width must be a multiple of 4.
                embedding_dim=-(-self.width // 4) * 4,
            )
            for table, encoder in enumerate(blueprint.encoders.tables)
        ]
        self.names = [config.name for config in self.configs]
        self.tables = EmbeddingBagCollection(self.configs, device=torch.device("meta"))
        self.network = Network(blueprint.encoders.shape, blueprint.options)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits, and each field's summed table rows."""
        sums = batch.numbers.new_zeros(batch.rows, 0, self.width)
        if self.names:
            bags = KeyedJaggedTensor(self.names, batch.ids, lengths=batch.lengths.flatten())
            pooled = self.tables(bags).to_dict()
            sums = torch.stack([pooled[name] for name in self.names], dim=1)
            sums = sums[: batch.rows, :, : self.width]
        return self.network(sums, batch.bag_sizes, batch.numbers), sums


class ShardedModel:
    """This worker's part of the model. Its first weights depend on the seed, not on the plan."""

    def __init__(self, job: Job, blueprint: Blueprint, device: torch.device) -> None:
        seed = job.config.train.seed
        torch.manual_seed(seed)
        whole = _TablesAndNetwork(blueprint)
        positives = job.train.positive_weight
        whole.network.prior.fill_(np.log(positives / (job.train.weight - positives)))
        self.network = whole.network.to(device)
        self.sharder = TableSharder(job.config.train, device)
        self._columns = [encoder.column for encoder in blueprint.encoders.tables]
        self._whole = whole
        self._plan = plan_tables(whole, whole.configs, self.sharder, job.batch_size, device)
        self.module = DistributedModelParallel(
            whole, device=device, plan=self._plan, sharders=[self.sharder]
        )
        for (table, first_row), rows in self.shards().items():
            _initialise(rows, first_row, (seed, zlib.crc32(self._columns[table].encode())))
        # Each worker draws its own dropout masks.
        torch.manual_seed(np.random.default_rng([seed, dist.get_rank()]).integers(1 << 62))

    def dense_table_parameters(self) -> Iterator[nn.Parameter]:
        """The tables that no fused optimizer updates."""
        return iter(()) if self.sharder.is_fused else self._whole.tables.parameters()

    def shards(self) -> Shards:
        """The rows that this worker holds, as views of the live weights."""
        state, shards = self._whole.tables.state_dict(), {}
        for table, name in enumerate(self._whole.names):
            weight = state[f"embedding_bags.{name}.weight"]
            if isinstance(weight, ShardedTensor):
                for shard in weight.local_shards():
                    shards[table, shard.metadata.shard_offsets[0]] = shard.tensor.detach()
            else:
                shards[table, 0] = weight.detach()
        return shards

    def placements(self) -> list[Placement]:
        placements = []
        for column, config in zip(self._columns, self._whole.configs, strict=True):
            choice = self._plan.get_plan_for_module("tables")[config.name]
            spans = [(0, config.num_embeddings)] * len(choice.ranks)
            if choice.sharding_spec is not None:
                spans = [
                    (s.shard_offsets[0], s.shard_sizes[0]) for s in choice.sharding_spec.shards
                ]
            how = choice.sharding_type, choice.compute_kernel
            placements += [
                Placement(column, *how, rank, *span, config.embedding_dim)
                for rank, span in zip(choice.ranks, spans, strict=True)
            ]
        return placements


def _initialise(rows: Tensor, first_row: int, seed: tuple[int, int]) -> None:
    """Each block of a table has a seed of its own, so a shard needs only the blocks it overlaps."""
    last_row = first_row + len(rows)
    for start in range(first_row - first_row % INITIAL_BLOCK_ROWS, last_row, INITIAL_BLOCK_ROWS):
        shape = min(INITIAL_BLOCK_ROWS, last_row - start), rows.shape[1]
        block = np.random.default_rng([*seed, start]).standard_normal(shape, np.float32)
        block = block[max(first_row - start, 0) :] * INITIAL_STD
        rows[max(start - first_row, 0) :][: len(block)].copy_(torch.from_numpy(block))
