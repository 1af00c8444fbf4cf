"""Settles the fast paths for all workers alike, and remembers the verdicts."""

import hashlib
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

import crossfuse
from crossfuse.models.catalog import code_to_ship
from crossfuse.models.kernels.fused import c_compiler
from crossfuse.models.network import Network
from crossfuse.pipeline.digest import digest
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.files import home
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.stack import installed_version
from crossfuse.pipeline.storage import Folder
from crossfuse.pipeline.train.events import Verdict
from crossfuse.pipeline.train.fast_paths.check import check
from crossfuse.pipeline.train.fast_paths.paths import (
    NEED_A_COMPILER,
    Paths,
    everyone_has_bfloat16,
    open_paths,
    settled_paths,
)
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.machine import device_name
from crossfuse.pipeline.train.sealed import DamagedError, read_sealed, write_sealed

KEPT_FILE, CACHE_FOLDER = "fast_paths.json", ".fast-paths"
# A worker with fewer rows to train than this would finish before a compiler had paid off.
WORTH_COMPILING_ROWS = {"cpu": 250_000, "cuda": 10_000_000}
# Storage only saves a check, so its failure must not end the job.
_STORAGE_ERRORS = DamagedError, InputError, RunError, OSError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Choice:
    paths: Paths
    verdicts: list[Verdict]

    def warnings(self) -> list[str]:
        """One for all of the paths that failed, or none."""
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
    verdicts: list[Verdict]


def choose_paths(job: Job, blueprint: Blueprint, device: torch.device) -> Choice:
    """Every worker calls this, and before the tables take their memory."""
    settled = settled_paths(job.config, device, everyone_has_bfloat16(device))
    network = Network(blueprint.shape, blueprint.options)
    still_open = open_paths(job.config, network, device, dist.get_world_size())
    machines = _gathered(_machine_key(device))
    kinds, is_first = sorted(set(machines)), dist.get_rank() == 0

    verdicts = _gathered(_kept_verdicts(job, kinds) if is_first else None)[0]
    if job.skips_checked_paths:
        reason = "the workers kept failing"
        verdicts = [Verdict(v.path, "failed", reason) if v.is_used else v for v in verdicts or []]
    elif verdicts is None:
        checks_for_its_kind = machines.index(machines[dist.get_rank()]) == dist.get_rank()
        wanted = still_open if checks_for_its_kind else []
        found = _gathered(_own_verdicts(job, blueprint, device, settled, wanted))
        # One kind of worker that drops a path drops it for all.
        ranked = sorted((v for own in found for v in own), key=lambda v: not v.is_used)
        verdicts = list({verdict.path: verdict for verdict in ranked}.values())
    if is_first and not job.skips_checked_paths:
        with suppress(*_STORAGE_ERRORS):
            write_sealed(job.folder.root, KEPT_FILE, _Stored(kinds, verdicts))
    verdicts = [verdict for verdict in verdicts if verdict.path in still_open]
    return Choice(settled | {verdict.path for verdict in verdicts if verdict.is_used}, verdicts)


def _kept_verdicts(job: Job, machines: list[str]) -> list[Verdict] | None:
    """None if this run has not yet met such workers."""
    with suppress(*_STORAGE_ERRORS):
        if KEPT_FILE not in job.folder.root.names():
            # A run that began before there was a check goes on as it began.
            return [] if job.folder.checkpoints.names() else None
        kept = read_sealed(job.folder.root, KEPT_FILE, _Stored)
        return kept.verdicts if set(machines) <= set(kept.machines) else None
    return None


def _own_verdicts(
    job: Job, blueprint: Blueprint, device: torch.device, settled: Paths, wanted: list[str]
) -> list[Verdict]:
    train, workers = job.config.train, dist.get_world_size()
    fewest_epochs = train.epochs or min(train.patience + 1, train.max_epochs)
    ruled_out, compiled = [], [path for path in wanted if path in NEED_A_COMPILER]
    if job.train.rows * fewest_epochs / workers < WORTH_COMPILING_ROWS[device.type]:
        ruled_out = [
            Verdict(path, "skipped", "the job is too short to compile") for path in compiled
        ]
    elif c_compiler() is None:
        ruled_out = [Verdict(path, "skipped", "there is no C compiler") for path in compiled]
    if not (wanted := [path for path in wanted if not (ruled_out and path in compiled)]):
        return ruled_out

    alone = replace(job, batch_size=-(-min(job.batch_size, job.train.rows) // workers))
    model = repr(blueprint.options), repr(blueprint.shape), train.optimizer, train.table_optimizer
    sizes = alone.batch_size, torch.get_num_threads(), workers > 1
    machine = _machine_key(device)
    name = digest([machine, _code_digest(job), model, sizes, sorted(settled), wanted]) + ".json"
    cache = Folder(job.config.checkpoint.path or str(home() / "runs")) / CACHE_FOLDER
    with suppress(*_STORAGE_ERRORS):
        return read_sealed(cache, name, _Stored).verdicts + ruled_out
    verdicts = check(alone, device, settled, wanted, workers)
    # A crash may have had a passing cause, such as another job's memory.
    if all(verdict.outcome != "failed" for verdict in verdicts):
        with suppress(*_STORAGE_ERRORS):
            write_sealed(cache, name, _Stored([machine], verdicts))
    return verdicts + ruled_out


def _machine_key(device: torch.device) -> str:
    versions = [installed_version(package) for package in ("torchrec", "triton")]
    versions += [str(torch.__version__), crossfuse.__version__, platform.python_version()]
    return digest([device_name(device), versions, c_compiler()])


def _code_digest(job: Job) -> str:
    """Our code or the user's model may change under an unchanged version."""
    files = list(map(Path, code_to_ship([job.config.model.type])))
    for root in list(files):
        walked = os.walk(root, followlinks=True)
        files += sorted(Path(folder, name) for folder, _, names in walked for name in names)
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _gathered(own: Value) -> list[Value]:
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone
