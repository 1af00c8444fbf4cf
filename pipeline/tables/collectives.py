"""The collectives of a training step: their precision, and the time that they take."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.types import CommOp, NoOpQuantizedCommCodec, QuantizedCommCodecs


class Collectives:
    """Sends and times a worker's collectives. The time includes waits for slower workers."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.workers = dist.get_world_size()
        self._on_gpu = device.type == "cuda"
        self._seconds = 0.0
        self._spans: list[list[torch.cuda.Event]] = []

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts the block as communication. A GPU runs behind its host, so CUDA events time it."""
        if self.workers == 1:
            yield
        elif self._on_gpu:
            span = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            span[0].record()
            yield
            span[1].record()
            self._spans.append(span)
        else:
            start = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - start

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        dtype, self.dtype = self.dtype, torch.float32
        try:
            yield
        finally:
            self.dtype = dtype

    def codecs(self) -> dict[str, QuantizedCommCodecs] | None:
        """The codecs that make TorchRec send looked-up rows and their gradients in `dtype`."""
        if self.dtype == torch.float32:
            return None
        return {op.name: QuantizedCommCodecs(_Codec(self), _Codec(self)) for op in CommOp}

    def take_seconds(self) -> float:
        """The communication time since the last call. It waits for the GPU."""
        seconds, self._seconds = self._seconds, 0.0
        while self._spans:
            start, end = self._spans.pop()
            end.synchronize()
            seconds += start.elapsed_time(end) / 1000
        return seconds

    def summed(self, values: Tensor) -> Tensor:
        """The sum over workers. For a few numbers, an all-gather is faster than an all-reduce."""
        gathered = [torch.empty_like(values) for _ in range(self.workers)]
        with self.timed():
            dist.all_gather(gathered, values)
        return torch.stack(gathered).sum(0)

    def start_averaging(self, gradient: Tensor) -> Callable[[], None]:
        """Starts averaging a gradient over the workers. Call the result to finish in place."""
        if self.workers == 1:
            return lambda: None
        sent = gradient.div_(self.workers).to(self.dtype)
        work = dist.all_reduce(sent, async_op=True)

        def finish() -> None:
            with self.timed():
                work.wait()
            gradient.copy_(sent)

        return finish


class _Codec(NoOpQuantizedCommCodec):
    """Rounds what is sent. TorchRec's own would round evaluations, and send gloo float16."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    @property
    def quantized_dtype(self) -> torch.dtype:
        return self._collectives.dtype

    def encode(self, values: Tensor, ctx: None = None) -> Tensor:
        return values.to(self._collectives.dtype)

    def decode(self, values: Tensor, ctx: None = None) -> Tensor:
        return values.float()
