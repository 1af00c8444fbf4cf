"""Takes batches to the device, and their ids to the workers that own the rows."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from itertools import chain, pairwise
from typing import Any

import torch

from crossfuse.pipeline.data.batch import Batch
from crossfuse.pipeline.train.lookups import Fed, Lookups
from crossfuse.pipeline.train.traffic import Traffic


class Feed:
    """TorchRec's input distribution, in the three stages of its `TrainPipelineSparseDist`.

    That class would also own the backward pass and the optimizer. With `overlap`, each stage runs
    a batch ahead of the next, and on a GPU on a stream of its own. Ids don't depend on the
    weights, so the result is the same.
    """

    def __init__(
        self,
        lookups: Lookups,
        sequences: int,
        traffic: Traffic,
        device: torch.device,
        overlap: bool,
    ) -> None:
        self._lookups = lookups
        self._sequences = sequences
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
        counts = batch.lengths.sum(1).tolist()
        longest = int(batch.lengths.numpy()[len(counts) - self._sequences :].max(initial=1))
        with self._aside():
            if self._device.type == "cuda":
                # A copy from pageable memory would wait for all of the last step.
                batch = batch.map(lambda t: t.pin_memory().to(self._device, non_blocking=True))
            return self._lookups.start(batch, counts, longest)

    def _wait(self, fed: Fed) -> Fed:
        """The first wait starts sending the ids, and the second ends it."""
        with self._traffic.timed(), self._aside():
            routes = {name: (context, ids.wait()) for name, (context, ids) in fed.routes.items()}
        return replace(fed, routes=routes)

    def _receive(self, fed: Fed) -> Fed:
        fed = self._wait(fed)
        if self._stream is not None:
            main = torch.cuda.current_stream(self._device)
            with self._traffic.timed():
                main.wait_stream(self._stream)
            # The allocator must learn that another stream uses what this one made.
            tensors = [getattr(fed.batch, field.name) for field in fields(fed.batch)]
            for made in chain(tensors, *fed.routes.values()):
                made.record_stream(main)
        return fed

    def _aside(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
