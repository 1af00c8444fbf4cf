"""Lookups for a model whose every field holds one id a row, straight on FBGEMM's kernels.

All shapes are then known beforehand. So no lengths are exchanged, the host never waits for a GPU,
and a step has three all-to-alls however the tables are sharded: ids, rows and gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from crossfuse.models.inputs import ColumnSpan
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.system.hardware import gathered
from crossfuse.pipeline.tables import lookups
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.tables.description import Table


class _Slot(NamedTuple):
    """One field's lookup in one shard of its table."""

    span: ColumnSpan
    first_row: int
    rows: int


class _Kernels:
    """Calls several of FBGEMM's kernels, for some of this worker's shards, as if they were one."""

    def __init__(self, kernels: Sequence[Any], device: torch.device) -> None:
        by_kernel = [_slots(kernel) for kernel in kernels]
        self.slots = [slot for slots in by_kernel for slot in slots]
        self.fields = _indices([slot.span.field for slot in self.slots], device)
        self._modules = [kernel.emb_module for kernel in kernels]
        self._counts = [len(slots) for slots in by_kernel]
        self._widths = [sum(slot.span.width for slot in slots) for slots in by_kernel]
        self.width = sum(self._widths)
        self._offsets = cache(lambda ids: torch.arange(ids + 1, device=device))

    def look_up(self, ids: Tensor) -> list[Tensor]:
        """From [slots, N] to each kernel's [N, columns]."""
        return [
            module(own.flatten(), self._offsets(own.numel()))
            for module, own in zip(self._modules, ids.split(self._counts), strict=True)
        ]

    def backward(self, looked_up: list[Tensor], gradient: Tensor) -> None:
        if looked_up:
            pieces = [piece.contiguous() for piece in gradient.split(self._widths, 1)]
            torch.autograd.backward(looked_up, pieces)


class LocalLookups:
    """The lookups of a single worker, which exchange nothing."""

    waits = 0

    def __init__(
        self, kernels: Sequence[Any], tables: Sequence[Table], linear: int, device: torch.device
    ) -> None:
        self._kernels = _Kernels(kernels, device)
        spans = [slot.span for slot in self._kernels.slots]
        self._inputs = lookups.input_builder(tables, linear, spans, device)
        self._one = torch.ones((), dtype=torch.int32, device=device)

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> lookups.DeviceBatch:
        batch, ids = _on_device(batch, self._one, to_device)
        return lookups.DeviceBatch(
            batch, [batch.rows] * len(ids), 1, [ids[self._kernels.fields].long()]
        )

    def wait(self, moved: lookups.DeviceBatch) -> lookups.DeviceBatch:
        return moved

    def finish(self, moved: lookups.DeviceBatch) -> lookups.LookedUp:
        pooled = lookups.side_by_side(self._kernels.look_up(*moved.routed))
        inputs = self._inputs(pooled, moved.batch.bag_sizes, moved.batch.numbers)
        return lookups.LookedUp(
            inputs, lambda gradient, _: inputs.sums.backward(gradient), lambda: None
        )


class ExchangedLookups:
    """For several workers. Each sends P ids for each slot, where P is the largest of their batches.

    Rows travel transposed, [columns, P], so that the workers' pieces stack whatever their widths.
    A table that is split by rows looks up every id in every shard, and zeroes those of the others.
    """

    waits = 1

    def __init__(
        self,
        sharded: Sequence[Any],
        copied: Sequence[Any],
        tables: Sequence[Table],
        linear: int,
        collectives: Collectives,
        device: torch.device,
    ) -> None:
        self._sharded, self._copied = _Kernels(sharded, device), _Kernels(copied, device)
        self._collectives, self._workers = collectives, collectives.workers
        own, by_field = self._sharded.slots, lookups.tables_by_field(tables)
        everyone = gathered(own)
        slots = [slot for slots in everyone for slot in slots]
        self._fields = _indices([slot.span.field for slot in slots], device)
        self._counts = [len(slots) for slots in everyone]
        self._widths = [sum(slot.span.width for slot in slots) for slots in everyone]

        self._first_rows = _indices([slot.first_row for slot in own], device)[:, None]
        self._rows = _indices([slot.rows for slot in own], device)[:, None]
        self._splits_rows = any(slot.rows < by_field[slot.span.field].rows for slot in own)
        slots_of_columns = [n for n, slot in enumerate(own) for _ in range(slot.span.width)]
        self._slots_of_columns = _indices(slots_of_columns, device)

        whole = [ColumnSpan(field, 0, table.width) for field, table in by_field.items()]
        *starts, self._columns = [0, *accumulate(span.width for span in whole)]
        spans = [slot.span for slot in slots + self._copied.slots]
        targets = [starts[r.field] + r.first_column + n for r in spans for n in range(r.width)]
        self._targets = _indices(targets, device)
        self._inputs = lookups.input_builder(tables, linear, whole, device)
        self._one = torch.ones((), dtype=torch.int32, device=device)

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> lookups.DeviceBatch:
        batch, ids = _on_device(batch, self._one, to_device)
        padded = batch.lengths.shape[1]
        # The padding looks up row 0, and gives it a gradient of zero.
        ids = F.pad(ids, (0, padded - batch.rows)) if padded > batch.rows else ids
        each = len(self._sharded.slots)
        arriving, work = ids.new_empty(self._workers * each, padded), None
        if len(self._fields):
            counts = [each] * self._workers, self._counts
            work = dist.all_to_all_single(arriving, ids[self._fields], *counts, async_op=True)
        copied = ids[self._copied.fields].long()
        return lookups.DeviceBatch(batch, [batch.rows] * len(ids), 1, [copied, arriving, work])

    def wait(self, moved: lookups.DeviceBatch) -> lookups.DeviceBatch:
        copied, arrived, work = moved.routed
        if work is not None:
            work.wait()
        by_slot = arrived.unflatten(0, (self._workers, len(self._rows))).transpose(0, 1)
        ids = by_slot.flatten(1) - self._first_rows
        if not self._splits_rows:
            return replace(moved, routed=[copied, ids])
        is_own = (ids >= 0) & (ids < self._rows)
        return replace(moved, routed=[copied, ids * is_own, is_own])

    def finish(self, moved: lookups.DeviceBatch) -> lookups.LookedUp:
        copied_ids, ids, *is_own = moved.routed
        workers, width, padded = self._workers, self._sharded.width, copied_ids.shape[1]
        owned, copied = self._sharded.look_up(ids), self._copied.look_up(copied_ids)
        with torch.no_grad():
            sent = moved.batch.numbers.new_empty(workers, width, padded)
            if owned:
                sent.copy_(lookups.side_by_side(owned).view(workers, padded, width).mT)
            masks = [
                own[self._slots_of_columns].view(width, workers, padded).transpose(0, 1)
                for own in is_own
            ]
            for mask in masks:
                sent *= mask
            arrived = self._exchanged(sent.flatten(0, 1), self._widths, [width] * workers)
            pieces = torch.cat([arrived, *(values.T for values in copied)]) if copied else arrived
            columns = pieces.new_zeros(self._columns, padded).index_add_(0, self._targets, pieces)
            whole = columns.T.contiguous()
        pooled = lookups.without_padding(whole.requires_grad_(torch.is_grad_enabled()), moved.batch)
        inputs = self._inputs(pooled, moved.batch.bag_sizes, moved.batch.numbers)
        gradients: list[Tensor] = []

        def send_back(gradient: Tensor | None, _: Tensor | None) -> None:
            (of_whole,) = torch.autograd.grad(inputs.sums, whole, gradient)
            sharded, of_copied = of_whole.T.contiguous()[self._targets].tensor_split([len(arrived)])
            returned = self._exchanged(sharded, [width] * workers, self._widths)
            returned = returned.view(workers, width, padded).div_(workers)
            for mask in masks:
                returned *= mask
            gradients.extend([returned.mT.flatten(0, 1), of_copied.T])

        def update_rows() -> None:
            self._sharded.backward(owned, gradients[0])
            self._copied.backward(copied, gradients[1])

        return lookups.LookedUp(inputs, send_back, update_rows)

    def _exchanged(self, sent: Tensor, to_get: list[int], to_send: list[int]) -> Tensor:
        if not len(self._fields):
            return sent
        rounded = sent.to(self._collectives.dtype)
        arrived = rounded.new_empty(sum(to_get), sent.shape[1])
        with self._collectives.timed():
            dist.all_to_all_single(arrived, rounded, to_get, to_send)
        return arrived.float()


def _slots(kernel: Any) -> list[_Slot]:
    """A kernel's slots, in the order in which it takes their ids."""
    slots = []
    for shard in kernel.config.embedding_tables:
        row, column = shard.local_metadata.shard_offsets if shard.local_metadata else (0, 0)
        spans = (ColumnSpan(int(f[1:]), column, shard.local_cols) for f in shard.feature_names)
        slots += [_Slot(span, row, shard.local_rows) for span in spans]
    return slots


def _on_device(
    batch: Batch, one: Tensor, to_device: Callable[[Tensor], Tensor]
) -> tuple[Batch, Tensor]:
    """The batch on its device, and its ids as [fields, rows]. Lengths of 1 need no copy."""
    batch = replace(batch, lengths=one.expand(batch.lengths.shape)).map(to_device)
    return batch, batch.ids.view(len(batch.lengths), batch.rows)


def _indices(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)
