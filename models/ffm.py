"""Field-aware factorization machine (Juan, Zhuang, Chin and Lin 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Fields, Towers
from crossfuse.models.options import WITHOUT_MLP, EmbeddingOptions, RowShape


@dataclass(frozen=True)
class FFMOptions(EmbeddingOptions):
    type: str = "ffm"
    embedding_dim: int = 4

    def lookup_width(self, table_rows: int, shape: RowShape) -> int:
        return shape.fields * self.embedding_dim

    def training_defaults(self) -> dict[str, float]:
        return WITHOUT_MLP

    def build(self, shape: RowShape) -> nn.Module:
        return FFM(shape, self)


class FFM(Towers):
    """`b + Σi<j v[i,j] · v[j,i]`: a value has a vector for each field that it meets."""

    def __init__(self, shape: RowShape, options: FFMOptions) -> None:
        super().__init__()
        self.fields = Fields(shape, shape.fields * options.embedding_dim)
        self.bias = nn.Parameter(torch.zeros(()))

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x0 = self.fields(embeddings, numbers)
        v = x0.unflatten(2, (x0.shape[1], -1))  # [B, m, m, D]
        return {"pairs": self.bias + (v * v.transpose(1, 2)).sum(3).triu(1).sum((1, 2))}
