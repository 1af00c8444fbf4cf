"""Takes batches to the device, and their ids to the workers that own the rows."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from itertools import chain, pairwise
from typing import Any

import torch

from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.train.sharded_tables import ShardedTables
from crossfuse.pipeline.train.traffic import Traffic


@dataclass(frozen=True)
class Fed:
    """`context` and `ids` are TorchRec's, or None without tables."""

    batch: Batch
    context: Any
    ids: Any


class Feed:
    """TorchRec's input distribution, in the three stages of its `TrainPipelineSparseDist`.

    That class would also own the backward pass and the optimizer. With `overlap`, each stage runs
    a batch ahead of the next, and on a GPU on a stream of its own. Ids don't depend on the
    weights, so the result is the same.
    """

    def __init__(
        self, tables: ShardedTables, traffic: Traffic, device: torch.device, overlap: bool
    ) -> None:
        self._tables = tables
        self._traffic = traffic
        self._device = device
        self._overlap = overlap
        self._stream = torch.cuda.Stream(device) if overlap and device.type == "cuda" else None

    def __call__(self, batches: Iterable[Batch]) -> Iterator[Fed]:
        announced = self._ahead(map(self._announce, batches))
        return map(self._receive, self._ahead(map(self._wait, announced)))

    def _ahead(self, items: Iterator[Fed]) -> Iterator[Any]:
        return (item for item, _ in pairwise(chain(items, [None]))) if self._overlap else items

    def _announce(self, batch: Batch) -> Fed:
        """Tells each worker how many ids it will get."""
        # Counted here, since TorchRec would ask the GPU and wait.
        counts = batch.lengths.sum(1).tolist()
        with self._aside():
            if self._stream is not None:
                batch = batch.map(torch.Tensor.pin_memory)
            batch = batch.map(lambda t: t.to(self._device, non_blocking=t.is_pinned()))
            return Fed(batch, *self._tables.distribute(batch, counts))

    def _wait(self, fed: Fed) -> Fed:
        """The first wait starts sending the ids, and the second ends it."""
        if fed.ids is None:
            return fed
        with self._traffic.timed(), self._aside():
            return replace(fed, ids=fed.ids.wait())

    def _receive(self, fed: Fed) -> Fed:
        fed = self._wait(fed)
        if self._stream is not None:
            main = torch.cuda.current_stream(self._device)
            with self._traffic.timed():
                main.wait_stream(self._stream)
            # The allocator must learn that another stream uses what this one made.
            tensors = [getattr(fed.batch, field.name) for field in fields(fed.batch)]
            for made in (*tensors, fed.context, fed.ids):
                if made is not None:
                    made.record_stream(main)
        return fed

    def _aside(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
