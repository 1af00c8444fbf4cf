"""A contender's process: it runs a lap for each line that it reads, and answers in JSON.

Peers run this too, in an environment that has torch and none of our other requirements.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from crossfuse.pipeline.bench.setting import Setting

LAP_SECONDS = 2.0
# One compiles, one records the CUDA graphs, and one replays them.
COMPILING_RUNS = 3


@dataclass(frozen=True)
class Work:
    """`run` handles some rows, and says how many. `clock` is what it is timed by.

    Work that is not `counted` gets neither a warm-up nor a floor. `peak_bytes` is for work that
    another process does.
    """

    run: Callable[[], int]
    clock: Callable[[], float] = time.perf_counter
    counted: bool = True
    is_compiled: bool = False
    peak_bytes: Callable[[], int] | None = None


def main() -> None:
    # Whatever a library prints goes to the log, and not into the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module, function, arguments, fields = json.loads(sys.argv[1])
    setting = Setting(**fields)
    torch.set_num_threads(setting.threads)
    torch.manual_seed(0)
    work = getattr(import_module(f"{__package__}.{module}"), function)(setting, *arguments)
    print(json.dumps(_warm_up(work, setting.device) if work.counted else 0), file=answers)
    for _ in sys.stdin:
        print(json.dumps(_lap(work, setting.device)), file=answers)


def _warm_up(work: Work, device: str) -> float:
    """Gives the matrix products' operations for each row."""

    def in_place_product(_: Any, left: torch.Size, right: torch.Size, **__: Any) -> int:
        return 2 * left.numel() * right[1]

    counted = {torch.ops.aten.addmm_: in_place_product}
    # torch.compile would give up for good on code that it first met under a counter.
    with (
        torch.compiler.set_stance("force_eager") if work.is_compiled else nullcontext(),
        FlopCounterMode(display=False, custom_mapping=counted) as counter,
    ):
        rows = work.run()
    for _ in range(COMPILING_RUNS if work.is_compiled or device == "cuda" else 0):
        work.run()
    return counter.get_total_flops() / rows


def _lap(work: Work, device: str) -> tuple[float, int]:
    """Rows a second, and the most bytes in use."""
    rows, start = 0, work.clock()
    while work.clock() - start < LAP_SECONDS:
        rows += work.run()
    if device == "cuda":
        torch.cuda.synchronize()
    rate = rows / (work.clock() - start)
    return rate, work.peak_bytes() if work.peak_bytes else _peak_bytes(device)


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    # Unlike getrusage's figure, this one doesn't start from the parent's.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main()
