"""`crossfuse bench`"""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch

from crossfuse.pipeline.bench.ours import checked_paths
from crossfuse.pipeline.bench.setting import FUXICTR_MODELS, Setting
from crossfuse.pipeline.bench.suites import MODELS, SUITES, USUAL_SUITES, contests_of
from crossfuse.pipeline.bench.timing import Contender, Laps, time_in_turns
from crossfuse.pipeline.bench.workload import config_tree, write_workload
from crossfuse.pipeline.config.file import parse_config
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.tables.description import check_device_options
from crossfuse.pipeline.train.fast_paths.paths import SWITCHES, precision_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measurement:
    """`spread` is the laps' range over their median. `speedup` is the first one's rate over its.

    `floor_share` is the share of its time that its matrix products need at the machine's rate.
    """

    work: str
    contender: str
    rows_per_second: float
    spread: float | None
    speedup: float
    peak_memory_mb: float
    floor_share: float | None


@dataclass(frozen=True)
class BenchResult:
    """`fast_paths` has those that each of crossfuse's models took, and `precision` and `speed`
    what any of them took. `gflops` is the machine's rate in each contender's precision.
    """

    device: str
    threads: int
    batch_size: int
    precision: str
    speed: dict[str, Any]
    gflops: dict[str, float]
    measurements: list[Measurement]
    fast_paths: dict[str, list[str]] = field(default_factory=dict)


def bench(
    suites: Sequence[str] = (),
    overrides: Sequence[str] = (),
    *,
    repeats: int = 3,
    batch_size: int = 4096,
    device: str = "auto",
    peers: str | Path | None = None,
    fuxictr: str | Path | None = None,
) -> BenchResult:
    """Measures this machine on made-up clicks, in the usual suites unless some are named.

    `overrides` may set `train.precision` and the keys of `speed`, as `KEY=VALUE`.
    `peers` is the Python of an environment with DeepCTR-Torch and, if `fuxictr` names that
    project's checkout, FuxiCTR.
    """
    for suite in set(suites) - set(SUITES):
        hint = did_you_mean(suite, SUITES) or f" Choose from {', '.join(SUITES)}."
        raise InputError(f"There is no suite called {suite!r}.{hint}")
    if min(repeats, batch_size) < 1:
        raise InputError("--repeats and --batch-size must be at least 1.")
    python, checkout = _find_peers(peers, fuxictr)
    device = _device(device)
    has_two_workers = device == "cpu" or torch.cuda.device_count() > 1
    if "workers" in suites and not has_two_workers:
        raise InputError("The workers suite needs two GPUs, or --device cpu.")
    usual = [suite for suite in USUAL_SUITES if suite != "workers" or has_two_workers]
    precision, speed = _options(overrides, device)
    with tempfile.TemporaryDirectory(prefix="crossfuse-bench-") as folder:
        threads = torch.get_num_threads()
        setting = Setting(folder, batch_size, device, threads, checkout, precision, speed)
        write_workload(setting)
        suites = list(dict.fromkeys(suites or usual))
        for model in dict.fromkeys(model for suite in suites for model in MODELS[suite]):
            log.info(f"Fast paths for {model}")
            setting.fast_paths[model] = checked_paths(setting, model)
        ours = {model: precision_of(setting.paths(model)) for model in setting.fast_paths}
        theirs = "tf32" if device == "cuda" else "float32"
        log.info("The machine's rate")
        kinds = sorted({theirs, *ours.values()})
        flops = {kind: _machine_rate(setting, kind, repeats) for kind in kinds}
        measurements = []
        for suite in suites:
            for work, contenders in contests_of(suite, python, checkout is not None).items():
                log.info(work)
                results = time_in_turns(contenders, setting, repeats)
                for contender, laps in zip(contenders, results, strict=True):
                    rate = flops[ours.get(contender.model or "", theirs)]
                    measurements.append(_measured(work, contender.name, laps, results[0], rate))
                    log.info(f"  {contender.name}: {measurements[-1].rows_per_second:,.0f} rows/s")
    gflops = {kind: rate / 1e9 for kind, rate in flops.items()}
    taken = frozenset(path for paths in setting.fast_paths.values() for path in paths)
    speed |= {name: name in taken for name in SWITCHES}
    figures = gflops, measurements, setting.fast_paths
    return BenchResult(device, threads, batch_size, precision_of(taken), speed, *figures)


def _options(overrides: Sequence[str], device: str) -> tuple[str, dict[str, Any]]:
    for override in overrides:
        if not override.startswith(("train.precision=", "speed.")):
            raise InputError(f"{override}: bench takes only train.precision and the keys of speed.")
    tree = config_tree(Setting("", 1, device, 1, precision="auto"), "xdeepfm")
    config = parse_config(tree, overrides, "the benchmark's config")
    check_device_options(config, device == "cuda")
    return config.train.precision, config.speed.model_dump()


def _machine_rate(setting: Setting, precision: str, repeats: int) -> float:
    (laps,) = time_in_turns(
        [Contender("products", "plain", "matrix_product", (precision,))], setting, repeats
    )
    return max(laps.rates) * laps.operations_per_row


def _measured(work: str, name: str, laps: Laps, ours: Laps, flops: float) -> Measurement:
    rate = median(laps.rates)
    spread, speedup = (max(laps.rates) - min(laps.rates)) / rate, median(ours.rates) / rate
    floor_share = rate * laps.operations_per_row / flops or None
    megabytes = laps.peak_bytes / 1e6
    return Measurement(work, name, rate, spread or None, speedup, megabytes, floor_share)


def _device(wanted: str) -> str:
    found = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if wanted not in ("auto", *found):
        raise InputError(
            f"--device is {wanted!r}, and this machine has {', '.join(found)} or auto."
        )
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
    python = python and str(Path(python).absolute())
    return python, str(Path(fuxictr).absolute()) if fuxictr else None
