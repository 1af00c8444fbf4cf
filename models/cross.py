"""DCN's cross network, with its share of the output unit."""

import torch
from torch import Tensor, nn


class CrossTower(nn.Module):
    """`x[l+1] = x0 · (x[l]ᵀ w[l]) + b[l] + x[l]`, then `x[L]ᵀ output`: from [B, d] to [B]."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(layers, width) / width**0.5)
        self.biases = nn.Parameter(torch.zeros(layers, width))
        self.output = nn.Parameter(torch.randn(width) / width**0.5)

    def forward(self, x0: Tensor) -> Tensor:
        """The collapsed form.

        Every layer's output is `a·x0 + c`, where `a` is one number a row and `c` is the sum of
        the biases so far. So `x0` is read once, and the layers are a recurrence on `a`.
        """
        vectors = torch.cat([self.weights, self.output[None]])  # [L + 1, d]
        # In bfloat16, 1 + a small projection would be 1.
        with torch.autocast(x0.device.type, enabled=False):
            projections = (vectors @ x0.T).unbind()  # L + 1 of [B]
        bias_sums = torch.cat([torch.zeros_like(self.output[None]), self.biases.cumsum(0)])
        shifts = (bias_sums * vectors).sum(1).unbind()
        scale = torch.ones_like(projections[0])
        for projection, shift in zip(projections[:-1], shifts[:-1], strict=True):
            scale = scale * (1 + projection) + shift
        return scale * projections[-1] + shifts[-1]

    def reference(self, x0: Tensor) -> Tensor:
        """The paper's form, a layer at a time."""
        x = x0
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = x0 * (x @ weight)[:, None] + bias + x
        return x @ self.output
