"""What a driver stores about its run, so that another driver can finish it."""

import json
import logging
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import ValidationError

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.storage.checksummed import (
    DamagedError,
    map_checked,
    read_checksummed,
    write_checksummed,
)
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.storage.locations import Folder, absolute
from crossfuse.pipeline.train.checkpoint.files import Checkpoint
from crossfuse.pipeline.train.checkpoint.run_folder import RunFolder
from crossfuse.pipeline.train.events import Outcome, Started
from crossfuse.pipeline.train.prepare import CheckedData
from crossfuse.pipeline.train.scaling import scaled_values, unset_keys, with_values
from crossfuse.pipeline.train.training_setup import TrainingSetup

RECORD_FILE = "run.json"
_SHAPING_SPLITS = ("train", "valid")
_FREE_KEYS = ("data.train", "data.valid", "data.test", "data.max_unusable")
RECENT_RUNS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NightlyRun:
    """Marks a run that `nightly` makes. Its best checkpoint is kept, for the next warm start."""

    date: str
    version_tags: dict[str, str]


@dataclass
class Record:
    """The contents of run.json, whose format fixes these names.

    `blueprint` has the checksums of the model spec's files. `is_kept` says that the run's files
    stay after the model is registered.
    """

    key: str
    config: dict[str, Any]
    fingerprints: dict[str, str]
    rows: dict[str, int]
    batch_size: int
    uses_mlflow_server: bool
    night: NightlyRun | None = None
    train_folders: list[str] = field(default_factory=list)
    blueprint: dict[str, int] = field(default_factory=dict)
    resumed_from: list[int] = field(default_factory=list)
    incidents: list[str] = field(default_factory=list)
    started: Started | None = None
    outcome: Outcome | None = None
    model_uri: str | None = None
    is_kept: bool = False
    # In a study: the id of that one's MLflow run, and this run's title.
    parent: tuple[str, str] | None = None
    # The keys that still wait for the workers to be known, and the values that those gave them.
    to_scale: list[str] = field(default_factory=list)
    scaled: dict[str, Any] = field(default_factory=dict)
    # The version that each lake table's location stood for.
    pins: dict[str, str] = field(default_factory=dict)
    # Once a bad value has stopped the run: each data set's row groups, and what a repair must keep.
    row_groups: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    awaited_layouts: dict[str, str] = field(default_factory=dict)
    folder_counts: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def scaled_config(self) -> dict[str, Any]:
        """The config with its scaled defaults filled in, which repeats this run on any workers."""
        tree = deepcopy(self.config)
        for dotted, value in self.scaled.items():
            section, key = dotted.split(".")
            tree[section][key] = value
        return tree


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    record: Record

    @classmethod
    def create(
        cls,
        data: CheckedData,
        uses_mlflow_server: bool,
        root: Folder | None = None,
        night: NightlyRun | None = None,
    ) -> "StoredRun":
        config, owner = data.config, uuid.uuid4().hex
        root = root or runs_folder(config) / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{owner[:8]}"
        trained = [*data.splits["train"].parts, *(data.last_pass.parts if data.last_pass else ())]
        record = Record(
            root.name,
            config.resolved(),
            data.fingerprints,
            data.rows,
            data.batch_size,
            uses_mlflow_server,
            night,
            sorted({part.file.path.rpartition("/")[0] for part in trained}),
            to_scale=unset_keys(config),
            pins=dict(data.pins),
            folder_counts={} if night else data.folder_counts,
        )
        run = cls(RunFolder(root, owner), record)
        try:
            run.folder.claim()
        except OutageError:
            raise
        except RunError as error:
            raise InputError(f"{error} Set another checkpoint.path.") from None
        run.save()
        return run

    @classmethod
    def open(cls, location: str) -> "StoredRun":
        root = Folder(absolute(location))
        try:
            record = read_checksummed(root, RECORD_FILE, Record)
            record.config.setdefault("defaults", 1)
            return cls(RunFolder(root, uuid.uuid4().hex), record)
        except (DamagedError, OSError) as error:
            raise InputError(f"{location} holds no run to resume: {error}.") from None

    def save(self) -> None:
        self.folder.check_owner()
        write_checksummed(self.folder.root, RECORD_FILE, self.record)

    def check_same_model(self, config: Config) -> None:
        # Parsed, so that keys which a later release has added take their defaults.
        before, now = map(shaping_keys, [Config.model_validate(self.record.config), config])
        if config.features is None:
            before = {key: value for key, value in before.items() if not key.startswith("features")}
        for key in ("data.positive", "data.task"):
            if now.get(key) is None:
                before.pop(key, None)
        for key in before | now:
            if now.get(key) not in (before.get(key), self.record.scaled.get(key, before.get(key))):
                raise InputError(
                    f"The run was started with {key}={json.dumps(before.get(key))}, and can't "
                    f"resume with {json.dumps(now.get(key))}. Put it back, or start a new run."
                )

    def adopt(self, data: CheckedData) -> None:
        """Records a resuming driver's config and data, which must be the run's but for a repair."""
        awaited = self.record.awaited_layouts
        for split in _SHAPING_SPLITS:
            if self.record.fingerprints.get(split) == data.fingerprints.get(split):
                continue
            if not awaited or awaited.get(split) != data.layouts.get(split):
                repair = " A repair must keep the files' names, rows, labels and weights."
                raise InputError(
                    f"data.{split} is not the data that the run was started with: files were "
                    "added, removed, renamed or rewritten. Point it at those, or start a new run."
                    + (repair if awaited else "")
                )
            log.warning(f"data.{split} was repaired. The run goes on with its new values.")
        self.record.awaited_layouts = {}
        self.record.config, self.record.fingerprints = data.config.resolved(), data.fingerprints
        self.record.rows = data.rows

    def await_repair(self, data: CheckedData) -> None:
        """Lets the next driver go on with rewritten files, after a value in one was refused."""
        self.record.awaited_layouts = data.layouts
        self.record.row_groups = {
            name: {file.path: [*file.stored_rows] for file in dataset.files}
            for name, dataset in data.datasets.items()
        }
        self.save()

    def scale_defaults(self, config: Config, workers: int, use_gpu: bool) -> None:
        """Settles the defaults that follow the workers, unless an earlier driver did."""
        if (record := self.record).to_scale:
            sizes = record.batch_size, record.rows["train"], workers
            record.scaled = scaled_values(config, record.to_scale, *sizes, use_gpu)
            record.batch_size = record.scaled.get("train.batch_size", record.batch_size)
            record.to_scale = []

    def has_spec(self) -> bool:
        """Whether the fitted encoders are stored whole. Fitting again would give the same ones."""
        with suppress(DamagedError):
            for read in self._spec_files().values():
                read()
            return bool(self.record.blueprint)
        return False

    def save_spec(self, spec: ModelSpec) -> None:
        for name, contents in spec.files().items():
            self.folder.spec.write(name, contents)
            self.record.blueprint[name] = zlib.crc32(contents)
        self.save()

    def setup(self, data: CheckedData) -> TrainingSetup:
        record = self.record
        identity = "-".join([record.key, *(f"{crc:08x}" for crc in record.blueprint.values())])
        splits = data.splits["train"], data.splits["valid"], data.splits.get("test")
        config = with_values(data.config, record.scaled)
        return TrainingSetup(
            config,
            self.folder,
            identity,
            record.batch_size,
            *splits,
            data.warm_start,
            data.last_pass,
        )

    def model_files(self, checkpoint: str) -> dict[str, Callable[[], bytes | memoryview]]:
        """The files that make a checkpoint a model, each with a function that reads it."""
        stored = Checkpoint(self.folder.checkpoints / checkpoint)
        weights = [file for file in stored.manifest().files if file.is_in_model]
        return self._spec_files() | {file.name: partial(stored.read, file) for file in weights}

    def _spec_files(self) -> dict[str, Callable[[], bytes | memoryview]]:
        folder, checksums = self.folder.spec, self.record.blueprint
        return {name: partial(map_checked, folder, name, checksums[name]) for name in checksums}


def runs_folder(config: Config) -> Folder:
    return Folder(config.checkpoint.path or str(home() / "runs")) / config.name


def unfinished_run(config: Config) -> StoredRun | None:
    """The latest run of this config that has a checkpoint and no registered model."""
    folder = runs_folder(config)
    with suppress(InputError, RunError, OSError):
        for name in [name for name in folder.names() if name[0].isdigit()][: -RECENT_RUNS - 1 : -1]:
            with suppress(InputError, ValidationError):
                run = StoredRun.open(str(folder / name))
                run.check_same_model(config)
                if run.record.model_uri is None and run.folder.checkpoints.names():
                    return run
    return None


def shaping_keys(settings: Config) -> dict[str, Any]:
    """The keys that decide what is learnt. The others may change when a run is resumed."""
    config = settings.resolved()
    keys = {"name": config["name"], "checkpoint.path": config["checkpoint"]["path"]}
    for section in ("data", "model", "train"):
        keys |= {f"{section}.{key}": value for key, value in config[section].items()}
    if features := config["features"]:
        keys["features"] = list(features)
        for column, feature in features.items():
            shaping = feature.keys() - {"sharding", "gpu_cache"}
            keys |= {f"features.{column}.{key}": feature[key] for key in sorted(shaping)}
    return {key: value for key, value in keys.items() if key not in _FREE_KEYS}
