"""Takes batches to the device, and their ids to the workers that own the rows."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from crossfuse.pipeline.data.loader.batch import Batch
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.tables.lookups import DeviceBatch, Lookups


class InputPipeline:
    """The stages of TorchRec's `TrainPipelineSparseDist` that come before the lookup.

    That class would also own the backward pass and the optimizer. With `overlap`, each stage runs
    a batch ahead of the next, and on a GPU on a stream of its own. Ids don't depend on the
    weights, so the result is the same.
    """

    def __init__(
        self, lookups: Lookups, collectives: Collectives, device: torch.device, overlap: bool
    ) -> None:
        self._lookups = lookups
        self._collectives = collectives
        self._device = device
        self._overlap = overlap
        self._stream = torch.cuda.Stream(device) if overlap and device.type == "cuda" else None

    def __call__(self, batches: Iterable[Batch]) -> Iterator[DeviceBatch]:
        items: Iterator[DeviceBatch] = map(self._start, batches)
        for _ in range(self._lookups.waits):
            items = map(self._wait, self._ahead(items))
        return map(self._hand_over, items)

    def _ahead(self, items: Iterator[DeviceBatch]) -> Iterator[Any]:
        return (item for item, _ in pairwise(chain(items, [None]))) if self._overlap else items

    def _start(self, batch: Batch) -> DeviceBatch:
        with self._aside():
            return self._lookups.start(batch, self._to_device)

    def _to_device(self, values: Tensor) -> Tensor:
        if values.device.type == self._device.type:
            return values
        # A copy from pageable memory would wait for all of the last step.
        return values.pin_memory().to(self._device, non_blocking=True)

    def _wait(self, moved: DeviceBatch) -> DeviceBatch:
        with self._collectives.timed(), self._aside():
            return self._lookups.wait(moved)

    def _hand_over(self, moved: DeviceBatch) -> DeviceBatch:
        if self._stream is not None:
            main = torch.cuda.current_stream(self._device)
            with self._collectives.timed():
                main.wait_stream(self._stream)
            # The allocator must learn that another stream uses what this one made.
            for made in chain(moved.batch.tensors, moved.routed):
                made.record_stream(main)
        return moved

    def _aside(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
