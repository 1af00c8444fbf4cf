"""Factorization machine (Rendle 2010)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Fields, Towers, pairwise_sum
from crossfuse.models.options import WITHOUT_MLP, EmbeddingOptions, RowShape


@dataclass(frozen=True)
class FMOptions(EmbeddingOptions):
    type: str = "fm"
    follows_fields = True

    def training_defaults(self) -> dict[str, float]:
        return WITHOUT_MLP

    def build(self, shape: RowShape) -> nn.Module:
        return FM(shape, self)


class FM(Towers):
    """`b + Σi<j v[i] · v[j]`. The network adds the linear term."""

    def __init__(self, shape: RowShape, options: FMOptions) -> None:
        super().__init__()
        self.fields = Fields(shape, options.embedding_dim)
        self.bias = nn.Parameter(torch.zeros(()))

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        return {"pairs": self.bias + pairwise_sum(self.fields(embeddings, numbers))}
