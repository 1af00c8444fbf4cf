"""`forms @ q` for each column x, where q holds pair products of x. It keeps no q."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crossfuse.models.kernels.pairs import Pairs

# From x [n, N] and forms [K, P] to [K, N], multiplying in the given type.
FormsKernel = Callable[[Tensor, Tensor, Pairs, torch.dtype], Tensor]


def plain_forms(x: Tensor, forms: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    """With no tiles, whose number would fix an exported graph's batch size."""
    return forms @ (x.index_select(0, pairs.low) * x.index_select(0, pairs.high))


def tiled_forms(x: Tensor, forms: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    return _Forms.apply(x, forms, pairs, dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """A sum over many tiles stays in its own precision, whatever the factors have."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


class _Forms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forms: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
        forms, ctx.pairs = forms.to(dtype), pairs
        ctx.save_for_backward(x, forms)
        pieces = [forms @ pairs.products(tile) for tile in pairs.tiles(x, dtype)]
        return torch.cat(pieces, 1).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, forms), pairs = ctx.saved_tensors, ctx.pairs
        grad_forms, slopes = x.new_zeros(forms.shape), []
        tiles = (pairs.tiles(values, forms.dtype) for values in (x, grad))
        for tile, upstream in zip(*tiles, strict=True):
            add_product(grad_forms, upstream, pairs.products(tile).T)
            slopes.append(pairs.slopes(forms.T @ upstream, tile))
        return torch.cat(slopes, 1).to(x.dtype), grad_forms, None, None
