"""Batch normalisation over the global batch, whichever way it is divided among workers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EPSILON = 1e-5
DECAY = 0.9

Sum = Callable[[Tensor], Tensor]


class GlobalBatchNorm(nn.Module):
    """Normalises channel 1 of [B, C] or [B, C, H, W].

    The trainer sets `sum_over_workers`. Unlike `nn.SyncBatchNorm` it runs on gloo, and a worker may
    hold one row or none. The running statistics weigh each batch by its rows, so that an epoch's
    short last batch can't skew them.
    """

    running_mean: Tensor
    running_var: Tensor
    running_count: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sum_over_workers: Sum = _alone
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.register_buffer("running_count", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if not self.training:
            return F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=EPSILON
            )
        with torch.no_grad():
            mean, var, count = _global_moments(x, self.sum_over_workers)
            self.running_count.mul_(DECAY).add_(count)
            self.running_mean.lerp_(mean, count / self.running_count)
            self.running_var.lerp_(var, count / self.running_count)
        moments = mean, var, count
        return _Normalise.apply(x, self.weight, self.bias, moments, self.sum_over_workers)


class _Normalise(torch.autograd.Function):
    """The backward pass also follows the paths through the mean and variance, on every worker."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, moments: tuple[Tensor, ...], total: Sum
    ) -> Tensor:
        (mean, var, count), ctx.sum_over_workers = moments, total
        ctx.save_for_backward(x, weight, mean, var, count)
        return F.batch_norm(x, mean, var, weight, bias, eps=EPSILON)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var, count = ctx.saved_tensors
        inverse_std = torch.rsqrt(var + EPSILON)
        centred = x - _per_channel(mean, x)
        grad_bias = _channel_sums(grad)
        grad_weight = _channel_sums(grad * centred) * inverse_std
        shift, tilt = ctx.sum_over_workers(torch.stack([grad_bias, grad_weight])) / count
        grad_x = centred.mul_(_per_channel(-tilt * inverse_std, x)).add_(grad)
        grad_x.sub_(_per_channel(shift, x)).mul_(_per_channel(weight * inverse_std, x))
        return grad_x, grad_weight, grad_bias, None, None


def _alone(values: Tensor) -> Tensor:
    return values


def _global_moments(x: Tensor, sum_over_workers: Sum) -> tuple[Tensor, Tensor, Tensor]:
    local_count = x.numel() // x.shape[1]
    local_mean = _channel_sums(x) / max(local_count, 1)
    spread = _channel_sums((x - _per_channel(local_mean, x)).square_())
    # In float64, because the variance comes out as a small difference of large sums.
    centre = local_mean.double()
    local = torch.stack([torch.ones_like(centre), centre, centre.square()]) * local_count
    local[2] += spread
    count, total, squares = sum_over_workers(local)
    mean = total / count
    var = (squares / count - mean.square()).clamp_(min=0)
    return mean.to(x.dtype), var.to(x.dtype), count[0].to(x.dtype)


def _channel_sums(x: Tensor) -> Tensor:
    return x.sum(dim=(0, *range(2, x.dim())))


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))
