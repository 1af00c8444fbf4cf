"""Applies the fast paths to a network, from outside it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from crossfuse.models.batch_norm import GlobalBatchNorm
from crossfuse.models.cin import CIN
from crossfuse.models.inputs import Inputs
from crossfuse.models.kernels import fused
from crossfuse.models.network import Network
from crossfuse.pipeline.config.training import SpeedConfig
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.tables.collectives import Collectives
from crossfuse.pipeline.train.fast_paths.paths import (
    NEED_A_COMPILER,
    Paths,
    can_capture,
    has_batch_norm,
)

Forward = Callable[[Inputs], Tensor]


def prepare_gpu() -> None:
    # Convolutions would use TF32, and score unlike the exported model.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    # From 2.13, torch sends some small products to Triton, which fails without a C compiler.
    if native := getattr(torch.backends, "python_native", None):
        native.triton.enabled = False


@contextmanager
def allowing_tf32(is_allowed: bool) -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = is_allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def training_forward(
    network: Network,
    paths: Paths,
    speed: SpeedConfig,
    collectives: Collectives,
    sizes: Collection[int],
) -> Forward:
    """What a step calls in place of the network. Evaluation calls the network itself.

    Only batches of these `sizes` are compiled, since each is compiled anew.
    """
    for path in NEED_A_COMPILER:
        if getattr(speed, path) and fused.c_compiler() is None:
            raise InputError(f"speed.{path} needs a C compiler. Install gcc, or set it to auto.")
    network.trains_in_bfloat16 = "bfloat16" in paths
    # The compiler would reorder collectives, and unroll the loops over tiles.
    kept_apart = torch.compiler.disable if "compile" in paths else lambda function: function
    for module in network.modules():
        if isinstance(module, GlobalBatchNorm) and collectives.workers > 1:
            module.sum_over_workers = collectives.summed
            module.forward = kept_apart(module.forward)  # type: ignore[method-assign]
        elif isinstance(module, CIN):
            use_kernels(module, paths)
            if "triton" not in paths:
                module.forward = kept_apart(module.forward)  # type: ignore[method-assign]
    if speed.fused_cin:
        try:
            fused.library(torch.bfloat16 if "bfloat16" in paths else torch.float32)
        except OSError as error:
            raise InputError(f"speed.fused_cin failed ({error}). Set it to auto.") from None
    return _compiled(network, sizes, bool(speed.compile)) if "compile" in paths else network


def use_kernels(cin: CIN, paths: Paths) -> None:
    if "fused_cin" in paths:
        cin.training_kernel, cin.training_quartic = fused.fused_forms, fused.fused_quartic
    if "triton" in paths:
        if find_spec("triton") is None:
            raise InputError("speed.triton needs Triton, which comes with torch's CUDA build.")
        from crossfuse.models.kernels.triton_forms import triton_forms

        cin.training_kernel = triton_forms


def notices(network: Network, paths: Paths, workers: int, has_bfloat16: bool) -> Iterator[str]:
    """Warnings for the options that these workers can't give their full effect."""
    if "bfloat16" in paths and not has_bfloat16:
        yield "Not every worker has bfloat16 instructions. float32 is far faster."
    if "compile" in paths and has_batch_norm(network) and workers > 1:
        yield "Batch norm talks between workers, so speed.compile leaves its layers as they are."
    if "cuda_graphs" in paths and not can_capture(network, workers):
        yield "Batch norm talks between workers, so speed.cuda_graphs needs model.norm=layer."


def _compiled(network: Network, sizes: Collection[int], is_the_user_s: bool) -> Forward:
    compiled = torch.compile(network, dynamic=False)

    def forward(inputs: Inputs) -> Tensor:
        if len(inputs.sums) not in sizes:
            return network(inputs)
        try:
            # Padding changes the strides, and each new set of them would be compiled again.
            return compiled(Inputs(*(values.contiguous() for values in inputs)))
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not is_the_user_s:
                raise
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"speed.compile failed ({cause}). Set it to false.") from None

    return forward
