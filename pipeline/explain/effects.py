"""Divides a model's output among its fields, their pairs and its towers, by Sobol's indices."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from crossfuse.pipeline.explain.field_swaps import FieldSwaps

# Other rows that each row meets, a field at a time. For the pairs it meets one.
PARTNERS = 16
# Pairs take time in the square of this.
MOST_PAIRED = 40


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    strength: float


@dataclass(frozen=True)
class Effects:
    """docs/studies.md defines each."""

    importance: dict[str, float]
    pairs: list[Pair]
    orders: dict[str, float]
    towers: dict[str, float]


def effects(swaps: FieldSwaps, rows: int) -> Effects:
    """The effects, over the first `rows` rows of `swaps`."""
    own, fields = torch.arange(rows), len(swaps.fields)
    shuffled = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    partners = [shuffled.roll(n)[shuffled.argsort()] for n in range(1, min(PARTNERS + 1, rows))]
    alone = torch.eye(fields, dtype=torch.bool)
    sets = torch.cat([alone.new_zeros(1, fields), alone.new_ones(1, fields), alone])[None]
    values = torch.stack([swaps.values(own, others, sets) for others in partners])
    theirs, outputs, singles = values[..., 0], values[0, :, 1], values[..., 2:] - values[..., :1]
    importance = (singles.square().mean((0, 1)) / 2).sqrt()
    together = outputs - theirs - singles.sum(2)

    ranked = importance.argsort(descending=True, stable=True).tolist()
    paired = torch.tensor([*combinations(ranked[:MOST_PAIRED], 2)], dtype=torch.long).view(-1, 2)
    sets = torch.cat([sets[0, :1], alone[paired].any(1)])[None]
    doubles = swaps.values(own, partners[0], sets)[:, 1:] - theirs[0, :, None]
    doubles -= singles[0][:, paired].sum(2)
    strengths = (doubles.square().mean(0).sqrt() / 2).tolist()
    pairs = [
        Pair(swaps.fields[first], swaps.fields[second], strength)
        for (first, second), strength in zip(paired.tolist(), strengths, strict=True)
    ]
    higher, beyond_one = together[0] - doubles.sum(1), together.mean(0)
    return Effects(
        {swaps.fields[player]: importance[player].item() for player in ranked},
        sorted(pairs, key=lambda pair: -pair.strength),
        _shares({"1": outputs - beyond_one, "2": beyond_one - higher, "3 and up": higher}),
        _shares(swaps.parts(own)),
    )


def contributions(swaps: FieldSwaps, row: int, rows: int) -> tuple[float, Tensor, float]:
    """The sample's mean output, each field's Shapley value for one row, and that row's output.

    Each of the first `rows` rows turns into it a field at a time, in a random order and its
    reverse.
    """
    fields, others = len(swaps.fields), torch.arange(rows).repeat(2)
    turns = torch.rand(rows, fields, generator=torch.Generator().manual_seed(0)).argsort(1)
    turns = torch.cat([turns, fields - 1 - turns])
    is_own = turns[:, None] < torch.arange(fields + 1)[:, None]
    paths = swaps.values(torch.full_like(others, row), others, is_own)
    shares = paths.diff(dim=1).gather(1, turns).mean(0)
    return paths[:, 0].mean().item(), shares, paths[:, -1].mean().item()


def _shares(parts: dict[str, Tensor]) -> dict[str, float]:
    """Each part's covariance with the whole, over the whole's variance. They add up to 1."""
    whole = torch.stack([*parts.values()]).sum(0)
    centred = whole - whole.mean()
    variance = centred.square().sum().item() or 1.0
    return {name: (part * centred).sum().item() / variance for name, part in parts.items()}
