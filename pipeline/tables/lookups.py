"""What every kind of lookup offers: send ids, get the network's inputs, and send gradients back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from crossfuse.models.inputs import ColumnSpan, InputBuilder, Inputs
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.tables.description import Table


@dataclass(frozen=True)
class DeviceBatch:
    """A batch on its device. `routed` has its ids, being sent to their tables or arrived there.

    `counts` (ids in each field) and `longest` (tokens in a sequence) stay on the host, so that
    reading them never waits for a GPU.
    """

    batch: Batch
    counts: list[int]
    longest: int
    routed: list[Any]


class LookedUp(NamedTuple):
    """The network's inputs, and the way back for the gradients of their `sums` and `tokens`.

    `send_back` takes those to the workers that own the rows, where `update_rows` applies them.
    They are two passes, so that the towers' all-reduce can start between them.
    """

    inputs: Inputs
    send_back: Callable[[Tensor | None, Tensor | None], None]
    update_rows: Callable[[], None]


class Lookups(Protocol):
    """A batch goes through `start`, then `waits` times through `wait`, and then `finish`."""

    waits: int

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> DeviceBatch: ...

    def wait(self, moved: DeviceBatch) -> DeviceBatch: ...

    def finish(self, moved: DeviceBatch) -> LookedUp: ...


def tables_by_field(tables: Sequence[Table]) -> dict[int, Table]:
    return dict(sorted((field, table) for table in tables for field in table.fields))


def input_builder(
    tables: Sequence[Table], linear: int, spans: Sequence[ColumnSpan], device: torch.device
) -> InputBuilder:
    by_field = tables_by_field(tables).items()
    widths = [table.embedding for field, table in by_field if field not in table.sequence_fields]
    return InputBuilder(widths, linear, spans, device)


def without_padding(values: Tensor, batch: Batch) -> Tensor:
    # Even a slice of every row would copy the gradient.
    return values[: batch.rows] if len(values) > batch.rows else values


def side_by_side(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
