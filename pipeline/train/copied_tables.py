"""The optimizer of data-parallel tables, which TorchRec's fused optimizers pass over."""

import torch
from torch import Tensor

from crossfuse.pipeline.train.sharding import EPSILON

BETAS = 0.9, 0.999


class CopiedTables:
    """The fused kernels' arithmetic and state, so that a table can move between the two.

    `weights` holds the rows of all the copied tables, flat.
    """

    def __init__(self, optimizer: str, weights: Tensor, width: int) -> None:
        self._optimizer = optimizer
        self._weights = weights
        self._width = width
        columns = 1 if optimizer == "rowwise_adagrad" else width
        self.state = {
            name: weights.new_zeros(len(weights) // width, columns)
            for name in (["exp_avg", "exp_avg_sq"] if optimizer == "adam" else ["sum"])
        }

    @property
    def gradient(self) -> Tensor:
        assert self._weights.grad is not None
        return self._weights.grad.view(-1, self._width)

    @torch.no_grad()
    def step(self, rate: float, number: int) -> None:
        """`number` counts the steps from 1."""
        gradient = self.gradient
        squares = gradient.square()
        if self._optimizer == "adam":
            direction = self.state["exp_avg"].lerp_(gradient, 1 - BETAS[0])
            scale = self.state["exp_avg_sq"].lerp_(squares, 1 - BETAS[1]) / (1 - BETAS[1] ** number)
            rate /= 1 - BETAS[0] ** number
        else:
            if self._optimizer == "rowwise_adagrad":
                squares = squares.mean(1, keepdim=True)
            direction, scale = gradient, self.state["sum"].add_(squares)
        self._weights.view(-1, self._width).addcdiv_(direction, scale.sqrt() + EPSILON, value=-rate)
        gradient.zero_()
