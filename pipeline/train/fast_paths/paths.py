"""The fast paths: those that the config settles, and those that must pass a check first."""

from importlib.util import find_spec

import torch
from torch import nn

from crossfuse.models.batch_norm import GlobalBatchNorm
from crossfuse.models.cin import CIN
from crossfuse.models.network import Network
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.system.hardware import gathered, multiplies_bfloat16

# Each is a value of `train.precision` or a key of `speed`.
Paths = frozenset[str]
PRECISIONS = "tf32", "bfloat16"
SWITCHES = "cuda_graphs", "overlap", "triton", "fused_cin", "compile"
NEED_A_COMPILER = "triton", "fused_cin", "compile"


def precision_of(paths: Paths) -> str:
    return next((name for name in reversed(PRECISIONS) if name in paths), "float32")


def everyone_has_bfloat16(device: torch.device) -> bool:
    return all(gathered(multiplies_bfloat16(device)))


def settled_paths(config: Config, device: torch.device, has_bfloat16: bool) -> Paths:
    """What the user switched on and, on a CPU, the defaults that need no check."""
    paths = {name for name in SWITCHES if getattr(config.speed, name)}
    paths |= {config.train.precision} & set(PRECISIONS)
    if device.type == "cpu" and config.speed.overlap is None:
        paths.add("overlap")
    if device.type == "cpu" and config.train.precision == "auto" and has_bfloat16:
        paths.add("bfloat16")
    return frozenset(paths)


def open_paths(config: Config, network: Network, device: torch.device, workers: int) -> list[str]:
    """The paths that are left to `auto` and suit this model and device, in the check's order."""
    has_cin = any(isinstance(part, CIN) and len(part.weights) > 1 for part in network.modules())
    can_take = {"fused_cin": has_cin}
    if device.type == "cuda":
        can_take = {
            "cuda_graphs": can_capture(network, workers),
            "overlap": True,
            "tf32": True,
            "bfloat16": multiplies_bfloat16(device),
            "triton": has_cin and find_spec("triton") is not None,
            "compile": not network.shape.sequences,
        }
    is_auto = {name: getattr(config.speed, name) is None for name in SWITCHES}
    is_auto |= dict.fromkeys(PRECISIONS, config.train.precision == "auto")
    return [name for name in can_take if can_take[name] and is_auto[name]]


def has_batch_norm(network: Network) -> bool:
    kinds = GlobalBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d
    return any(isinstance(module, kinds) for module in network.modules())


def can_capture(network: Network, workers: int) -> bool:
    """Whether a CUDA graph can hold the step: it needs fixed shapes and no collective."""
    return not network.shape.sequences and not (workers > 1 and has_batch_norm(network))
