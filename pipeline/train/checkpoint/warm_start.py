"""An earlier model that a run starts from, in storage that every worker can read."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from crossfuse.models.field_axes import empty_network
from crossfuse.models.options import effective_keys
from crossfuse.pipeline.config.defaults import ADDED_KEYS
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.growth import has_same_fields
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.serve.blocks import TABLE_FILES, TOWERS_FILE
from crossfuse.pipeline.serve.model_spec import ENCODERS_FILE, MANIFEST, ModelSpec
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.checksummed import DamagedError, map_checked
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.train.checkpoint.files import Checkpoint, Manifest, StoredFile
from crossfuse.pipeline.train.checkpoint.state import TrainingState


class DamagedStartError(RunError):
    """The files that a warm start needs are not whole."""


@dataclass(frozen=True)
class WarmStart:
    """`checksums` are of the spec's files. `table_steps` is 0 if the tables' optimizer restarts."""

    spec: Folder
    checksums: dict[str, int]
    checkpoint: Checkpoint
    table_steps: int = 0
    has_tower_state: bool = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (DamagedError, FileNotFoundError, SafetensorError) as error:
            raise DamagedStartError(f"The model to start from is damaged: {error}.") from None

    def read_spec(self) -> ModelSpec:
        with self.reading():
            for name, crc32 in self.checksums.items():
                map_checked(self.spec, name, crc32)
            return ModelSpec.read(self.spec)


def obstacle_to_warm_start(earlier: Predictor, config: Config, target: Target) -> str | None:
    """Says why a run with this config can't start from that model, if it can't."""
    before, now = map(effective_keys, (earlier.spec.options, config.model))
    # A user's own model carries the options of its release, which may lack newer keys.
    before = ADDED_KEYS | before
    changed = [key for key in now if before.get(key) != now[key] and key != "dropout"]
    if changed:
        return f"model.{changed[0]} has changed"
    outputs = [([(e.task, e.loss) for e in t.each], t.conditions) for t in (earlier.target, target)]
    if outputs[0] != outputs[1]:
        return "the labels' number, tasks, losses or `given` have changed"
    new = empty_network(earlier.network.shape, config.model).state_dict()
    if earlier.stored_shapes != {name: weights.shape for name, weights in new.items()}:
        return "the model's code has changed"
    fields, _ = config.input_fields()
    if not config.model.can_change_fields() and not has_same_fields(earlier.encoders, fields):
        return f"the features have changed, and {config.model.type} can't follow that"
    return None


def staged_model(folder: Folder) -> WarmStart | None:
    """What `stage_model` has left in `folder`, if it finished."""
    if not Checkpoint(folder).is_committed():
        return None
    checksums = {name: zlib.crc32(folder.map(name)) for name in (ENCODERS_FILE, MANIFEST)}
    return WarmStart(folder, checksums, Checkpoint(folder))


def stage_model(model: Path, folder: Folder) -> WarmStart:
    """Copies an exported model into `folder`, as a checkpoint without an optimizer's state."""

    def copy(path: Path) -> int:
        folder.write(path.name, contents := Folder(str(model.absolute())).map(path.name))
        return zlib.crc32(contents)

    files = [StoredFile(TOWERS_FILE, copy(model / TOWERS_FILE), {})]
    for path in sorted(model.glob(f"{TABLE_FILES}*.safetensors")):
        with safe_open(path, "numpy") as stored:
            shapes = {key: tuple(stored.get_slice(key).get_shape()) for key in stored.keys()}  # noqa: SIM118
        files.append(StoredFile(path.name, copy(path), shapes))
    checksums = {name: copy(model / name) for name in (ENCODERS_FILE, MANIFEST)}
    Checkpoint(folder).commit(Manifest("", TrainingState(), files, []))
    return WarmStart(folder, checksums, Checkpoint(folder))
