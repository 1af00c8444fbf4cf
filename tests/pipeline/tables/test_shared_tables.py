"""One table behind an id, a pooled list and a sequence, against plain torch."""

import pytest
import torch
import torch.distributed as dist
from process_group import on_ranks

from crossfuse.pipeline.config.training import TrainConfig
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.system.hardware import group_hardware
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.tables.description import Table
from crossfuse.pipeline.tables.input_pipeline import InputPipeline
from crossfuse.pipeline.tables.sharded_tables import ShardedTables

ROWS, WIDTH, TABLE_ROWS, CPU = 5, 6, 30, torch.device("cpu")
# The fields are an item, a site, a list of items, and a sequence of items.
TABLE_OF_FIELD = 0, 1, 0, 0


def batch_of(rank):
    random = torch.Generator().manual_seed(rank)
    lengths = torch.randint(1, 4, (4, ROWS), generator=random, dtype=torch.int32)
    lengths[:2] = 1
    ids = torch.randint(TABLE_ROWS, (int(lengths.sum()),), generator=random, dtype=torch.int32)
    return Batch(ids, lengths, torch.zeros(ROWS, 0, 2), torch.zeros(ROWS, 1), torch.ones(ROWS))


def first_weights():
    return torch.randn(2, TABLE_ROWS, 8, generator=torch.Generator().manual_seed(9))


def window(block, values):
    rows = slice(block.first_row, block.first_row + len(values))
    return block.table, rows, slice(block.first_column, block.first_column + values.shape[1])


def sharded_step(sharding):
    """The gradients are the inputs themselves: those of half their squared sum."""
    tables = [
        Table("item", (0, 2, 3), TABLE_ROWS, WIDTH, 1, (3,), sharding, None, 0),
        Table("site", (1,), TABLE_ROWS, WIDTH, 1, (), sharding, None, 0),
    ]
    collectives = Collectives(CPU, torch.float32)
    sharded = ShardedTables(tables, TrainConfig(), ROWS, group_hardware(CPU), CPU, collectives)
    for block, values in sharded.blocks().items():
        values.copy_(first_weights()[window(block, values)] if block.state == "weights" else 0)
    lookups = sharded.lookups(linear=1, has_lists=True)
    sharded.begin_step(0.1, 1)
    (moved,) = InputPipeline(lookups, collectives, CPU, False)([batch_of(dist.get_rank())])
    found = lookups.finish(moved)
    sums, tokens = found.inputs.sums.detach(), found.inputs.tokens.detach()
    found.send_back(sums, tokens)
    found.update_rows()
    squares = torch.zeros_like(first_weights())
    for block, values in sharded.blocks().items():
        if block.state == "sum":
            squares[window(block, values)] = values
    return sums.numpy(), tokens.numpy(), squares.numpy()


def plain_lookup(weights, batch):
    ids = batch.ids.long().split(batch.lengths.flatten().tolist())
    rows = [
        [weights[table][own] for own in ids[n * ROWS :][:ROWS]]
        for n, table in enumerate(TABLE_OF_FIELD)
    ]
    sums = torch.stack([torch.stack([own.sum(0) for own in field]) for field in rows[:3]], 1)
    tokens = torch.nn.utils.rnn.pad_sequence(rows[3], batch_first=True)
    return sums[..., : WIDTH + 1], tokens[:, None, :, :WIDTH]


@pytest.mark.parametrize(
    ("workers", "sharding"), [(1, "auto"), (2, "row_wise"), (2, "column_wise")]
)
def test_every_use_reads_and_trains_the_same_rows(workers, sharding):
    ranks, weights = on_ranks(workers, sharded_step, sharding), first_weights().requires_grad_()
    for rank, (*found, _) in enumerate(ranks):
        for ours, plain in zip(found, plain_lookup(weights, batch_of(rank)), strict=True):
            assert ours == pytest.approx(plain.detach().numpy(), abs=1e-5)
            (plain.square().sum() / 2 / workers).backward()
    # Adagrad's state is the square of the one gradient that all of the uses add up to.
    squares = sum(own for *_, own in ranks)
    assert squares == pytest.approx(weights.grad.square().numpy(), rel=1e-3, abs=1e-5)
