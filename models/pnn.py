"""Product-based neural network (Qu and others 2016, arXiv:1611.00144)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Fields, PairProducts, Towers, deep_tower
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class PNNOptions(DeepOptions):
    type: str = "pnn"
    product: Literal["inner", "outer", "both"] = "inner"

    def build(self, shape: RowShape) -> nn.Module:
        return PNN(shape, self)


class PNN(Towers):
    """An MLP on the fields and their products.

    The inner products are `f[i] · f[j]` for i < j. The outer ones are summed as in the paper, to
    `(Σ f[i]) (Σ f[i])ᵀ`.
    """

    def __init__(self, shape: RowShape, options: PNNOptions) -> None:
        super().__init__()
        fields, width, self.product = shape.fields, options.embedding_dim, options.product
        self.fields = Fields(shape, width)
        self.inner = PairProducts(fields)
        sizes = {"inner": self.inner.count, "outer": width**2, "both": self.inner.count + width**2}
        self.deep = deep_tower(fields * width + sizes[self.product], options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x0 = self.fields(embeddings, numbers)
        signals = [x0.flatten(1)]
        if self.product != "outer":
            signals.append(self.inner(x0))
        if self.product != "inner":
            total = x0.sum(1)
            signals.append((total[:, :, None] * total[:, None]).flatten(1))
        return {"deep": self.deep(torch.cat(signals, 1))}
