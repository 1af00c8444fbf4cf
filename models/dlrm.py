"""DLRM (Naumov and others 2019, arXiv:1906.00091), TorchRec's reference model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import PairProducts, Towers, deep_tower, mlp
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class DLRMOptions(DeepOptions):
    type: str = "dlrm"
    bottom_layers: tuple[int, ...] = (64,)

    @property
    def has_own_bottom(self) -> bool:
        return self.bottom_layers != DLRMOptions.bottom_layers

    def build(self, shape: RowShape) -> nn.Module:
        return DLRM(shape, self)


class DLRM(Towers):
    """A bottom MLP makes one vector of the scaled numbers, which is learned if there are none.

    The top MLP reads that vector, and the dot product of each pair among it and the embeddings.
    """

    def __init__(self, shape: RowShape, options: DLRMOptions) -> None:
        super().__init__()
        width = options.embedding_dim
        self.bottom = None
        if shape.numbers:
            self.bottom = mlp(2 * shape.numbers, [*options.bottom_layers, width], "none", 0)
        else:
            self.constant = nn.Parameter(torch.randn(width) / width**0.5)
        self.products = PairProducts(1 + shape.lookups)
        self.top = deep_tower(width + self.products.count, options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        if self.bottom is None:
            dense = self.constant.expand(embeddings.shape[0], -1)
        else:
            dense = self.bottom(numbers.flatten(1)).to(embeddings.dtype)
        vectors = dense[:, None]
        if embeddings.shape[1]:
            vectors = torch.cat([vectors, embeddings], 1)
        return {"top": self.top(torch.cat([dense, self.products(vectors)], 1))}
