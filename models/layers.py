"""Small layers that the models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from crossfuse.models.batch_norm import GlobalBatchNorm


def dense(inputs: int, outputs: int, batch_norm: bool) -> nn.Module:
    """A linear map, before its activation."""
    if not batch_norm:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), GlobalBatchNorm(outputs))


def convolution(inputs: int, outputs: int, size: int, batch_norm: bool) -> nn.Module:
    """A square convolution that keeps the grid's size, before its activation."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=not batch_norm)
    return nn.Sequential(layer, GlobalBatchNorm(outputs)) if batch_norm else layer


def mlp(inputs: int, widths: Sequence[int], batch_norm: bool, dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise([inputs, *widths]):
        layers += [dense(before, after, batch_norm), nn.ReLU(inplace=True), Dropout(dropout)]
    return nn.Sequential(*layers)


class Dropout(nn.Dropout):
    """On a CPU, draws 15 random bits for each value. torch's own draws 64, a quarter of a step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_()
        bits = words.view(torch.int16)[: x.numel()].view(x.shape) & 0x7FFF
        return x * (bits >= round(self.p * 0x8000)).to(x.dtype).div_(1 - self.p)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Side by side along dimension 1. Often `second` is empty, and then nothing is copied."""
    return torch.cat([first, second], dim=1) if second.shape[1] else first


class NumberVectors(nn.Module):
    """Makes each number a field: its value times one learned vector, or another if it is null."""

    def __init__(self, numbers: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(0.01 * torch.randn(numbers, 2, width))

    def forward(self, numbers: Tensor) -> Tensor:
        return (numbers[..., None] * self.vectors).sum(2)
