"""Products `x[i]·x[j]` of each column of x, a tile of columns at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

# The size of a tile's products. On a CPU they should stay in its cache.
CPU_TILE_BYTES, GPU_TILE_BYTES = 1 << 21, 1 << 28


@dataclass(frozen=True)
class Pairs:
    """Pair p is `(low[p], high[p])`."""

    low: Tensor
    high: Tensor

    def products(self, x: Tensor) -> Tensor:
        """[n, T] to [P, T]."""
        return x.index_select(0, self.low).mul_(x.index_select(0, self.high))

    def slopes(self, weights: Tensor, x: Tensor) -> Tensor:
        """The gradient in x [n, T] of `Σp weights[p] · products[p]`, for weights [P, T]."""
        raise NotImplementedError

    def tiles(self, values: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """Runs of the columns of `values`, as `dtype`."""
        size = CPU_TILE_BYTES if values.is_cpu else GPU_TILE_BYTES
        columns = max(size // dtype.itemsize // len(self.low) // 16, 1) * 16
        return (tile.to(dtype).contiguous() for tile in values.split(columns, -1))


@dataclass(frozen=True)
class DistinctPairs(Pairs):
    """Every i ≤ j. `places[i, j]` is the p of i and j, in either order."""

    places: Tensor

    def slopes(self, weights: Tensor, x: Tensor) -> Tensor:
        terms = weights.index_select(0, self.places.flatten()).view(len(x), *x.shape).mul_(x)
        return terms.sum(1).add_(terms.diagonal().T)


@dataclass(frozen=True)
class CrossedPairs(Pairs):
    """Each of the first `lows` rows of x with each of the others."""

    lows: int

    def products(self, x: Tensor) -> Tensor:
        return (x[: self.lows, None] * x[self.lows :]).flatten(0, 1)

    def slopes(self, weights: Tensor, x: Tensor) -> Tensor:
        low, high = x[: self.lows], x[self.lows :]
        weights = weights.view(self.lows, *high.shape)
        return torch.cat([(weights * high).sum(1), (weights * low[:, None]).sum(0)])


# Autograd would refuse the cached tensors if scoring had made them.
@cache
@torch.inference_mode(False)
def pairs_by_high(size: int, device: torch.device) -> DistinctPairs:
    high, low = torch.tril_indices(size, size, device=device)
    return _numbered(low, high, size)


@cache
@torch.inference_mode(False)
def pairs_by_low(size: int, device: torch.device) -> DistinctPairs:
    low, high = torch.triu_indices(size, size, device=device)
    return _numbered(low, high, size)


@cache
@torch.inference_mode(False)
def crossed_pairs(lows: int, highs: int, device: torch.device) -> CrossedPairs:
    pairs = torch.arange(lows * highs, device=device)
    return CrossedPairs(pairs // highs, lows + pairs % highs, lows)


def _numbered(low: Tensor, high: Tensor, size: int) -> DistinctPairs:
    places = low.new_empty(size, size)
    places[low, high] = places[high, low] = torch.arange(len(low), device=low.device)
    return DistinctPairs(low, high, places)
