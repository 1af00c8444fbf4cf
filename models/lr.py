"""Logistic regression, or linear regression for a numeric label."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Towers
from crossfuse.models.options import ModelOptions, RowShape


@dataclass(frozen=True)
class LROptions(ModelOptions):
    type: str = "lr"
    follows_fields = True

    def training_defaults(self) -> dict[str, float]:
        return {"table_learning_rate": 0.05}

    def build(self, shape: RowShape) -> nn.Module:
        return Bias()


class Bias(Towers):
    """The network's linear term is all the rest of this model."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        return {"bias": self.bias.expand(len(numbers))}
