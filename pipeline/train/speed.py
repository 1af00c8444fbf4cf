"""Applies `train.precision` and the `speed` section to a network, from outside it."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor

from crossfuse.models.batch_norm import GlobalBatchNorm
from crossfuse.models.cin import CIN
from crossfuse.models.network import Inputs, Network
from crossfuse.pipeline.config import SpeedConfig
from crossfuse.pipeline.data.order import Order
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.train.machine import chosen_precision, multiplies_bfloat16
from crossfuse.pipeline.train.traffic import Traffic

Forward = Callable[[Inputs], Tensor]


def agreed_precision(wanted: str, device: torch.device) -> tuple[str, bool]:
    """The precision to train in, and whether every worker has the instructions for it."""
    everyone = [False] * dist.get_world_size()
    dist.all_gather_object(everyone, multiplies_bfloat16(device))
    precision = chosen_precision(wanted, device.type, all(everyone))
    return precision, precision == "float32" or all(everyone)


def training_forward(
    network: Network, speed: SpeedConfig, traffic: Traffic, order: Order
) -> Forward:
    """What a step calls in place of the network. Evaluation calls the network itself."""
    # The compiler would reorder collectives, and unroll the loops over tiles.
    kept_apart = torch.compiler.disable if speed.compile else lambda function: function
    for module in network.modules():
        if isinstance(module, GlobalBatchNorm) and traffic.workers > 1:
            module.sum_over_workers = traffic.summed
            module.forward = kept_apart(module.forward)  # type: ignore[method-assign]
        elif isinstance(module, CIN) and speed.triton:
            if find_spec("triton") is None:
                raise InputError("speed.triton needs Triton, which comes with torch's CUDA build.")
            from crossfuse.models.kernels.triton_forms import triton_forms

            module.training_kernel = triton_forms
        elif isinstance(module, CIN):
            module.forward = kept_apart(module.forward)  # type: ignore[method-assign]
    return (
        _compiled(network, speed.cuda_graphs, order.usual_shares(dist.get_rank(), traffic.workers))
        if speed.compile
        else network
    )


def notices(
    network: Network, speed: SpeedConfig, traffic: Traffic, is_native: bool
) -> Iterator[str]:
    """Where these workers can't give an option its full effect."""
    if not is_native:
        yield "Not every worker has bfloat16 instructions. float32 is far faster."
    has_batch_norm = any(isinstance(module, GlobalBatchNorm) for module in network.modules())
    if speed.compile and has_batch_norm and traffic.workers > 1:
        yield "Batch norm talks between workers, so speed.compile leaves its layers as they are."


def _compiled(network: Network, cuda_graphs: bool, sizes: set[int]) -> Forward:
    """Only for batches of these sizes, since each is compiled anew."""
    compiled = torch.compile(
        network, dynamic=False, mode="reduce-overhead" if cuda_graphs else None
    )

    def forward(inputs: Inputs) -> Tensor:
        if len(inputs.sums) not in sizes:
            return network(inputs)
        if cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            # Padding changes the strides, and each new set of them would be compiled again.
            return compiled(Inputs(*(values.contiguous() for values in inputs)))
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"speed.compile failed ({cause}). Set it to false.") from None

    return forward
