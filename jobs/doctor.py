"""`crossfuse doctor`"""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass, field, replace

import psutil
import torch

import crossfuse
from crossfuse.models.kernels.fused import c_compiler
from crossfuse.pipeline.system.versions import installed_version, installed_versions


@dataclass(frozen=True)
class Diagnosis:
    """This machine can train if `problems` is empty. Each problem names its fix.

    `notes` say what works, but with a limit.
    """

    versions: dict[str, str | None]
    devices: list[str]
    problems: list[str]
    notes: list[str] = field(default_factory=list)


def doctor() -> Diagnosis:
    """Reports versions and devices, and checks that TorchRec can load here."""
    installed = installed_versions()
    versions = {
        "crossfuse": crossfuse.__version__,
        "python": platform.python_version(),
        "torch": installed.torch,
        "torchrec": installed.torchrec,
        "fbgemm": installed.fbgemm
        and f"{installed.fbgemm} ({'CUDA' if installed.fbgemm_has_cuda else 'CPU'})",
        "ray": installed_version("ray"),
        "mlflow": installed_version("mlflow-skinny"),
        "pyarrow": installed_version("pyarrow"),
    }
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    memory = psutil.virtual_memory().total
    devices = [f"cpu: {len(os.sched_getaffinity(0))} cores, {memory / 2**30:.0f} GiB"]
    devices += [f"cuda:{n}: {g.name}, {g.total_memory / 2**30:.0f} GiB" for n, g in enumerate(gpus)]
    if installed.lacks_only_a_driver and os.environ.get("RAY_ADDRESS"):
        note = "Without an NVIDIA driver, this machine can only run jobs on the cluster's workers."
        on_workers = replace(installed, has_nvidia_driver=True)
        return Diagnosis(versions, devices, on_workers.problems(use_gpu=False), [note])
    lost = "the Triton kernels" if gpus else "the fused CIN"
    note = f"Without a C compiler, training lacks {lost} and torch.compile. Install gcc and g++."
    problems = installed.problems(use_gpu=bool(gpus)) or _import_problems()
    return Diagnosis(versions, devices, problems, [] if c_compiler() else [note])


def _import_problems() -> list[str]:
    # In a process of its own, since a mismatched native library can crash the one that loads it.
    command = [sys.executable, "-c", "import torchrec.distributed"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=False)
    if loaded.returncode == 0:
        return []
    cause = loaded.stderr.strip().rpartition("\n")[2] or f"exit status {loaded.returncode}"
    return [f"TorchRec can't be imported: {cause}. Fix: delete .venv, and run `make setup`."]
