"""The optimizer of data-parallel tables, which TorchRec's fused optimizers don't update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossfuse.pipeline.tables.sharding import EPSILON

BETAS = 0.9, 0.999


class CopiedTables:
    """The fused kernels' arithmetic and state, so that a table can move between the two.

    `weights` holds the rows of all the copied tables, flat. `shapes` are the tables'.
    """

    def __init__(self, optimizer: str, weights: Tensor, shapes: Sequence[tuple[int, int]]) -> None:
        self._optimizer = optimizer
        self._weights = weights
        self._shapes = shapes
        self._state_shapes = [(n, 1 if optimizer == "rowwise_adagrad" else w) for n, w in shapes]
        size = sum(rows * width for rows, width in self._state_shapes)
        names = ["exp_avg", "exp_avg_sq"] if optimizer == "adam" else ["sum"]
        self._state = {name: weights.new_zeros(size) for name in names}

    @property
    def gradient(self) -> Tensor:
        assert self._weights.grad is not None
        return self._weights.grad

    def states(self) -> list[dict[str, Tensor]]:
        """Each table's optimizer state, as views."""
        pieces = (_tables(values, self._state_shapes) for values in self._state.values())
        return [dict(zip(self._state, own, strict=True)) for own in zip(*pieces, strict=True)]

    @torch.no_grad()
    def step(self, rate: float, number: int) -> None:
        """Applies the gradient, and zeroes it. `number` counts the steps from 1."""
        direction = gradient = self.gradient
        squares = gradient.square()
        if self._optimizer == "adam":
            direction = self._state["exp_avg"].lerp_(gradient, 1 - BETAS[0])
            mean_squares = self._state["exp_avg_sq"].lerp_(squares, 1 - BETAS[1])
            scale = mean_squares / (1 - BETAS[1] ** number)
            rate /= 1 - BETAS[0] ** number
        elif self._optimizer == "adagrad":
            scale = self._state["sum"].add_(squares)
        else:
            for own, state in zip(_tables(squares, self._shapes), self.states(), strict=True):
                own.copy_(state["sum"].add_(own.mean(1, keepdim=True)))
            scale = squares
        self._weights.addcdiv_(direction, scale.sqrt() + EPSILON, value=-rate)
        gradient.zero_()


def _tables(flat: Tensor, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    runs = flat.split([rows * width for rows, width in shapes])
    return [run.view(shape) for run, shape in zip(runs, shapes, strict=True)]
