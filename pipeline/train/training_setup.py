"""What the driver gives the workers: the config, the counted splits and the run's folder."""

from collections.abc import Mapping
from dataclasses import dataclass

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.loader.split import Split
from crossfuse.pipeline.metrics.catalog import MONITORS
from crossfuse.pipeline.storage.locations import is_remote
from crossfuse.pipeline.train.checkpoint.run_folder import RunFolder
from crossfuse.pipeline.train.checkpoint.warm_start import WarmStart

# With `keeps_sample`: the first label's outputs for some of the held-out rows.
SAMPLE_FILE = "sample.safetensors"


@dataclass(frozen=True)
class TrainingSetup:
    """`identity` names the run and its encoders, so that no other run's checkpoint is loaded."""

    config: Config
    folder: RunFolder
    identity: str
    batch_size: int
    train: Split
    valid: Split
    test: Split | None
    warm_start: WarmStart | None
    last_pass: Split | None = None
    keeps_sample: bool = False
    skips_checked_paths: bool = False

    @property
    def monitor(self) -> str:
        return monitor_of(self.config, self.train)

    @property
    def pretraining_steps(self) -> int:
        """The steps of FNN's pretraining: at most half the run, and none on a warm start."""
        train, steps = self.config.train, -(-self.train.rows // self.batch_size)
        epochs = 0 if self.warm_start else getattr(self.config.model, "pretrain_epochs", 0)
        return min(epochs * steps, (train.epochs or train.max_epochs) * steps // 2)

    @property
    def last_pass_steps(self) -> int:
        return -(-self.last_pass.rows // self.batch_size) if self.last_pass else 0

    def local_paths(self) -> dict[str, str]:
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        return local_paths(self.folder, {name: split for name, split in splits.items() if split})


def monitor_of(config: Config, train: Split) -> str:
    return config.train.monitor or MONITORS[train.target.task][0]


def local_paths(folder: RunFolder, splits: Mapping[str, Split]) -> dict[str, str]:
    """A sample of the paths that every node must see, each with its config key."""
    keys: dict[str, str] = {}
    for name, split in splits.items():
        keys[split.strata[0][0].file.path] = "data.train" if split.chosen else f"data.{name}"
    keys[str(folder.root)] = "checkpoint.path"
    return {path: key for path, key in keys.items() if not is_remote(path)}
