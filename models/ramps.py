"""Piecewise-linear numbers (Gorishniy, Rubachev and Babenko 2022, arXiv:2203.05556)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from crossfuse.models.options import weights_key

RAMPS = 32
# The vectors learn at the towers' rate. This keeps them about as small as the tables' rows.
GAIN = 0.3


class Ramps(nn.Module):
    """A vector for each number, from its position among the quantiles: [B, n, 2] to [B, n, width].

    Ramp k rises from 0 to 1 as the position goes from k/RAMPS to (k+1)/RAMPS, and has a learned
    vector. So near values get near vectors, which bins alone would each have to learn.
    """

    starts: Tensor
    means: Tensor

    def __init__(self, names: Sequence[str], width: int) -> None:
        super().__init__()
        vectors = [(weights_key(name), nn.Parameter(torch.zeros(RAMPS, width))) for name in names]
        self.vectors = nn.ParameterDict(vectors)
        self.register_buffer("starts", torch.arange(float(RAMPS)), persistent=False)
        # Uncentred, every ramp's gradient would mostly move the whole field.
        self.register_buffer("means", 1 - (self.starts + 0.5) / RAMPS, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        position, is_null = positions.transpose(0, 1).split(1, dim=2)
        ramps = (position * RAMPS - self.starts).clamp_(0, 1).sub_(self.means).mul_(1 - is_null)
        return (ramps @ (GAIN * torch.stack([*self.vectors.values()]))).transpose(0, 1)
