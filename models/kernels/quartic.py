"""`Σh (first[h] · q) (second[h] · q)` for each column x, where q holds x's distinct pair products.

That is a polynomial of degree four in x. With few fields and many h, it is cheaper to multiply it
out: it has about n⁴/24 terms, however many h there are. Neither way keeps q for the backward pass.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossfuse.models.kernels.forms import add_product
from crossfuse.models.kernels.pairs import pairs_by_high, pairs_by_low

# More fields in a stair waste more arithmetic, and fewer make its matrix too thin to be fast.
STAIR_FIELDS = 5
# What the thin matrices and the second order of pairs cost, against the factors' one product.
STAIR_HANDICAP = 1.5


def quartic(x: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """From x [n, N] and two of [H, P], on `pairs_by_high`, to [N]. It multiplies in `dtype`."""
    if not is_expansion_cheaper(len(x), x.shape[1], len(first)):
        return _Factored.apply(x, torch.cat([first, second]), dtype)
    terms = first.new_zeros(sum(stair.terms for stair in _stairs(len(x))))
    places = _term_places(len(x), x.device)
    return _Expanded.apply(x, terms.index_add(0, places, (first.T @ second).flatten()), dtype)


def is_expansion_cheaper(size: int, columns: int, factors: int) -> bool:
    pairs = size * (size + 1) // 2
    expansion = STAIR_HANDICAP * sum(stair.terms for stair in _stairs(size)) * columns
    return expansion + factors * pairs**2 < 2 * factors * pairs * columns


class _Factored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forms: Tensor, dtype: torch.dtype) -> Tensor:
        pairs, forms = pairs_by_high(len(x), x.device), forms.to(dtype)
        factors = [forms @ pairs.products(tile) for tile in pairs.tiles(x, dtype)]
        ctx.save_for_backward(x, forms, *factors)
        return torch.cat([torch.mul(*both.chunk(2)).sum(0) for both in factors]).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, forms, *factors = ctx.saved_tensors
        pairs = pairs_by_high(len(x), x.device)
        # Each factor's slope is the other one, so the halves of `forms` change places.
        swapped, grad_swapped, slopes = forms.roll(len(forms) // 2, 0), x.new_zeros(forms.shape), []
        tiles = (pairs.tiles(values, forms.dtype) for values in (x, grad))
        for tile, upstream, both in zip(*tiles, factors, strict=True):
            weighted = both * upstream
            add_product(grad_swapped, weighted, pairs.products(tile).T)
            slopes.append(pairs.slopes(swapped.T @ weighted, tile))
        return torch.cat(slopes, 1).to(x.dtype), grad_swapped.roll(len(forms) // 2, 0), None


class _Expanded(torch.autograd.Function):
    """Each term `x[i]·x[j]·x[k]·x[l]`, with i ≤ j ≤ k ≤ l, is a left pair times a right pair."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
        left, right = pairs_by_high(len(x), x.device), pairs_by_low(len(x), x.device)
        terms, pieces = terms.to(dtype), []
        stairs = _matrices(terms, len(x))
        for tile in left.tiles(x, dtype):
            products = left.products(tile)
            weights = torch.empty_like(products)
            for stair, matrix in stairs:
                torch.mm(matrix, products[: stair.lefts], out=weights[stair.rights])
            pieces.append(right.slopes(weights, tile))
        right_slopes = torch.cat(pieces, 1)
        ctx.save_for_backward(x, terms, right_slopes)
        # A quadratic form is half of x times its gradient.
        return (x * right_slopes).sum(0) / 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, terms, right_slopes = ctx.saved_tensors
        left, right = pairs_by_high(len(x), x.device), pairs_by_low(len(x), x.device)
        grad_terms, pieces = x.new_zeros(terms.shape), []
        stairs, sums = _matrices(terms, len(x)), _matrices(grad_terms, len(x))
        bands = _bands([matrix for _, matrix in stairs])
        tiles = (left.tiles(values, terms.dtype) for values in (x, grad))
        for tile, upstream in zip(*tiles, strict=True):
            products = left.products(tile)
            weighted = (tile * upstream).index_select(0, right.low)
            weighted.mul_(tile.index_select(0, right.high))
            weights = torch.empty_like(products)
            for (stair, total), (lefts, band) in zip(sums, bands, strict=True):
                add_product(total, weighted[stair.rights], products[: stair.lefts].T)
                torch.mm(band, weighted[stair.rights.start :], out=weights[lefts])
            pieces.append(left.slopes(weights, tile))
        return (right_slopes * grad).add_(torch.cat(pieces, 1)), grad_terms, None


class _Stair(NamedTuple):
    """The right pairs of a few values of k, which meet only the first `lefts` left pairs."""

    rights: slice
    lefts: int

    @property
    def terms(self) -> int:
        return (self.rights.stop - self.rights.start) * self.lefts


@cache
def _stairs(size: int) -> list[_Stair]:
    starts = [0, *accumulate(range(size, 0, -1))]
    edges = pairwise([*range(0, size, STAIR_FIELDS), size])
    return [_Stair(slice(starts[k], starts[end]), end * (end + 1) // 2) for k, end in edges]


def _matrices(terms: Tensor, size: int) -> list[tuple[_Stair, Tensor]]:
    stairs = _stairs(size)
    runs = terms.split([stair.terms for stair in stairs])
    return [(stair, run.view(-1, stair.lefts)) for stair, run in zip(stairs, runs, strict=True)]


def _bands(matrices: list[Tensor]) -> list[tuple[slice, Tensor]]:
    """The staircase cut the other way: the left pairs that a stair adds, on its and later rights.

    Each then takes one product, where the stairs would add into it one after another.
    """
    edges = pairwise([0, *(matrix.shape[1] for matrix in matrices)])
    return [
        (slice(start, end), torch.cat([matrix[:, start:end].T for matrix in matrices[k:]], 1))
        for k, (start, end) in enumerate(edges)
    ]


@cache
@torch.inference_mode(False)
def _term_places(size: int, device: torch.device) -> Tensor:
    """For each two pairs, the place of their product among the stairs' terms: [P·P]."""
    rights, lefts = sorted_terms(size, device)
    pairs = range(size * (size + 1) // 2)
    widths = [stair.lefts for stair in _stairs(size) for _ in pairs[stair.rights]]
    return torch.tensor([0, *accumulate(widths)], device=device)[rights] + lefts


def sorted_terms(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each two pairs, the right and the left pair that have the same product: two of [P·P]."""
    left, right = pairs_by_high(size, device), pairs_by_low(size, device)
    fields = torch.stack([left.low, left.high], 1)
    both = torch.cat(torch.broadcast_tensors(fields[:, None], fields[None]), 2)
    first, second, third, fourth = both.flatten(0, 1).sort(1).values.unbind(1)
    return right.places[third, fourth], left.places[first, second]
