"""Small layers that the models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from crossfuse.models.batch_norm import GlobalBatchNorm
from crossfuse.models.options import DeepOptions, Norm, RowShape


class Towers(nn.Module):
    """Towers whose outputs add up. Naming them lets `explain` say what each one carries."""

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        first, *others = self.parts(embeddings, numbers).values()
        return sum((part.to(embeddings.dtype) for part in others), first)


def dense(inputs: int, outputs: int, norm: Norm) -> nn.Module:
    """A linear map, before its activation."""
    layer = nn.Linear(inputs, outputs, bias=norm == "none")
    if norm == "none":
        return layer
    return nn.Sequential(layer, (nn.LayerNorm if norm == "layer" else GlobalBatchNorm)(outputs))


def convolution(inputs: int, outputs: int, size: int, norm: Norm) -> nn.Module:
    """A square convolution that keeps the grid's size, before its activation."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=norm == "none")
    if norm == "none":
        return layer
    # With one group, that is layer norm over the whole grid.
    after = nn.GroupNorm(1, outputs) if norm == "layer" else GlobalBatchNorm(outputs)
    return nn.Sequential(layer, after)


def mlp(
    inputs: int, widths: Sequence[int], batch_norm: Norm | bool, dropout: float
) -> nn.Sequential:
    """`batch_norm` is the options' `normalisation`, or whether to use batch norm."""
    if batch_norm is None:
        raise ValueError("For model.norm to work, give mlp the options' `normalisation`.")
    norm: Norm = batch_norm if isinstance(batch_norm, str) else "batch" if batch_norm else "none"
    layers: list[nn.Module] = []
    for before, after in pairwise([inputs, *widths]):
        if norm != "layer":
            layer = dense(before, after, norm)
        else:
            layer = nn.Linear(before, after) if layers else _first_layer(before, after)
        layers += [layer, nn.ReLU(inplace=True), Dropout(dropout)]
    return nn.Sequential(*layers)


def _first_layer(inputs: int, outputs: int) -> nn.Module:
    """An MLP's only layer norm, which gives the small embeddings a useful size.

    Behind dropout, one would divide by a smaller spread in scoring than in training. The large
    epsilon lets a row with large embeddings stay larger than the others.
    """
    norm = nn.LayerNorm(outputs, eps=1e-3)
    nn.init.constant_(norm.weight, 3)
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm)


def output_unit(inputs: int) -> nn.Sequential:
    """From [B, inputs] to [B]."""
    return nn.Sequential(nn.Linear(inputs, 1), nn.Flatten(0))


def deep_tower(inputs: int, options: DeepOptions) -> nn.Sequential:
    """The options' MLP with its output unit: from [B, inputs] to [B]."""
    hidden = mlp(inputs, options.hidden_layers, options.normalisation, options.dropout)
    return nn.Sequential(hidden, output_unit(options.hidden_layers[-1]))


class Dropout(nn.Dropout):
    """On a CPU, draws 15 random bits for each value. torch's own draws 64, a quarter of a step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_()
        bits = words.view(torch.int16)[: x.numel()].view(x.shape) & 0x7FFF
        return x * (bits >= round(self.p * 0x8000)).to(x.dtype).div_(1 - self.p)


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Concatenates along dimension 1, without a copy if `second` is empty."""
    return torch.cat([first, second], dim=1) if second.shape[1] else first


def stacked(embeddings: Tensor, numbers: Tensor) -> Tensor:
    """x0: the embeddings and the numbers in one flat row."""
    return joined(embeddings.flatten(1), numbers.flatten(1))


def stacked_width(shape: RowShape) -> int:
    return sum(shape.widths) + 2 * shape.numbers


class Fields(nn.Module):
    """X0 [B, m, D]. A number's field is its value times a learned vector, or another if null."""

    def __init__(self, shape: RowShape, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(0.01 * torch.randn(shape.numbers, 2, width))

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        vectors = (numbers[..., None] * self.vectors).sum(2)
        return joined(embeddings, vectors) if embeddings.shape[1] else vectors


class PairProducts(nn.Module):
    """`x0[i] · x0[j]` for each i < j: from [B, m, D] to [B, count]."""

    pairs: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(fields, fields, 1)
        self.register_buffer("pairs", first * fields + second, persistent=False)
        self.count = len(first)

    def forward(self, x0: Tensor) -> Tensor:
        return (x0 @ x0.mT).flatten(1).index_select(1, self.pairs).to(x0.dtype)


def pairwise_sum(x0: Tensor) -> Tensor:
    """`Σi<j x0[i] · x0[j]`, in time linear in the fields: from [B, m, D] to [B]."""
    return (x0.sum(1).square() - x0.square().sum(1)).sum(1) / 2
