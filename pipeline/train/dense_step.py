"""The part of a step between the lookup and the tables' update: towers, loss and optimizer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from crossfuse.models.inputs import Inputs
from crossfuse.models.network import Network
from crossfuse.pipeline.tables.sharding import EPSILON
from crossfuse.pipeline.train.fast_paths.forward import Forward, allowing_tf32
from crossfuse.pipeline.train.objective import Objective
from crossfuse.pipeline.train.training_setup import TrainingSetup

# As for a factorization machine by itself: the usual penalty would hold its vectors at zero.
PRETRAINING_PENALTY = 0.1
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.Adam, fused=True),
    "adagrad": torch.optim.Adagrad,
}


class DenseBatch(NamedTuple):
    """The network's inputs, the labels and weights, and the L2 decays, each by row."""

    sums: Tensor
    lengths: Tensor
    numbers: Tensor
    tokens: Tensor
    labels: Tensor
    weights: Tensor
    decays: Tensor
    token_decays: Tensor


class Gradients(NamedTuple):
    """The looked-up rows' gradients, with their penalty. `totals` is the summed loss and weight."""

    sums: Tensor | None
    tokens: Tensor | None
    totals: Tensor


class DenseStep:
    """`backward` adds to `gradient`. The caller averages that over the workers before `update`."""

    def __init__(
        self,
        setup: TrainingSetup,
        network: Network,
        forward: Forward,
        workers: int,
        uses_tf32: bool,
    ) -> None:
        self._network, self._forward, self._workers = network, forward, workers
        self._uses_tf32, self._clip_norm = uses_tf32, setup.config.train.clip_norm
        self._objective = Objective(setup.train)
        self._objective.centre(network)
        towers = list(network.trainable().values())
        self._optimizer = _OPTIMIZERS[setup.config.train.optimizer](towers, eps=EPSILON)
        # Not DistributedDataParallel: it regroups the gradients after its first step, so a resumed
        # run would add them up in another order, and round them differently.
        sizes = [parameter.numel() for parameter in towers]
        self.gradient = torch.zeros(sum(sizes), device=network.prior.device)
        for parameter, gradient in zip(towers, self.gradient.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        # A full batch's weight, also for the short last one: every row counts the same.
        self._batch_weight = (
            min(setup.batch_size, setup.train.rows) * setup.train.weight / setup.train.rows
        )
        self._pretrains = setup.pretraining_steps > 0

    def backward(self, batch: DenseBatch, is_pretraining: bool) -> Gradients:
        network, shape = self._network, self._network.shape
        if self._pretrains:
            for towers in network.towers:
                towers.is_pretraining = is_pretraining  # type: ignore[assignment]
        sums, tokens = (values.detach().requires_grad_() for values in (batch.sums, batch.tokens))
        with allowing_tf32(self._uses_tf32):
            outputs = self._forward(Inputs(sums, batch.lengths, batch.numbers, tokens))
            loss = self._objective.summed(outputs, batch.labels, batch.weights, network.scale)
            # Gradients are averaged over the workers, and these are parts of a sum.
            (loss * (self._workers / self._batch_weight)).backward()

        factor = (PRETRAINING_PENALTY if is_pretraining else 1) * self._workers
        if shape.bags:
            assert sums.grad is not None
            embeddings = sums.detach()[..., : sums.shape[2] - network.linear_columns]
            decays = batch.decays[:, : shape.bags, None]
            sums.grad[..., : embeddings.shape[2]].addcmul_(decays, embeddings, value=factor)
        if shape.sequences:
            assert tokens.grad is not None
            tokens.grad.addcmul_(batch.token_decays, tokens.detach(), value=factor)
        return Gradients(sums.grad, tokens.grad, torch.stack([loss.detach(), batch.weights.sum()]))

    def update(self, rate: float | Tensor) -> None:
        if self._clip_norm:
            self.gradient *= (self._clip_norm / self.gradient.norm()).clamp(max=1)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self.gradient.zero_()

    def optimizer_state(self) -> dict[str, Tensor]:
        """The optimizer's tensors, by `PARAMETER_INDEX.NAME`."""
        states = self._optimizer.state_dict()["state"].items()
        return {f"{n}.{name}": values for n, state in states for name, values in state.items()}

    def load_optimizer_state(self, saved: Mapping[str, Tensor]) -> None:
        """Call it before the first step: a CUDA graph would keep the old tensors."""
        state: dict[int, dict[str, Tensor]] = {}
        for key, values in saved.items():
            place, name = key.split(".")
            state.setdefault(int(place), {})[name] = values
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
