"""TextCNN (Kim 2014, arXiv:1408.5882)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.options import RowShape, SequenceOptions
from crossfuse.models.sequence import TextTowers, greatest


@dataclass(frozen=True)
class TextCNNOptions(SequenceOptions):
    type: str = "textcnn"
    kernel_sizes: tuple[int, ...] = (3, 4, 5)
    filters: int = 100

    def build(self, shape: RowShape) -> nn.Module:
        width = len(self.kernel_sizes) * self.filters
        return TextTowers(shape, self, lambda: Convolutions(self), width)


class Convolutions(nn.ModuleList):
    """For each filter, `max over t of relu(w · x[t : t + size] + b)`. Past the end, x is zero."""

    def __init__(self, options: TextCNNOptions) -> None:
        super().__init__(
            nn.Sequential(
                nn.ConstantPad1d((0, size - 1), 0),
                nn.Conv1d(options.embedding_dim, options.filters, size),
            )
            for size in options.kernel_sizes
        )

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        return torch.cat([greatest(layer(tokens.mT).mT, is_real) for layer in self], 1).relu()
