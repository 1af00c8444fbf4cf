"""Deep & Cross Network (Wang, Fu, Fu and Wang 2017, arXiv:1708.05123)."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.cross import CrossTower
from crossfuse.models.layers import joined, mlp
from crossfuse.models.options import ModelOptions, RowShape


@dataclass(frozen=True)
class DCNOptions(ModelOptions):
    type: str = "dcn"
    cross_layers: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cross_layers < 1:
            raise ValueError("cross_layers must be at least 1")

    def build(self, shape: RowShape) -> nn.Module:
        return DCN(shape, self)


class DCN(nn.Module):
    """A cross network and an MLP read the same stacked input and meet in one logistic unit."""

    def __init__(self, shape: RowShape, options: DCNOptions) -> None:
        super().__init__()
        width = shape.lookups * options.embedding_dim + 2 * shape.numbers
        self.cross = CrossTower(width, options.cross_layers)
        self.deep = mlp(width, options.hidden_layers, options.batch_norm, options.dropout)
        self.deep_output = nn.Linear(options.hidden_layers[-1], 1)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        x0 = joined(embeddings.flatten(1), numbers.flatten(1))
        return self.cross(x0) + self.deep_output(self.deep(x0)).squeeze(1)
