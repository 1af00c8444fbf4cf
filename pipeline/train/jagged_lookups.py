"""Lookups through TorchRec's collections, for fields that may hold any number of ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from crossfuse.pipeline.data.batch import Batch, padded_tokens
from crossfuse.pipeline.train.lookups import Fed, FieldOrder, LookedUp, Run, tables_by_field
from crossfuse.pipeline.train.tables import Table
from crossfuse.pipeline.train.traffic import Traffic


class JaggedLookups:
    """`Fed.routed` has TorchRec's context and the ids, for each collection in turn."""

    # For the lengths, and then for the ids.
    waits = 2

    def __init__(
        self, collections: Mapping[str, Any], tables: Sequence[Table], linear: int, traffic: Traffic
    ) -> None:
        self._collections = collections
        self._linear = linear
        self._traffic = traffic
        self._tables, self._by_field = tables, tables_by_field(tables)
        self._bags = sum(not table.is_sequence for table in self._by_field.values())
        self._field_order = cache(self._find_order)

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> Fed:
        """Tells each worker how many ids it will get."""
        counts = batch.lengths.sum(1).tolist()
        longest = int(batch.lengths.numpy()[self._bags :].max(initial=1))
        batch = batch.map(to_device)
        routed: list[Any] = []
        spans = {"bags": (0, self._bags), "sequences": (self._bags, len(counts))}
        for name, collection in self._collections.items():
            start, stop = spans[name]
            ids = KeyedJaggedTensor(
                [f"f{field}" for field in range(start, stop)],
                batch.ids[sum(counts[:start]) : sum(counts[:stop])],
                lengths=batch.lengths[start:stop].flatten(),
                stride=batch.lengths.shape[1],
                length_per_key=counts[start:stop],
            )
            context = collection.create_context()
            routed += context, collection.input_dist(context, ids)
        return Fed(batch, counts, longest, routed)

    def wait(self, fed: Fed) -> Fed:
        routed = fed.routed.copy()
        routed[1::2] = [ids.wait() for ids in routed[1::2]]
        return replace(fed, routed=routed)

    def finish(self, fed: Fed) -> LookedUp:
        batch, owned, sent, found = fed.batch, [], [], {}
        for name, context, ids in zip(
            self._collections, fed.routed[::2], fed.routed[1::2], strict=True
        ):
            own = self._collections[name].compute(context, ids)
            cut = [values.detach().requires_grad_(torch.is_grad_enabled()) for values in own]
            with self._traffic.timed():
                found[name] = self._collections[name].output_dist(context, cut).wait()
            owned += own
            sent += cut
        sums = batch.numbers.new_zeros(batch.rows, 0, self._linear)
        tokens = batch.numbers.new_zeros(batch.rows, 0, 0, 0)
        if "bags" in found:
            values = found["bags"].values()
            sums = self._field_order(tuple(found["bags"].keys()), values.device)(values, batch.rows)
        if "sequences" in found:
            fields = range(self._bags, len(self._by_field))
            values = torch.cat([found["sequences"][f"f{field}"].values() for field in fields])
            values = values[:, : self._by_field[self._bags].embedding]
            tokens = padded_tokens(values, batch.lengths[self._bags :], fed.longest)[: batch.rows]

        def send_back(*gradients: Tensor | None) -> None:
            for values, gradient in zip((sums, tokens), gradients, strict=True):
                if values.requires_grad:
                    with self._traffic.timed():
                        values.backward(gradient)

        def update_rows() -> None:
            for own, cut in zip(owned, sent, strict=True):
                if own.requires_grad:
                    own.backward(cut.grad)

        return LookedUp(sums, tokens, send_back, update_rows)

    def _find_order(self, keys: tuple[str, ...], device: torch.device) -> FieldOrder:
        fields = [int(key[1:]) for key in keys]
        runs = [Run(field, 0, self._by_field[field].width) for field in fields]
        return FieldOrder(runs, self._tables, self._linear, device)
