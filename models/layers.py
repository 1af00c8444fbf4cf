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
        layers += [dense(before, after, batch_norm), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


class NumberVectors(nn.Module):
    """Makes each number a field: its value times one learned vector, or another if it is null."""

    def __init__(self, numbers: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(0.01 * torch.randn(numbers, 2, width))

    def forward(self, numbers: Tensor) -> Tensor:
        return torch.einsum("bnk,nkd->bnd", numbers, self.vectors)
