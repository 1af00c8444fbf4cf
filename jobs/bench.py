"""`crossfuse bench`"""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from crossfuse.pipeline.bench.race import Contender, Laps, race
from crossfuse.pipeline.bench.setting import FUXICTR_MODELS, Setting
from crossfuse.pipeline.bench.suites import SUITES, races_of
from crossfuse.pipeline.bench.workload import write_workload
from crossfuse.pipeline.errors import InputError, did_you_mean

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measurement:
    """`spread` is the laps' range over their median. `speedup` is crossfuse's rate over this one's.

    `floor_share` is the share of its time that its matrix products need at the machine's rate.
    """

    work: str
    contender: str
    rows_per_second: float
    spread: float
    speedup: float
    peak_memory_mb: float
    floor_share: float | None


@dataclass(frozen=True)
class BenchResult:
    device: str
    threads: int
    batch_size: int
    gflops: float
    measurements: list[Measurement]


def bench(
    suites: Sequence[str] = (),
    *,
    repeats: int = 3,
    batch_size: int = 4096,
    device: str = "auto",
    peers: str | Path | None = None,
    fuxictr: str | Path | None = None,
) -> BenchResult:
    """Measures this machine on made-up clicks, in every suite unless some are named.

    `peers` is the Python of an environment with DeepCTR-Torch and, if `fuxictr` names that
    project's checkout, FuxiCTR.
    """
    for suite in set(suites) - set(SUITES):
        hint = did_you_mean(suite, SUITES) or f" Choose from {', '.join(SUITES)}."
        raise InputError(f"There is no suite called {suite!r}.{hint}")
    if min(repeats, batch_size) < 1:
        raise InputError("--repeats and --batch-size must be at least 1.")
    python, checkout = _find_peers(peers, fuxictr)
    with tempfile.TemporaryDirectory(prefix="crossfuse-bench-") as folder:
        setting = Setting(folder, batch_size, _device(device), torch.get_num_threads(), checkout)
        write_workload(setting)
        log.info("The machine's rate")
        (products,) = race(
            [Contender("matrix products", "plain", "matrix_product")], setting, repeats
        )
        flops, measurements = max(products.rates) * products.operations_per_row, []
        for suite in dict.fromkeys(suites or SUITES):
            for work, contenders in races_of(suite, python, checkout is not None).items():
                log.info(work)
                results = race(contenders, setting, repeats)
                measurements += [
                    _measured(work, contender.name, laps, results[0], flops)
                    for contender, laps in zip(contenders, results, strict=True)
                ]
    return BenchResult(setting.device, setting.threads, batch_size, flops / 1e9, measurements)


def _measured(work: str, name: str, laps: Laps, ours: Laps, flops: float) -> Measurement:
    rate = median(laps.rates)
    spread, speedup = (max(laps.rates) - min(laps.rates)) / rate, median(ours.rates) / rate
    floor_share = rate * laps.operations_per_row / flops or None
    return Measurement(work, name, rate, spread, speedup, laps.peak_bytes / 1e6, floor_share)


def _device(wanted: str) -> str:
    found = ["cuda"] * torch.cuda.is_available() + ["cpu"]
    if wanted not in ("auto", *found):
        raise InputError(f"--device is {wanted!r}, and this machine has {' and '.join(found)}.")
    return found[0] if wanted == "auto" else wanted


def _find_peers(
    peers: str | Path | None, fuxictr: str | Path | None
) -> tuple[str | None, str | None]:
    python = shutil.which(peers) if peers else None
    if python is None and (peers or fuxictr):
        raise InputError("--peers must be the Python of the peers' environment: ENV/bin/python.")
    for source in FUXICTR_MODELS.values():
        if fuxictr and not Path(fuxictr, source).is_file():
            raise InputError(f"{fuxictr} has no {source}. Give --fuxictr a checkout of FuxiCTR.")
    # Not resolved: an environment's Python is a link to one outside it.
    return python and str(Path(python).absolute()), str(
        Path(fuxictr).absolute()
    ) if fuxictr else None
