"""DCN V2 (Wang, Shivanna, Cheng, Jain, Lin, Hong and Chi 2021, arXiv:2008.13535)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Towers, deep_tower, output_unit, stacked, stacked_width
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class DCNV2Options(DeepOptions):
    type: str = "dcn_v2"
    cross_layers: int = 3
    cross_form: Literal["full", "low_rank", "mixture"] = "full"
    structure: Literal["parallel", "stacked"] = "parallel"
    rank: int = 32
    experts: int = 4
    follows_fields = True

    def idle_keys(self) -> dict[str, str]:
        keys = {"full": ["rank", "experts"], "low_rank": ["experts"]}.get(self.cross_form, [])
        return dict.fromkeys(keys, f"with cross_form {self.cross_form}")

    def build(self, shape: RowShape) -> nn.Module:
        return DCNV2(shape, self)


class DCNV2(Towers):
    """Cross layers `x = x0 ∘ f(x) + x`, beside an MLP or beneath it."""

    def __init__(self, shape: RowShape, options: DCNV2Options) -> None:
        super().__init__()
        width = stacked_width(shape)
        self.maps = nn.ModuleList(_cross_map(width, options) for _ in range(options.cross_layers))
        self.deep = deep_tower(width, options)
        self.cross_output = output_unit(width) if options.structure == "parallel" else None

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x = x0 = stacked(embeddings, numbers)
        for f in self.maps:
            x = x0 * f(x) + x
        if self.cross_output is None:
            return {"cross and deep": self.deep(x)}
        return {"cross": self.cross_output(x), "deep": self.deep(x0)}


def _cross_map(width: int, options: DCNV2Options) -> nn.Module:
    if options.cross_form == "full":
        return nn.Linear(width, width)
    if options.cross_form == "low_rank":
        return nn.Sequential(nn.Linear(width, options.rank, False), nn.Linear(options.rank, width))
    return Mixture(width, options.rank, options.experts)


class Mixture(nn.Module):
    """`Σe softmax(G x)[e] · U[e] tanh(C[e] tanh(V[e] x)) + b`."""

    def __init__(self, width: int, rank: int, experts: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts, bias=False)
        self.down = nn.Linear(width, experts * rank, bias=False)
        self.within = nn.Parameter(torch.randn(experts, rank, rank) / rank**0.5)
        self.up = nn.Linear(experts * rank, width)

    def forward(self, x: Tensor) -> Tensor:
        low = self.down(x).tanh().unflatten(1, self.within.shape[:2])
        low = torch.einsum("ers,bes->ber", self.within, low).tanh()
        return self.up((self.gate(x).softmax(1)[..., None] * low).flatten(1))
