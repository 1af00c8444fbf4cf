"""One stored checkpoint: small files that any worker can read, and a manifest that commits them.

torch's distributed checkpoints have no checksums, and can't move optimizer state between copied and
sharded tables. These files also serve as the model's own, so nothing is gathered to export it.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from crossfuse.pipeline.serve.blocks import TABLE_FILES, TOWERS_FILE, WEIGHTS, Block
from crossfuse.pipeline.storage import checksummed
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.system.heartbeat import ACTIVITY
from crossfuse.pipeline.train.checkpoint.state import TrainingState

MANIFEST = "checkpoint.json"
OPTIMIZER_FILE = "towers-optimizer.safetensors"
# Saving or loading takes a few times this much memory, whatever the tables' size.
FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class StoredFile:
    """A checkpoint's file. `shapes` has the rows and columns of each table block in it."""

    name: str
    crc32: int
    shapes: dict[str, tuple[int, int]]

    @property
    def is_in_model(self) -> bool:
        return self.name == TOWERS_FILE or self.name.startswith(TABLE_FILES)


@dataclass(frozen=True)
class Manifest:
    """Commits a checkpoint. `kept` lists those to keep, each with the others that it needs."""

    identity: str
    state: TrainingState
    files: list[StoredFile]
    kept: list[list[str]]


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder

    def is_committed(self) -> bool:
        return MANIFEST in self.folder.names()

    def manifest(self) -> Manifest:
        return checksummed.read_checksummed(self.folder, MANIFEST, Manifest)

    def commit(self, manifest: Manifest) -> None:
        checksummed.write_checksummed(self.folder, MANIFEST, manifest)

    def remove(self) -> None:
        """Deletes the manifest first, so that a crash leaves nothing that looks damaged."""
        self.folder.remove_file(MANIFEST)
        self.folder.remove()

    def write_tensors(self, name: str, tensors: Mapping[str, Tensor]) -> StoredFile:
        return StoredFile(name, self._write(name, tensors), {})

    def write_blocks(self, rank: int, blocks: Mapping[Block, Tensor]) -> list[StoredFile]:
        files = []
        weights = {block: values for block, values in blocks.items() if block.state == WEIGHTS}
        state = {block: values for block, values in blocks.items() if block not in weights}
        for prefix, chosen in ((TABLE_FILES, weights), ("optimizer-", state)):
            for number, tensors in enumerate(_into_files(chosen)):
                name = f"{prefix}{rank:05}-{number:05}.safetensors"
                shapes = {key: (len(values), values.shape[1]) for key, values in tensors.items()}
                files.append(StoredFile(name, self._write(name, tensors), shapes))
        return files

    def read(self, file: StoredFile) -> bytes:
        with ACTIVITY.task("loading a checkpoint"):
            return checksummed.read_checked(self.folder, file.name, file.crc32)

    def read_tensors(self, manifest: Manifest, name: str) -> dict[str, Tensor]:
        (file,) = (file for file in manifest.files if file.name == name)
        return safetensors.torch.load(self.read(file))

    def fill(self, manifest: Manifest, blocks: Mapping[Block, Tensor]) -> None:
        """Reads the files that overlap these blocks, whatever plan wrote them."""
        unfilled = sum(values.numel() for values in blocks.values())
        for file in manifest.files:
            overlaps = [
                (key, values, overlap)
                for key, shape in file.shapes.items()
                for block, values in blocks.items()
                if (overlap := _overlap(Block.from_key(key), shape, block, values.shape))
            ]
            saved = safetensors.torch.load(self.read(file)) if overlaps else {}
            for key, values, (source, target) in overlaps:
                unfilled -= values[target].copy_(saved[key][source]).numel()
        if unfilled:
            raise checksummed.DamagedError(f"{self.folder} doesn't cover the tables")

    def _write(self, name: str, tensors: Mapping[str, Tensor]) -> int:
        with ACTIVITY.task("saving a checkpoint"):
            # As arrays, because safetensors refuses torch tensors that are views of one buffer.
            arrays = {key: t.detach().cpu().contiguous().numpy() for key, t in tensors.items()}
            contents = safetensors.numpy.save(arrays)
            self.folder.write(name, contents)
            return zlib.crc32(contents)


def _into_files(blocks: Mapping[Block, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Cuts large blocks by rows, and puts small ones together."""
    file: dict[str, Tensor] = {}
    for block, values in blocks.items():
        rows = max(FILE_BYTES // values[0].nbytes, 1)
        for start in range(0, len(values), rows):
            piece = values[start : start + rows]
            if file and piece.nbytes + sum(t.nbytes for t in file.values()) > FILE_BYTES:
                yield file
                file = {}
            file[block._replace(first_row=block.first_row + start).key] = piece
    if file:
        yield file


Window = tuple[slice, ...]


def _overlap(
    saved: Block, saved_shape: tuple[int, ...], live: Block, live_shape: tuple[int, ...]
) -> tuple[Window, Window] | None:
    """The rectangle that both blocks hold, as an index into each."""
    if (saved.state, saved.table) != (live.state, live.table):
        return None
    source, target = [], []
    for saved_at, saved_size, live_at, live_size in zip(
        saved[2:], saved_shape, live[2:], live_shape, strict=True
    ):
        start, stop = max(saved_at, live_at), min(saved_at + saved_size, live_at + live_size)
        if start >= stop:
            return None
        source.append(slice(start - saved_at, stop - saved_at))
        target.append(slice(start - live_at, stop - live_at))
    return tuple(source), tuple(target)
