"""A step's way through TorchRec's collections: ids out, and rows back as the network takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchrec import KeyedJaggedTensor

from crossfuse.pipeline.data.batch import Batch, padded_tokens
from crossfuse.pipeline.train.tables import Table
from crossfuse.pipeline.train.traffic import Traffic


@dataclass(frozen=True)
class Fed:
    """A batch on its device. `routes` has TorchRec's context and ids, for each collection.

    The host's own figures are there so that nothing need ask a GPU: how many ids each field has,
    and the longest sequence.
    """

    batch: Batch
    counts: list[int]
    longest: int
    routes: dict[str, tuple[Any, Any]]


class LookedUp(NamedTuple):
    """`sums` and `tokens` are as in the network's inputs.

    `owned` is what this worker looked up for everyone, and `sent` the same, cut from its graph. So
    sending the gradients back and updating the rows are two passes, and can be timed apart.
    """

    sums: Tensor
    tokens: Tensor
    owned: list[Tensor]
    sent: list[Tensor]

    def update_rows(self) -> None:
        for owned, sent in zip(self.owned, self.sent, strict=True):
            if owned.requires_grad:
                owned.backward(sent.grad)


class Lookups:
    def __init__(
        self, collections: Mapping[str, Any], tables: Sequence[Table], linear: int, traffic: Traffic
    ) -> None:
        self._collections = collections
        self._linear = linear
        self._traffic = traffic
        self._tables = dict(sorted((field, table) for table in tables for field in table.fields))
        self._bags = sum(not table.is_sequence for table in self._tables.values())
        self._columns = cache(self._find_columns)

    def start(self, batch: Batch, counts: list[int], longest: int) -> Fed:
        """Starts sending the ids. `Feed` sees that through."""
        spans = {"bags": (0, self._bags), "sequences": (self._bags, len(counts))}
        routes = {}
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
            routes[name] = context, collection.input_dist(context, ids)
        return Fed(batch, counts, longest, routes)

    def finish(self, fed: Fed) -> LookedUp:
        batch, owned, sent, found = fed.batch, [], [], {}
        for name, (context, ids) in fed.routes.items():
            own = self._collections[name].compute(context, ids)
            cut = [values.detach().requires_grad_(torch.is_grad_enabled()) for values in own]
            with self._traffic.timed():
                found[name] = self._collections[name].output_dist(context, cut).wait()
            owned += own
            sent += cut
        sums = batch.numbers.new_zeros(batch.rows, 0, self._linear)
        tokens = batch.numbers.new_zeros(batch.rows, 0, 0, 0)
        if "bags" in found:
            sums = self._sums(found["bags"])
            # Even a slice of every row would copy the gradient.
            sums = sums[: batch.rows] if len(sums) > batch.rows else sums
        if "sequences" in found:
            fields = range(self._bags, len(self._tables))
            values = torch.cat([found["sequences"][f"f{field}"].values() for field in fields])
            values = values[:, : self._tables[self._bags].embedding]
            tokens = padded_tokens(values, batch.lengths[self._bags :], fed.longest)[: batch.rows]
        return LookedUp(sums, tokens, owned, sent)

    def _sums(self, pooled: Any) -> Tensor:
        values = pooled.values()
        columns = self._columns(tuple(pooled.keys()), values.device)
        if columns is None:
            width = self._tables[0].embedding + self._linear
            return values.unflatten(1, (self._bags, -1))[..., :width]
        return F.pad(values, (0, 1)).index_select(1, columns).unflatten(1, (self._bags, -1))

    def _find_columns(self, keys: tuple[str, ...], device: torch.device) -> Tensor | None:
        """Where each bag's numbers are, with the last place for a zero. None if all are in line."""
        fields = [int(key[1:]) for key in keys]
        tables = [self._tables[field] for field in fields]
        if fields == sorted(fields) and len({table.embedding for table in tables}) == 1:
            return None
        *starts, zero = [0, *accumulate(table.width for table in tables)]
        widest, columns = max(table.embedding for table in tables), []
        for _, start, table in sorted(zip(fields, starts, tables, strict=True)):
            own = [*range(start, start + table.embedding + self._linear)]
            columns += own[: table.embedding] + [zero] * (widest - table.embedding)
            columns += own[table.embedding :]
        return torch.tensor(columns, device=device)
