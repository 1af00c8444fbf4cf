"""When and how the workers save together, and which checkpoint they resume from."""

import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, WEIGHTS, Block
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.storage.checksummed import DamagedError
from crossfuse.pipeline.system.hardware import gathered
from crossfuse.pipeline.system.heartbeat import ACTIVITY
from crossfuse.pipeline.system.memory import host_memory
from crossfuse.pipeline.system.process import COLLECTIVE_TIMEOUT
from crossfuse.pipeline.train.checkpoint.files import (
    OPTIMIZER_FILE,
    Checkpoint,
    Manifest,
    StoredFile,
)
from crossfuse.pipeline.train.checkpoint.pretrained_load import load_pretrained
from crossfuse.pipeline.train.checkpoint.state import TrainingState
from crossfuse.pipeline.train.checkpoint.warm_start_load import load_warm_start
from crossfuse.pipeline.train.events import Event, Incident, Saved
from crossfuse.pipeline.train.learner import Learner, on_host
from crossfuse.pipeline.train.training_setup import TrainingSetup

# Saving in the background copies the state first. The copies may take this share of free memory.
SNAPSHOT_SHARE = 0.25
# A CPU worker's copy doubles its memory, which was planned for the tables alone.
CPU_SNAPSHOT_BYTES = 1 << 30

Value = TypeVar("Value")


class Checkpointer:
    """Saves and loads checkpoints. Every worker must make the same calls, in the same order."""

    def __init__(
        self, setup: TrainingSetup, learner: Learner, report: Callable[[Event], None]
    ) -> None:
        self._setup = setup
        self._config = setup.config.checkpoint
        self._folder = setup.folder.checkpoints
        self._learner = learner
        self._report = report
        self._rank = dist.get_rank()
        # A group of its own, since saving talks while training does.
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._kept: list[list[str]] = []
        # An earlier attempt may have left half a checkpoint at the same step.
        self._attempt = self._together(lambda: uuid.uuid4().hex[:8])[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False)
        if self._saving is None or self._saving.done():
            dist.destroy_process_group(self._group)

    def resume(self) -> TrainingState:
        """Loads the latest whole checkpoint or, without one, sets the first weights."""
        for name in self._together(lambda: self._committed() if self._rank == 0 else [])[0]:
            try:
                manifest, towers, optimizer = self._load(name)
            except DamagedError as error:
                self._report(Incident(f"Skipped the damaged checkpoint {name}: {error}."))
                continue
            self._learner.load_tower_state(towers, optimizer)
            self._learner.tables.rewritten()
            self._kept = manifest.kept
            return manifest.state
        self._learner.tables.initialise()
        if any(feature.pretrained for feature in (self._setup.config.features or {}).values()):
            blocks, spec = self._learner.tables.blocks(), ModelSpec.read(self._setup.folder.spec)
            self._together(lambda: load_pretrained(blocks, self._setup.config, spec))
            self._learner.tables.rewritten()
        if (start := self._setup.warm_start) is not None:
            self._together(lambda: load_warm_start(self._learner, start, self._setup.folder.spec))
        return TrainingState()

    def is_numbered(self, step: int) -> bool:
        return self._config.every_steps is not None and step % self._config.every_steps == 0

    def is_due(self, step: int) -> bool:
        """Whether to save at this step. It also raises a failed background save's error."""
        if self._saving is not None and self._saving.done():
            self._saving.result()
        is_late = time.monotonic() - self._saved_at >= 60 * self._config.every_minutes
        # The workers' clocks differ, so the first one's decides.
        decision = torch.tensor(int(is_late or ACTIVITY.must_save), device=self._learner.device)
        dist.broadcast(decision, 0)
        return self.is_numbered(step) or bool(decision)

    def save(self, state: TrainingState, is_best: bool = False) -> None:
        began = time.perf_counter()
        self._wait()
        name = f"step-{state.step:010}-{self._attempt}"
        if is_best:
            state.former_best_checkpoint, state.best_checkpoint = state.best_checkpoint, name
        blocks = self._learner.tables.blocks(copies=self._rank == 0)
        dense: dict[str, Mapping[str, Tensor]] = {}
        if self._rank == 0:
            dense[TOWERS_FILE], dense[OPTIMIZER_FILE] = self._learner.tower_state()
        frozen = replace(state, standing=replace(state.standing), history=list(state.history))
        in_background = self._has_room_to_copy(blocks)
        blocks = on_host(blocks) if in_background else blocks
        self._saving = self._thread.submit(self._write, name, frozen, blocks, dense)
        if not in_background:
            self._wait()
        self._saved_at = time.monotonic()
        state.checkpoint_seconds += time.perf_counter() - began

    def restore_best(self, state: TrainingState) -> None:
        """Waits for the last save, and takes back the best validation's weights."""
        began = time.perf_counter()
        self._wait()
        state.checkpoint_seconds += time.perf_counter() - began
        if str(state.best_checkpoint).startswith(f"step-{state.step:010}"):
            self._learner.load_tower_state(self._learner.tower_state()[0], {})
            return
        best = Checkpoint(self._folder / str(state.best_checkpoint))
        manifest, blocks = best.manifest(), self._learner.tables.blocks()
        best.fill(manifest, {block: v for block, v in blocks.items() if block.state == WEIGHTS})
        self._learner.tables.rewritten()
        self._learner.load_tower_state(best.read_tensors(manifest, TOWERS_FILE), {})

    def _committed(self) -> list[str]:
        names = reversed(self._names())
        return [name for name in names if Checkpoint(self._folder / name).is_committed()]

    def _names(self) -> list[str]:
        return [name for name in self._folder.names() if name.startswith("step-")]

    def _load(self, name: str) -> tuple[Manifest, dict[str, Tensor], dict[str, Tensor]]:
        """Fills the tables, and gives the rest once every worker has found its files whole."""
        checkpoint, loaded = Checkpoint(self._folder / name), []

        def load_own_part() -> None:
            manifest = checkpoint.manifest()
            if manifest.identity != self._setup.identity:
                raise InputError(
                    f"{checkpoint.folder} was saved from other data or another model. Remove it."
                )
            checkpoint.fill(manifest, self._learner.tables.blocks())
            dense = [checkpoint.read_tensors(manifest, f) for f in (TOWERS_FILE, OPTIMIZER_FILE)]
            loaded.append((manifest, dense[0], dense[1]))
            if manifest.state.best_checkpoint not in (None, name):
                # The run may end with that epoch's weights, so they must be whole too.
                best = Checkpoint(self._folder / str(manifest.state.best_checkpoint))
                files = [file for file in best.manifest().files if file.is_in_model]
                for file in files[self._rank :: dist.get_world_size()]:
                    best.read(file)

        self._together(load_own_part)
        return loaded[0]

    def _has_room_to_copy(self, blocks: Mapping[Block, Tensor]) -> bool:
        if self._config.background is not None:
            return self._config.background
        hardware = self._learner.hardware
        neighbours = -(-hardware.workers // hardware.hosts)
        size = sum(values.nbytes for values in blocks.values())
        if hardware.device == "cpu" and size > CPU_SNAPSHOT_BYTES:
            return False
        return size * neighbours <= SNAPSHOT_SHARE * host_memory()[1]

    def _write(
        self,
        name: str,
        state: TrainingState,
        blocks: Mapping[Block, Tensor],
        dense: Mapping[str, Mapping[str, Tensor]],
    ) -> None:
        checkpoint = Checkpoint(self._folder / name)

        def write_own_files() -> list[StoredFile]:
            files = [checkpoint.write_tensors(*file) for file in dense.items()]
            return files + checkpoint.write_blocks(self._rank, blocks)

        def commit() -> None:
            if self._rank == 0:
                self._setup.folder.check_owner()
                checkpoint.commit(Manifest(self._setup.identity, state, files, kept))

        # If the best epoch's weights are damaged, the former best's is the last that can resume.
        needed = filter(None, [name, state.best_checkpoint, state.former_best_checkpoint])
        kept = [*self._kept, list(needed)][-self._config.keep :]
        try:
            files = [file for own in self._together(write_own_files) for file in own]
            self._together(commit)
        except RunError:
            # If the disk is full, this gives the space back.
            if self._rank == 0:
                with suppress(RunError, OSError):
                    checkpoint.remove()
            raise
        self._kept = kept
        self._together(self._prune)
        self._report(Saved(state.step))

    def _prune(self) -> None:
        if self._rank == 0:
            needed = {name for names in self._kept for name in names}
            for name in set(self._names()) - needed:
                Checkpoint(self._folder / name).remove()

    def _wait(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def _together(self, work: Callable[[], Value]) -> list[Value]:
        """Runs `work` on every worker, and gives all results. If one fails, all raise its error."""
        try:
            own: Any = work()
        except (InputError, RunError, DamagedError, OSError) as error:
            own = error
        everyone = gathered(own, self._group)
        for result in everyone:
            if isinstance(result, Exception):
                raise result
        return everyone
