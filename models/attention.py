"""Attention from a candidate over its history (DIN: Zhou and others 2018, arXiv:1706.06978)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HIDDEN = 32
# It keeps the learned part of the result about as small as the tables' rows.
GAIN = 0.1
MASKED = -1e9


class TargetAttention(nn.Module):
    """From a history [B, L, D], newest first, its lengths [B] and the candidate [B, D] to [B, D].

    Each item has features `h = relu(W · [item, candidate, item ∘ candidate] + p[position])`, and a
    weight from a softmax, which at first favours recent items. The result is the weighted sum of
    the items and of a linear map of `h`, which tells the towers how like the candidate they are.
    """

    def __init__(self, width: int, length: int, has_transformer: bool) -> None:
        super().__init__()
        self.transformer = TransformerBlock(width, length) if has_transformer else None
        self.of_items = nn.Linear(2 * width, HIDDEN, bias=False)
        self.of_candidate = nn.Linear(width, HIDDEN)
        self.positions = nn.Parameter(torch.zeros(length, HIDDEN))
        self.score = nn.Parameter(torch.zeros(HIDDEN))
        self.recency = nn.Parameter(-torch.arange(1.0, length + 1).log())
        self.value = nn.Parameter(torch.randn(HIDDEN, width) / HIDDEN**0.5)

    def forward(self, items: Tensor, lengths: Tensor, candidate: Tensor) -> Tensor:
        places = torch.arange(items.shape[1], device=items.device)
        is_padding = places >= lengths[:, None]
        # Another sequence may have made the padding longer than this one can be.
        places = places.clamp(max=len(self.positions) - 1)
        keys, query = _normalised(items), _normalised(candidate)[:, None]
        if self.transformer is not None:
            keys = self.transformer(keys, places, is_padding)
        hidden = self.of_items(torch.cat([keys, keys * query], 2)) + self.of_candidate(query)
        hidden = (hidden + F.embedding(places, self.positions)).relu()
        scores = hidden @ self.score + self.recency.index_select(0, places)
        weights = scores.masked_fill(is_padding, MASKED).softmax(1)[:, None]
        return (weights @ items + GAIN * (weights @ hidden) @ self.value)[:, 0]


class TransformerBlock(nn.Module):
    """Self-attention with one head, then a feed-forward layer (Chen and others 2019, BST)."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.projections = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        wide = 2 * width
        self.feed_forward = nn.Sequential(nn.Linear(width, wide), nn.ReLU(), nn.Linear(wide, width))

    def forward(self, items: Tensor, places: Tensor, is_padding: Tensor) -> Tensor:
        placed = items + F.embedding(places, self.positions)
        queries, keys, values = self.projections(placed).chunk(3, dim=2)
        scores = (queries @ keys.mT) / items.shape[2] ** 0.5
        weights = scores.masked_fill(is_padding[:, None], MASKED).softmax(2)
        items = items + self.output(weights @ values)
        return items + self.feed_forward(items)


def _normalised(vectors: Tensor) -> Tensor:
    """The tables start near zero, where the layers would see nothing."""
    return F.layer_norm(vectors, vectors.shape[-1:], eps=1e-4)
