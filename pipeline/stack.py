"""Whether the installed torch, TorchRec and FBGEMM work together, judged without importing them."""

import ctypes
import json
import re
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

# torch 2.11 goes with TorchRec and FBGEMM 1.6, and the three advance together.
OLDEST_TORCH_MINOR = 11
MINOR_GAP = 5


@dataclass(frozen=True)
class Stack:
    torch: str
    torch_has_cuda: bool
    torchrec: str | None
    fbgemm: str | None
    fbgemm_has_cuda: bool
    has_nvidia_driver: bool

    def problems(self, use_gpu: bool) -> list[str]:
        """Each names the command that fixes it."""
        if _release(self.torch) < (2, OLDEST_TORCH_MINOR):
            return [f"torch {self.torch} is too old. Fix: pip install 'torch==2.13.*'"]
        wanted = 1, _release(self.torch)[1] - MINOR_GAP
        series = "{}.{}".format(*wanted)
        can_use_cuda = self.torch_has_cuda and self.has_nvidia_driver
        build = "fbgemm-gpu" if can_use_cuda else "fbgemm-gpu-cpu"
        # Both builds fill one folder, so removing only one would break the other.
        fix_fbgemm = (
            "Fix: pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && "
            f"pip install --no-deps '{build}=={series}.*'"
        )
        needs = f"torch {self.torch} needs {{}} {series}, and {{}} is installed."

        problems = []
        if self.torchrec is None or _release(self.torchrec) != wanted:
            fix = f"Fix: pip install --no-deps 'torchrec=={series}.*'"
            problems.append(f"{needs.format('TorchRec', self.torchrec or 'none')} {fix}")
        if self.fbgemm is None or _release(self.fbgemm) != wanted:
            problems.append(f"{needs.format('FBGEMM', self.fbgemm or 'none')} {fix_fbgemm}")
        elif self.fbgemm_has_cuda and not can_use_cuda:
            lacks = "an NVIDIA driver" if self.torch_has_cuda else "a CUDA build of torch"
            problems.append(f"FBGEMM's CUDA build can't load without {lacks}. {fix_fbgemm}")
        elif use_gpu and not self.fbgemm_has_cuda:
            problems.append(f"FBGEMM's CPU build can't train on a GPU. {fix_fbgemm}")
        return problems


def installed_stack() -> Stack:
    import torch

    fbgemm, fbgemm_has_cuda = _fbgemm_build()
    return Stack(
        str(torch.__version__),
        torch.version.cuda is not None,
        installed_version("torchrec"),
        fbgemm,
        fbgemm_has_cuda,
        _has_nvidia_driver(),
    )


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _fbgemm_build() -> tuple[str | None, bool]:
    """If both builds are installed, the folder holds the later one, and its own file says which."""
    spec = find_spec("fbgemm_gpu")
    path = (
        Path(spec.origin).parent / "docs/target.default.json.py" if spec and spec.origin else None
    )
    if path is None or not path.exists():
        return None, False
    stated = json.loads(path.read_bytes())
    return stated["version"], stated["variant"] != "cpu"


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _release(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])
