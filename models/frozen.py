"""Rewrites a trained network to score with fewer operations, and so a single row sooner."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.models.batch_norm import EPSILON, GlobalBatchNorm
from crossfuse.models.cin import CIN
from crossfuse.models.residual import CELLS, GRID, OnGrid

# The matrix of a wider convolution would take longer than the calls that it saves.
MOST_GRID_VALUES = 512


@torch.no_grad()
def freeze(module: nn.Module) -> nn.Module:
    """Rewrites `module` in place. It must be in evaluation mode, and can't train afterwards."""
    for name, child in module.named_children():
        setattr(module, name, freeze(child))
    if isinstance(module, CIN):
        module.freeze()
    if isinstance(module, OnGrid) and max(module.sizes) <= MOST_GRID_VALUES:
        return _DenseGrid(module)
    if type(module) is nn.Sequential and len(module) == 2:
        first, norm = module
        if isinstance(first, nn.Linear | nn.Conv2d) and isinstance(norm, GlobalBatchNorm):
            return _with_norm(first, norm)
    return module


def _with_norm(layer: nn.Linear | nn.Conv2d, norm: GlobalBatchNorm) -> nn.Module:
    assert layer.bias is None
    scale = norm.weight.double() * torch.rsqrt(norm.running_var.double() + EPSILON)
    layer.weight.copy_(layer.weight * scale.view(-1, *[1] * (layer.weight.dim() - 1)))
    layer.bias = nn.Parameter((norm.bias - norm.running_mean * scale).to(layer.weight.dtype))
    return layer


class _DenseGrid(nn.Module):
    """On so small a grid, each convolution is one small matrix on the flat cells."""

    def __init__(self, branch: OnGrid) -> None:
        super().__init__()
        _, paths, up, _ = branch
        layers = [[*path.children()] for path in paths.children()]
        self._stages = [
            _stage([path[0] for path in layers], torch.cat),
            _stage([path[2] for path in layers], lambda matrices: torch.block_diag(*matrices)),
            _stage([up], torch.cat),
        ]

    def forward(self, x: Tensor) -> Tensor:
        down, middle, up = self._stages
        return up(middle(down(x).relu_()).relu_())


def _stage(
    layers: list[nn.Module], join: Callable[[list[Tensor]], Tensor]
) -> Callable[[Tensor], Tensor]:
    """The same layer of every path, as one product. Each may be followed by its layer norm."""
    modules = [module for layer in layers for module in layer.modules()]
    matrix = join([_as_matrix(module) for module in modules if isinstance(module, nn.Conv2d)])
    norms = [module for module in modules if isinstance(module, nn.GroupNorm)]
    bias = torch.cat([module.get_parameter("bias") for module in norms or layers])
    if not norms:
        return partial(F.linear, weight=matrix, bias=bias.repeat_interleave(CELLS))
    weight = torch.cat([norm.weight for norm in norms])

    def normalised(x: Tensor) -> Tensor:
        grid = F.linear(x, matrix).unflatten(1, (-1, CELLS))
        return torch.group_norm(grid, len(norms), weight, bias).flatten(1)

    return normalised


def _as_matrix(layer: nn.Conv2d) -> Tensor:
    units = torch.eye(layer.in_channels * CELLS, dtype=layer.weight.dtype)
    answers = F.conv2d(units.view(len(units), -1, GRID, GRID), layer.weight, None, 1, layer.padding)
    return answers.flatten(1).T.contiguous()
