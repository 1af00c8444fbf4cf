"""A step's way through the tables: ids out, rows back as the network takes them, then gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.train.tables import Table


@dataclass(frozen=True)
class Fed:
    """A batch on its device. `routed` has its ids, on their way to the rows or arrived there.

    The host's own figures are there so that nothing need ask a GPU: how many ids each field has,
    and the longest sequence.
    """

    batch: Batch
    counts: list[int]
    longest: int
    routed: list[Any]


class LookedUp(NamedTuple):
    """`sums` and `tokens` are as in the network's inputs.

    `send_back` takes their gradients to the workers that own the rows, where `update_rows` applies
    them. They are two passes, so that the towers' all-reduce can start between them.
    """

    sums: Tensor
    tokens: Tensor
    send_back: Callable[[Tensor | None, Tensor | None], None]
    update_rows: Callable[[], None]


class Lookups(Protocol):
    """A batch goes through `start`, then `waits` times through `wait`, and then `finish`."""

    waits: int

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> Fed: ...

    def wait(self, fed: Fed) -> Fed: ...

    def finish(self, fed: Fed) -> LookedUp: ...


class Run(NamedTuple):
    """Some of the columns of a field's table."""

    field: int
    first_column: int
    width: int


def tables_by_field(tables: Sequence[Table]) -> dict[int, Table]:
    return dict(sorted((field, table) for table in tables for field in table.fields))


class FieldOrder:
    """Turns looked-up rows, with their `runs` side by side, into the network's `sums`."""

    def __init__(
        self, runs: Sequence[Run], tables: Sequence[Table], linear: int, device: torch.device
    ) -> None:
        bags = [table for table in tables_by_field(tables).values() if not table.is_sequence]
        widest = max(table.embedding for table in bags)
        self._bags, self._width = len(bags), widest + linear
        stored = [(r.field, r.first_column + n) for r in runs for n in range(r.width)]
        self._columns = None
        if stored != sorted(stored) or any(table.embedding < widest for table in bags):
            places, zero = {column: place for place, column in enumerate(stored)}, len(stored)
            columns = []
            for field, table in enumerate(bags):
                own = [places[field, n] for n in range(table.embedding + linear)]
                padding = [zero] * (widest - table.embedding)
                columns += own[: table.embedding] + padding + own[table.embedding :]
            self._columns = torch.tensor(columns, device=device)

    def __call__(self, values: Tensor, rows: int) -> Tensor:
        # Even a slice of every row would copy the gradient.
        values = values[:rows] if len(values) > rows else values
        if self._columns is not None:
            values = F.pad(values, (0, 1)).index_select(1, self._columns)
        sums = values.unflatten(1, (self._bags, -1))
        return sums[..., : self._width] if sums.shape[2] > self._width else sums
