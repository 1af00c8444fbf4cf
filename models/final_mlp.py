"""FinalMLP (Mao, Zhu, Su, Cai, Li and Dong 2023, arXiv:2304.00902)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Towers, mlp, output_unit, stacked, stacked_width
from crossfuse.models.options import DeepOptions, RowShape

GATE_WIDTH = 64


@dataclass(frozen=True)
class FinalMLPOptions(DeepOptions):
    type: str = "final_mlp"
    second_layers: tuple[int, ...] = (128,)
    heads: int = 8
    follows_fields = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_layers[-1] % self.heads or self.second_layers[-1] % self.heads:
            raise ValueError("heads must divide the last of hidden_layers and of second_layers")

    def build(self, shape: RowShape) -> nn.Module:
        return FinalMLP(shape, self)


class FinalMLP(Towers):
    """Two gated MLPs, joined by `b + w1ᵀ o1 + w2ᵀ o2 + Σk o1[k]ᵀ W[k] o2[k]` over the heads."""

    def __init__(self, shape: RowShape, options: FinalMLPOptions) -> None:
        super().__init__()
        layers = options.hidden_layers, options.second_layers
        self.first, self.second = (Stream(stacked_width(shape), own, options) for own in layers)
        self.first_output, self.second_output = (output_unit(own[-1]) for own in layers)
        sizes = [own[-1] // options.heads for own in layers]
        self.bilinear = nn.Parameter(0.01 * torch.randn(options.heads, *sizes))

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x0, heads = stacked(embeddings, numbers), (len(self.bilinear), -1)
        first, second = self.first(x0), self.second(x0)
        mapped = torch.einsum("bki,kij->bkj", first.unflatten(1, heads), self.bilinear)
        return {
            "first stream": self.first_output(first),
            "second stream": self.second_output(second),
            "bilinear": (mapped.flatten(1) * second).sum(1),
        }


class Stream(nn.Module):
    """`mlp(2 sigmoid(gate(c)) ∘ x0)`. The condition c is a learned vector."""

    def __init__(self, width: int, layers: tuple[int, ...], options: FinalMLPOptions) -> None:
        super().__init__()
        self.condition = nn.Parameter(torch.randn(options.embedding_dim))
        self.gate = nn.Sequential(
            nn.Linear(options.embedding_dim, GATE_WIDTH), nn.ReLU(), nn.Linear(GATE_WIDTH, width)
        )
        self.mlp = mlp(width, layers, options.normalisation, options.dropout)

    def forward(self, x0: Tensor) -> Tensor:
        return self.mlp(2 * self.gate(self.condition).sigmoid() * x0)
