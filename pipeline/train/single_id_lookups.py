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

from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.train.lookups import Fed, FieldOrder, LookedUp, Run, tables_by_field
from crossfuse.pipeline.train.tables import Table
from crossfuse.pipeline.train.traffic import Traffic


class _Slot(NamedTuple):
    """One field's use of one shard."""

    run: Run
    first_row: int
    rows: int


class _Kernels:
    """FBGEMM's kernels for some of this worker's shards, as one."""

    def __init__(self, kernels: Sequence[Any], device: torch.device) -> None:
        by_kernel = [_slots(kernel) for kernel in kernels]
        self.slots = [slot for slots in by_kernel for slot in slots]
        self.fields = _indices([slot.run.field for slot in self.slots], device)
        self._modules = [kernel.emb_module for kernel in kernels]
        self._counts = [len(slots) for slots in by_kernel]
        self._widths = [sum(slot.run.width for slot in slots) for slots in by_kernel]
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
    """For a worker that is alone."""

    waits = 0

    def __init__(
        self, kernels: Sequence[Any], tables: Sequence[Table], linear: int, device: torch.device
    ) -> None:
        self._kernels = _Kernels(kernels, device)
        runs = [slot.run for slot in self._kernels.slots]
        self._field_order = FieldOrder(runs, tables, linear, device)
        self._one = torch.ones((), dtype=torch.int32, device=device)

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> Fed:
        batch, ids = _on_device(batch, self._one, to_device)
        return Fed(batch, [batch.rows] * len(ids), 1, [ids[self._kernels.fields].long()])

    def wait(self, fed: Fed) -> Fed:
        return fed

    def finish(self, fed: Fed) -> LookedUp:
        sums = self._field_order(_side_by_side(self._kernels.look_up(*fed.routed)), fed.batch.rows)
        return LookedUp(
            sums, _no_tokens(sums), lambda gradient, _: sums.backward(gradient), lambda: None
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
        traffic: Traffic,
        device: torch.device,
    ) -> None:
        self._sharded, self._copied = _Kernels(sharded, device), _Kernels(copied, device)
        self._traffic, self._workers = traffic, traffic.workers
        own, by_field = self._sharded.slots, tables_by_field(tables)
        everyone = [own] * self._workers
        dist.all_gather_object(everyone, own)
        slots = [slot for slots in everyone for slot in slots]
        self._fields = _indices([slot.run.field for slot in slots], device)
        self._counts = [len(slots) for slots in everyone]
        self._widths = [sum(slot.run.width for slot in slots) for slots in everyone]

        self._first_rows = _indices([slot.first_row for slot in own], device)[:, None]
        self._rows = _indices([slot.rows for slot in own], device)[:, None]
        self._splits_rows = any(slot.rows < by_field[slot.run.field].rows for slot in own)
        slots_of_columns = [n for n, slot in enumerate(own) for _ in range(slot.run.width)]
        self._slots_of_columns = _indices(slots_of_columns, device)

        whole = [Run(field, 0, table.width) for field, table in by_field.items()]
        *starts, self._columns = [0, *accumulate(run.width for run in whole)]
        runs = [slot.run for slot in slots + self._copied.slots]
        targets = [starts[r.field] + r.first_column + n for r in runs for n in range(r.width)]
        self._targets = _indices(targets, device)
        self._field_order = FieldOrder(whole, tables, linear, device)
        self._one = torch.ones((), dtype=torch.int32, device=device)

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> Fed:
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
        return Fed(batch, [batch.rows] * len(ids), 1, [copied, arriving, work])

    def wait(self, fed: Fed) -> Fed:
        copied, arrived, work = fed.routed
        if work is not None:
            work.wait()
        by_slot = arrived.unflatten(0, (self._workers, len(self._rows))).transpose(0, 1)
        ids = by_slot.flatten(1) - self._first_rows
        if not self._splits_rows:
            return replace(fed, routed=[copied, ids])
        is_own = (ids >= 0) & (ids < self._rows)
        return replace(fed, routed=[copied, ids * is_own, is_own])

    def finish(self, fed: Fed) -> LookedUp:
        copied_ids, ids, *is_own = fed.routed
        workers, width, padded = self._workers, self._sharded.width, copied_ids.shape[1]
        owned, copied = self._sharded.look_up(ids), self._copied.look_up(copied_ids)
        with torch.no_grad():
            sent = fed.batch.numbers.new_empty(workers, width, padded)
            if owned:
                sent.copy_(_side_by_side(owned).view(workers, padded, width).mT)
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
        sums = self._field_order(whole.requires_grad_(torch.is_grad_enabled()), fed.batch.rows)
        gradients: list[Tensor] = []

        def send_back(gradient: Tensor | None, _: Tensor | None) -> None:
            (of_whole,) = torch.autograd.grad(sums, whole, gradient)
            sharded, of_copied = of_whole.T.contiguous()[self._targets].tensor_split([len(arrived)])
            returned = self._exchanged(sharded, [width] * workers, self._widths)
            returned = returned.view(workers, width, padded).div_(workers)
            for mask in masks:
                returned *= mask
            gradients.extend([returned.mT.flatten(0, 1), of_copied.T])

        def update_rows() -> None:
            self._sharded.backward(owned, gradients[0])
            self._copied.backward(copied, gradients[1])

        return LookedUp(sums, _no_tokens(sums), send_back, update_rows)

    def _exchanged(self, sent: Tensor, to_get: list[int], to_send: list[int]) -> Tensor:
        if not len(self._fields):
            return sent
        rounded = sent.to(self._traffic.dtype)
        arrived = rounded.new_empty(sum(to_get), sent.shape[1])
        with self._traffic.timed():
            dist.all_to_all_single(arrived, rounded, to_get, to_send)
        return arrived.float()


def _slots(kernel: Any) -> list[_Slot]:
    """In the order in which the kernel takes their ids."""
    slots = []
    for shard in kernel.config.embedding_tables:
        row, column = shard.local_metadata.shard_offsets if shard.local_metadata else (0, 0)
        runs = (Run(int(name[1:]), column, shard.local_cols) for name in shard.feature_names)
        slots += [_Slot(run, row, shard.local_rows) for run in runs]
    return slots


def _on_device(
    batch: Batch, one: Tensor, to_device: Callable[[Tensor], Tensor]
) -> tuple[Batch, Tensor]:
    """Also gives the ids as [fields, rows]. The lengths are all 1, and needn't travel."""
    batch = replace(batch, lengths=one.expand(batch.lengths.shape)).map(to_device)
    return batch, batch.ids.view(len(batch.lengths), batch.rows)


def _indices(values: list[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)


def _side_by_side(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


def _no_tokens(sums: Tensor) -> Tensor:
    return sums.new_empty(len(sums), 0, 0, 0)
