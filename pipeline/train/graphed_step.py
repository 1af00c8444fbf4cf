"""The dense step as two CUDA graphs, with the workers' all-reduce between them."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from crossfuse.pipeline.train.dense_step import DenseBatch, DenseStep, Gradients

Result = TypeVar("Result")


class GraphedStep(DenseStep):
    """A `DenseStep` on CUDA graphs. Batches of these `sizes` are padded with rows of weight 0.

    The gradients that `backward` gives are overwritten by its next call.
    """

    def __init__(self, sizes: range, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sizes = sizes
        self._inputs: DenseBatch | None = None
        self._rate = self.gradient.new_zeros(())
        self._stream = torch.cuda.Stream(self.gradient.device)
        self._update = _Graph(self._capturable_update, self._stream)
        self._backward: tuple[bool, _Graph[Gradients]] | None = None

    def backward(self, batch: DenseBatch, is_pretraining: bool) -> Gradients:
        if (rows := len(batch.sums)) not in self._sizes:
            return super().backward(batch, is_pretraining)
        inputs = self._padded(batch)
        if self._backward is None or self._backward[0] != is_pretraining:
            work = partial(super().backward, inputs, is_pretraining)
            self._backward = is_pretraining, _Graph(work, self._stream)
        sums, _, totals = self._backward[1]()
        return Gradients(None if sums is None else sums[:rows], None, totals)

    def update(self, rate: float | Tensor) -> None:
        self._rate.fill_(rate)
        self._update()

    def _capturable_update(self) -> None:
        # Adam refuses a capture without this flag, and warns if it has it outside of one.
        self._optimizer.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
        super().update(self._rate)

    @torch.no_grad()
    def _padded(self, batch: DenseBatch) -> DenseBatch:
        rows, most = len(batch.sums), self._sizes[-1]
        if self._inputs is None:
            # Ones, since the padding's lengths divide.
            self._inputs = DenseBatch(*(t.new_ones(most, *t.shape[1:]) for t in batch))
        # One call copies all of those that are laid out alike.
        targets, sources = [], []
        for buffer, values in zip(self._inputs, batch, strict=True):
            if not values.numel():
                continue
            target = buffer if rows == most else buffer[:rows]
            if values.is_contiguous() and values.is_floating_point():
                targets.append(target.view(-1))
                sources.append(values.view(-1))
            else:
                target.copy_(values)
        torch._foreach_copy_(targets, sources)
        if rows < most:
            self._inputs.weights[rows:].zero_()
        return self._inputs


class _Graph(Generic[Result]):
    """A CUDA graph of `work`. The first call warms up, the second captures, and the rest replay."""

    def __init__(self, work: Callable[[], Result], stream: torch.cuda.Stream) -> None:
        self._work, self._stream = work, stream
        self._has_run = False
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self) -> Result:
        if not self._has_run:
            self._has_run, main = True, torch.cuda.current_stream()
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                result = self._work()
            main.wait_stream(self._stream)
            return result
        if self._captured is None:
            # If an earlier graph were collected during this capture, that would spoil it.
            gc.collect()
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog calls CUDA from a thread of its own.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._captured = graph, self._work()
        self._captured[0].replay()
        return self._captured[1]
