"""Chooses the same fast paths for all workers, and stores the verdicts."""

import hashlib
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

import crossfuse
from crossfuse.models.catalog import code_to_ship
from crossfuse.models.kernels.fused import c_compiler
from crossfuse.models.network import Network
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.storage.checksummed import (
    DamagedError,
    digest,
    read_checksummed,
    write_checksummed,
)
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.system.hardware import device_name, gathered
from crossfuse.pipeline.system.versions import installed_version
from crossfuse.pipeline.train.events import PathVerdict
from crossfuse.pipeline.train.fast_paths.check import check
from crossfuse.pipeline.train.fast_paths.paths import (
    NEED_A_COMPILER,
    Paths,
    everyone_has_bfloat16,
    open_paths,
    settled_paths,
)
from crossfuse.pipeline.train.training_setup import TrainingSetup

KEPT_FILE, CACHE_FOLDER = "fast_paths.json", ".fast-paths"
# A worker with fewer rows to train than this would finish before a compiler had paid off.
WORTH_COMPILING_ROWS = {"cpu": 250_000, "cuda": 10_000_000}
# Storage only saves a check, so its failure must not end the job.
_STORAGE_ERRORS = DamagedError, InputError, RunError, OSError


@dataclass(frozen=True)
class ChosenPaths:
    paths: Paths
    verdicts: list[PathVerdict]

    def warnings(self) -> list[str]:
        """One warning for all of the paths that failed, or none."""
        reasons: dict[str, list[str]] = {}
        for verdict in self.verdicts:
            if verdict.outcome in ("wrong", "failed"):
                reasons.setdefault(verdict.reason, []).append(verdict.path)
        dropped = [f"{', '.join(paths)} ({reason})" for reason, paths in reasons.items()]
        return [f"Training goes on without {' and '.join(dropped)}."] if dropped else []


@dataclass(frozen=True)
class _Stored:
    """`machines` has a key for each kind of worker that the verdicts hold for."""

    machines: list[str]
    verdicts: list[PathVerdict]


def choose_paths(setup: TrainingSetup, spec: ModelSpec, device: torch.device) -> ChosenPaths:
    """Every worker must call this, before the tables take their memory."""
    settled = settled_paths(setup.config, device, everyone_has_bfloat16(device))
    network = Network(spec.shape, spec.options)
    still_open = open_paths(setup.config, network, device, dist.get_world_size())
    machines = gathered(_machine_key(device))
    kinds, is_first = sorted(set(machines)), dist.get_rank() == 0

    verdicts = gathered(_kept_verdicts(setup, kinds) if is_first else None)[0]
    if setup.skips_checked_paths:
        reason = "the workers kept failing"
        verdicts = [
            PathVerdict(v.path, "failed", reason) if v.is_used else v for v in verdicts or []
        ]
    elif verdicts is None:
        checks_for_its_kind = machines.index(machines[dist.get_rank()]) == dist.get_rank()
        wanted = still_open if checks_for_its_kind else []
        found = gathered(_own_verdicts(setup, spec, device, settled, wanted))
        # One kind of worker that drops a path drops it for all.
        ranked = sorted((v for own in found for v in own), key=lambda v: not v.is_used)
        verdicts = list({verdict.path: verdict for verdict in ranked}.values())
    if is_first and not setup.skips_checked_paths:
        with suppress(*_STORAGE_ERRORS):
            write_checksummed(setup.folder.root, KEPT_FILE, _Stored(kinds, verdicts))
    verdicts = [verdict for verdict in verdicts if verdict.path in still_open]
    return ChosenPaths(settled | {v.path for v in verdicts if v.is_used}, verdicts)


def _kept_verdicts(setup: TrainingSetup, machines: list[str]) -> list[PathVerdict] | None:
    """The run's stored verdicts, or None if it has none for these kinds of machine."""
    with suppress(*_STORAGE_ERRORS):
        if KEPT_FILE not in setup.folder.root.names():
            # A run that began before there was a check goes on as it began.
            return [] if setup.folder.checkpoints.names() else None
        kept = read_checksummed(setup.folder.root, KEPT_FILE, _Stored)
        return kept.verdicts if set(machines) <= set(kept.machines) else None
    return None


def _own_verdicts(
    setup: TrainingSetup, spec: ModelSpec, device: torch.device, settled: Paths, wanted: list[str]
) -> list[PathVerdict]:
    train, workers = setup.config.train, dist.get_world_size()
    fewest_epochs = train.epochs or min(train.patience + 1, train.max_epochs)
    ruled_out, compiled = [], [path for path in wanted if path in NEED_A_COMPILER]
    if setup.train.rows * fewest_epochs / workers < WORTH_COMPILING_ROWS[device.type]:
        ruled_out = [PathVerdict(p, "skipped", "the job is too short to compile") for p in compiled]
    elif c_compiler() is None:
        ruled_out = [PathVerdict(path, "skipped", "there is no C compiler") for path in compiled]
    if not (wanted := [path for path in wanted if not (ruled_out and path in compiled)]):
        return ruled_out

    alone = replace(setup, batch_size=-(-min(setup.batch_size, setup.train.rows) // workers))
    model = repr(spec.options), repr(spec.shape), train.optimizer, train.table_optimizer
    sizes = alone.batch_size, torch.get_num_threads(), workers > 1
    machine = _machine_key(device)
    name = digest([machine, _code_digest(setup), model, sizes, sorted(settled), wanted]) + ".json"
    cache = Folder(setup.config.checkpoint.path or str(home() / "runs")) / CACHE_FOLDER
    with suppress(*_STORAGE_ERRORS):
        return read_checksummed(cache, name, _Stored).verdicts + ruled_out
    verdicts = check(alone, device, settled, wanted, workers)
    # A crash may have had a passing cause, such as another job's memory.
    if all(verdict.outcome != "failed" for verdict in verdicts):
        with suppress(*_STORAGE_ERRORS):
            write_checksummed(cache, name, _Stored([machine], verdicts))
    return verdicts + ruled_out


def _machine_key(device: torch.device) -> str:
    versions = [installed_version(package) for package in ("torchrec", "triton")]
    versions += [str(torch.__version__), crossfuse.__version__, platform.python_version()]
    return digest([device_name(device), versions, c_compiler()])


def _code_digest(setup: TrainingSetup) -> str:
    """A hash of our code and the user's model, which may change under an unchanged version."""
    files = list(map(Path, code_to_ship([setup.config.model.type])))
    for root in list(files):
        walked = os.walk(root, followlinks=True)
        files += sorted(Path(folder, name) for folder, _, names in walked for name in names)
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(sources)).hexdigest()
