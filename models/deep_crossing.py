"""Deep Crossing (Shan, Hoens, Jiao, Wang, Yu and Mao 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Towers, mlp, output_unit, stacked, stacked_width
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class DeepCrossingOptions(DeepOptions):
    type: str = "deep_crossing"
    follows_fields = True

    def build(self, shape: RowShape) -> nn.Module:
        return DeepCrossing(shape, self)


class DeepCrossing(Towers):
    """Units `x = relu(x + W1 · relu(W0 · x))` on the stacked input. Each W0 has a hidden width."""

    def __init__(self, shape: RowShape, options: DeepCrossingOptions) -> None:
        super().__init__()
        width = stacked_width(shape)
        self.branches = nn.ModuleList(
            nn.Sequential(
                mlp(width, [hidden], options.normalisation, options.dropout),
                nn.Linear(hidden, width),
            )
            for hidden in options.hidden_layers
        )
        self.output = output_unit(width)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x = stacked(embeddings, numbers)
        for branch in self.branches:
            x = torch.relu(x + branch(x))
        return {"residual": self.output(x)}
