"""What each Ray Train worker runs.

Ray's controller loads this module too, and needs no torch. The driver may be on a head node that
can't load TorchRec at all. So both are imported only once a worker is running.
"""

import pickle
from typing import Any

import ray.train

from crossfuse.pipeline.train.process import stop_preempting


def work(arguments: dict[str, Any]) -> None:
    import torch
    from ray.train.torch import get_device

    from crossfuse.pipeline.train.loop import run_training

    torch.set_num_threads(arguments["threads"])
    device = get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        stop_preempting()
    is_first = ray.train.get_context().get_world_rank() == 0
    report = arguments["mailbox"].post if is_first else lambda event: None
    run_training(pickle.loads(arguments["job"]), device, report)
