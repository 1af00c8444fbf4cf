"""The distinct products `x[i]·x[j]` of each column of x, a tile of columns at a time."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

# Products in a tile. On a CPU they should stay in its cache.
CPU_TILE_VALUES, GPU_TILE_VALUES = 1 << 19, 1 << 26


@dataclass(frozen=True)
class Pairs:
    """Pair p is `(low[p], high[p])`. `places[i, j]` is the p of i and j, in either order."""

    low: Tensor
    high: Tensor
    places: Tensor

    def products(self, x: Tensor) -> Tensor:
        """[n, T] to [P, T]."""
        return x.index_select(0, self.low).mul_(x.index_select(0, self.high))

    def slopes(self, weights: Tensor, x: Tensor) -> Tensor:
        """The gradient in x [n, T] of `Σp weights[p] · products[p]`, for weights [P, T]."""
        terms = weights.index_select(0, self.places.flatten()).view(len(x), *x.shape).mul_(x)
        return terms.sum(1).add_(terms.diagonal().T)

    def tile_columns(self) -> int:
        values = CPU_TILE_VALUES if self.low.is_cpu else GPU_TILE_VALUES
        return max(values // len(self.low) // 16, 1) * 16


# Autograd would refuse the cached tensors if scoring had made them.
@cache
@torch.inference_mode(False)
def pairs_by_high(size: int, device: torch.device) -> Pairs:
    high, low = torch.tril_indices(size, size, device=device)
    return _numbered(low, high, size)


@cache
@torch.inference_mode(False)
def pairs_by_low(size: int, device: torch.device) -> Pairs:
    low, high = torch.triu_indices(size, size, device=device)
    return _numbered(low, high, size)


def _numbered(low: Tensor, high: Tensor, size: int) -> Pairs:
    places = low.new_empty(size, size)
    places[low, high] = places[high, low] = torch.arange(len(low), device=low.device)
    return Pairs(low, high, places)
