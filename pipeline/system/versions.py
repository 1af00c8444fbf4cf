"""Whether the installed torch, TorchRec and FBGEMM work together, judged without importing them."""

import ctypes
import json
import re
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from crossfuse.pipeline.system.cuda_kernels import Target, kernel_targets

# torch 2.11 goes with TorchRec and FBGEMM 1.6, and the three advance together.
OLDEST_TORCH_MINOR = 11
MINOR_GAP = 5


@dataclass(frozen=True)
class Versions:
    """`cards` has each card's name and compute capability, such as 90."""

    torch: str
    torch_has_cuda: bool
    torchrec: str | None
    fbgemm: str | None
    fbgemm_has_cuda: bool
    has_nvidia_driver: bool
    cards: tuple[tuple[str, int], ...] = ()
    fbgemm_targets: frozenset[Target] = frozenset()

    @property
    def lacks_only_a_driver(self) -> bool:
        """CUDA builds without a driver, as on a head node with the GPU workers' image."""
        return self.torch_has_cuda and self.fbgemm_has_cuda and not self.has_nvidia_driver

    def problems(self, use_gpu: bool) -> list[str]:
        """Each mismatch, as a message with the command that fixes it."""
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
        elif self.lacks_only_a_driver:
            problems.append(
                "FBGEMM's CUDA build can't load without an NVIDIA driver. On the head of a GPU "
                "cluster, keep it and set RAY_ADDRESS. To train on this machine's CPUs: "
                + fix_fbgemm.removeprefix("Fix: ")
            )
        elif self.fbgemm_has_cuda and not self.torch_has_cuda:
            problems.append(f"FBGEMM's CUDA build can't load with torch's CPU build. {fix_fbgemm}")
        elif use_gpu and not self.fbgemm_has_cuda:
            problems.append(f"FBGEMM's CPU build can't train on a GPU. {fix_fbgemm}")
        elif use_gpu and self.fbgemm_targets:
            problems += [
                f"FBGEMM has no kernels for the {name} (sm_{capability}), only for "
                f"{', '.join(map(str, sorted(self.fbgemm_targets)))}. Fix: use other cards, set "
                "cluster.device=cpu, or build FBGEMM from source for this card."
                for name, capability in sorted(set(self.cards))
                if not any(target.runs_on(capability) for target in self.fbgemm_targets)
            ]
        return problems


def installed_versions() -> Versions:
    import torch

    spec = find_spec("fbgemm_gpu")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    fbgemm, fbgemm_has_cuda = _fbgemm_build(folder)
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    # The smallest of its libraries that has kernels. All are built for the same cards.
    libraries = folder.glob("*async_cumsum.so") if folder and cards else ()
    return Versions(
        str(torch.__version__),
        torch.version.cuda is not None,
        installed_version("torchrec"),
        fbgemm,
        fbgemm_has_cuda,
        _has_nvidia_driver(),
        tuple((card.name, 10 * card.major + card.minor) for card in cards),
        frozenset(target for library in libraries for target in kernel_targets(library)),
    )


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _fbgemm_build(folder: Path | None) -> tuple[str | None, bool]:
    """FBGEMM's version, and whether it has CUDA. Both builds share a folder, so a file says."""
    if folder is None or not (path := folder / "docs/target.default.json.py").exists():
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
