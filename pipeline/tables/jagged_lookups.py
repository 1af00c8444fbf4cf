"""Lookups through TorchRec's collections, for fields that may hold any number of ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from crossfuse.models.inputs import ColumnSpan, InputBuilder, Inputs, padded_tokens, summed_rows
from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.tables import lookups
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.tables.description import Table


class JaggedLookups:
    """`DeviceBatch.routed` holds TorchRec's context and the ids, for each collection in turn."""

    # For the lengths, and then for the ids.
    waits = 2

    def __init__(
        self,
        collections: Mapping[str, Any],
        tables: Sequence[Table],
        linear: int,
        collectives: Collectives,
    ) -> None:
        self._collections = collections
        self._linear = linear
        self._collectives = collectives
        self._tables, self._by_field = tables, lookups.tables_by_field(tables)
        self._bags = len(self._by_field) - sum(len(table.sequence_fields) for table in tables)
        self._fields = {
            name: [field for field, table in self._by_field.items() if table.collection == name]
            for name in collections
        }
        self._inputs = cache(self._input_builder)

    def start(self, batch: Batch, to_device: Callable[[Tensor], Tensor]) -> lookups.DeviceBatch:
        """Starts the all-to-all that tells each worker how many ids it will get."""
        counts = batch.lengths.sum(1).tolist()
        longest = int(batch.lengths.numpy()[self._bags :].max(initial=1))
        batch = batch.map(to_device)
        routed: list[Any] = []
        for name, collection in self._collections.items():
            fields, ids, lengths = self._fields[name], batch.ids, batch.lengths.flatten()
            if len(fields) < len(counts):
                by_field = ids.split(counts), batch.lengths
                ids, lengths = (torch.cat([each[f] for f in fields]) for each in by_field)
            jagged = KeyedJaggedTensor(
                [f"f{field}" for field in fields],
                ids,
                lengths=lengths,
                stride=batch.lengths.shape[1],
                length_per_key=[counts[field] for field in fields],
            )
            context = collection.create_context()
            routed += context, collection.input_dist(context, jagged)
        return lookups.DeviceBatch(batch, counts, longest, routed)

    def wait(self, moved: lookups.DeviceBatch) -> lookups.DeviceBatch:
        routed = moved.routed.copy()
        routed[1::2] = [ids.wait() for ids in routed[1::2]]
        return replace(moved, routed=routed)

    def finish(self, moved: lookups.DeviceBatch) -> lookups.LookedUp:
        owned, sent, found = [], [], {}
        for name, context, ids in zip(
            self._collections, moved.routed[::2], moved.routed[1::2], strict=True
        ):
            own = self._collections[name].compute(context, ids)
            cut = [values.detach().requires_grad_(torch.is_grad_enabled()) for values in own]
            with self._collectives.timed():
                found[name] = self._collections[name].output_dist(context, cut).wait()
            owned += own
            sent += cut
        inputs = self._as_inputs(found, moved)

        def send_back(*gradients: Tensor | None) -> None:
            # In one pass, since both may have come from one table.
            pairs = zip((inputs.sums, inputs.tokens), gradients, strict=True)
            if needed := [pair for pair in pairs if pair[0].requires_grad]:
                with self._collectives.timed():
                    torch.autograd.backward([v for v, _ in needed], [g for _, g in needed])

        def update_rows() -> None:
            for own, cut in zip(owned, sent, strict=True):
                if own.requires_grad:
                    own.backward(cut.grad)

        return lookups.LookedUp(inputs, send_back, update_rows)

    def _as_inputs(self, found: dict[str, Any], moved: lookups.DeviceBatch) -> Inputs:
        """A bag whose table also serves a sequence arrives row by row, and is summed here."""
        batch, bags, tokens = moved.batch, found.pop("bags", None), []
        keys, sums = ([], []) if bags is None else ([*bags.keys()], [bags.values()])
        for field, table in self._by_field.items():
            if table.sequence_fields:
                rows = found[table.collection][f"f{field}"].values()
                if field in table.sequence_fields:
                    tokens.append(rows[:, : table.embedding])
                else:
                    keys.append(f"f{field}")
                    sums.append(summed_rows(rows, batch.lengths[field]))
        pooled = padded = None
        if sums:
            pooled = lookups.without_padding(lookups.side_by_side(sums), batch)
        if tokens:
            counts = batch.lengths[self._bags :]
            padded = padded_tokens(torch.cat(tokens), counts, moved.longest)[: batch.rows]
        build = self._inputs(tuple(keys), batch.ids.device)
        return build(pooled, batch.bag_sizes, batch.numbers, padded)

    def _input_builder(self, keys: tuple[str, ...], device: torch.device) -> InputBuilder:
        fields = [int(key[1:]) for key in keys]
        spans = [ColumnSpan(field, 0, self._by_field[field].width) for field in fields]
        return lookups.input_builder(self._tables, self._linear, spans, device)
