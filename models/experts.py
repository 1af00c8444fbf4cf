"""Towers that several labels share, as gated mixtures of experts.

MMoE is by Ma and others 2018 (doi:10.1145/3219819.3220007). PLE (Tang and others 2020,
doi:10.1145/3383313.3412236) adds experts that only one label may use, and stacks such levels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Towers, mlp, output_unit, stacked, stacked_width
from crossfuse.models.options import RowShape, SharedTowersOptions

HEAD_WIDTH = 64


@dataclass(frozen=True)
class MMoEOptions(SharedTowersOptions):
    type: str = "mmoe"
    hidden_layers: tuple[int, ...] = (128, 128)
    experts: int = 4
    follows_fields = True

    def build(self, shape: RowShape) -> nn.Module:
        return GatedExperts(shape, self, label_experts=0, levels=1)


@dataclass(frozen=True)
class PLEOptions(MMoEOptions):
    type: str = "ple"
    hidden_layers: tuple[int, ...] = (128,)
    experts: int = 2
    label_experts: int = 1
    levels: int = 2

    def build(self, shape: RowShape) -> nn.Module:
        return GatedExperts(shape, self, self.label_experts, self.levels)


class GatedExperts(Towers):
    """Levels of experts, then a small tower for each label. It gives [B, labels]."""

    def __init__(
        self, shape: RowShape, options: MMoEOptions, label_experts: int, levels: int
    ) -> None:
        super().__init__()
        width = options.hidden_layers[-1]
        inputs = [stacked_width(shape), *[width] * (levels - 1)]
        self.levels = nn.ModuleList(
            _Level(size, shape.labels, label_experts, options, is_last=level == levels - 1)
            for level, size in enumerate(inputs)
        )
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(width, HEAD_WIDTH), nn.ReLU(), output_unit(HEAD_WIDTH))
            for _ in range(shape.labels)
        )

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        states = [stacked(embeddings, numbers)] * (len(self.heads) + 1)
        for level in self.levels:
            states = level(states)
        outputs = [head(state) for head, state in zip(self.heads, states, strict=True)]
        return {"experts": torch.stack(outputs, 1)}


class _Level(nn.Module):
    """Takes a state for each label and then a shared one, and gives the next level's.

    A label's gate mixes its own experts with the shared ones. The shared gate mixes them all.
    """

    def __init__(
        self, inputs: int, labels: int, own: int, options: MMoEOptions, is_last: bool
    ) -> None:
        super().__init__()

        def expert() -> nn.Module:
            return mlp(inputs, options.hidden_layers, options.normalisation, options.dropout)

        counts = [own] * labels + [options.experts]
        self.owners = [state for state, count in enumerate(counts) for _ in range(count)]
        self.experts = nn.ModuleList(expert() for _ in self.owners)
        self.choices = [
            [n for n, owner in enumerate(self.owners) if owner in (label, labels)]
            for label in range(labels)
        ]
        if not is_last:
            self.choices.append([*range(len(self.owners))])
        self.gates = nn.ModuleList(nn.Linear(inputs, len(chosen)) for chosen in self.choices)

    def forward(self, states: list[Tensor]) -> list[Tensor]:
        outputs = [each(states[n]) for each, n in zip(self.experts, self.owners, strict=True)]
        return [
            (gate(state).softmax(1)[..., None] * torch.stack([outputs[n] for n in own], 1)).sum(1)
            for gate, state, own in zip(self.gates, states, self.choices, strict=False)
        ]
