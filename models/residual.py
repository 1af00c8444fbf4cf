"""DRIM's implicit tower: a stack of residual units, in the paper's three forms."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from crossfuse.models.layers import Dropout, convolution, dense
from crossfuse.models.options import Norm

UnitForm = Literal["plain", "bottleneck", "inception"]

# The convolutional units see a vector as channels of GRID×GRID cells.
GRID = 4
CELLS = GRID * GRID
REDUCTION = 4
# With fewer, a path can start with every ReLU off and never learn.
MIN_CHANNELS = 4


class ResidualUnit(nn.Module):
    """`relu(f(x) + x)`, with a linear map on the shortcut where the widths differ."""

    def __init__(self, form: UnitForm, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        self.branch = BRANCHES[form](inputs, outputs, norm)
        # Each unit starts close to its shortcut, so a deep stack trains as fast as a short one.
        weights = [p for name, p in self.branch.named_parameters() if name.endswith("weight")]
        weights[-1].detach().mul_(0.1)
        keeps_width = inputs == outputs
        self.shortcut = nn.Identity() if keeps_width else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def residual_stack(
    inputs: int, form: UnitForm, widths: Sequence[int], norm: Norm, dropout: float
) -> nn.Sequential:
    """A dense stem, then a unit for each width: from [B, inputs] to [B, widths[-1]].

    Neighbouring fields have nothing in common, so the stem learns the grid that is convolved.
    Only the stem has dropout: along the shortcuts its noise would add up with depth.
    """
    layers = [dense(inputs, widths[0], norm), nn.ReLU(), Dropout(dropout)]
    for before, after in pairwise([widths[0], *widths]):
        layers.append(ResidualUnit(form, before, after, norm))
    return nn.Sequential(*layers)


def _plain(inputs: int, outputs: int, norm: Norm) -> nn.Module:
    return nn.Sequential(dense(inputs, outputs, norm), nn.ReLU(), dense(outputs, outputs, norm))


def _bottleneck(inputs: int, outputs: int, norm: Norm) -> nn.Module:
    """1×1 down, 3×3, 1×1 up."""
    return OnGrid(inputs, outputs, [3], norm)


def _inception(inputs: int, outputs: int, norm: Norm) -> nn.Module:
    """1×1, 3×3 and 5×5 side by side, each behind its own 1×1 reduction."""
    return OnGrid(inputs, outputs, [1, 3, 5], norm)


BRANCHES = {"plain": _plain, "bottleneck": _bottleneck, "inception": _inception}


class OnGrid(nn.Sequential):
    """Convolutions on a vector that is seen as a grid: from [B, inputs] to [B, outputs]."""

    def __init__(self, inputs: int, outputs: int, kernel_sizes: list[int], norm: Norm) -> None:
        channels = inputs // CELLS
        narrow = max(outputs // CELLS // REDUCTION, MIN_CHANNELS)
        paths = (
            nn.Sequential(
                convolution(channels, narrow, 1, norm),
                nn.ReLU(),
                convolution(narrow, narrow, size, norm),
                nn.ReLU(),
            )
            for size in kernel_sizes
        )
        super().__init__(
            nn.Unflatten(1, (channels, GRID, GRID)),
            _SideBySide(paths),
            convolution(narrow * len(kernel_sizes), outputs // CELLS, 1, norm),
            nn.Flatten(),
        )
        self.sizes = inputs, outputs


class _SideBySide(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([path(x) for path in self], dim=1)
