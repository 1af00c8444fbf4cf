"""What the driver gives the workers, and what it hears back. None of it needs TorchRec."""

from dataclasses import dataclass

from crossfuse.pipeline.config import Config
from crossfuse.pipeline.data.split import Split
from crossfuse.pipeline.metrics import Curve
from crossfuse.pipeline.serve.folder import ModelFolder

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Job:
    """`folder` holds the blueprint, and receives the best epoch's weights."""

    config: Config
    folder: ModelFolder
    train: Split
    valid: Split
    test: Split | None

    @property
    def batch_size(self) -> int:
        """Unless set, the power of two nearest to 50 steps an epoch."""
        sizes = [2**power for power in range(4, 13)]
        nearest = min(sizes, key=lambda size: abs(size - self.train.rows / 50))
        return self.config.train.batch_size or nearest


@dataclass(frozen=True)
class Placement:
    """Where a run of one table's rows lives."""

    column: str
    sharding: str
    kernel: str
    worker: int
    first_row: int
    rows: int
    width: int


@dataclass(frozen=True)
class Launched:
    """Ray is starting the workers, which leaves the driver idle for some seconds."""


@dataclass(frozen=True)
class Started:
    workers: int
    device: str
    steps_per_epoch: int
    tower_parameters: int
    plan: list[Placement]
    versions: dict[str, str]


@dataclass(frozen=True)
class Progress:
    """`step` counts from the start of the run. The rest covers the steps since the last report."""

    step: int
    loss: float
    rows_per_second: float
    learning_rate: float


@dataclass(frozen=True)
class Evaluation:
    rows: int
    metrics: Metrics
    roc: Curve
    calibration: Curve


@dataclass(frozen=True)
class EpochEnded:
    epoch: int
    step: int
    train_loss: float
    valid: Evaluation
    is_best: bool


@dataclass(frozen=True)
class Outcome:
    """The evaluations, by split, are of the best epoch's weights."""

    epochs: int
    best_epoch: int
    steps: int
    rows_trained: int
    rows_per_second: float
    peak_memory_mb: float
    evaluations: dict[str, Evaluation]

    @property
    def metrics(self) -> Metrics:
        return {
            f"{split}_{name}": value
            for split, evaluation in self.evaluations.items()
            for name, value in evaluation.metrics.items()
        }


Event = Launched | Started | Progress | EpochEnded | Outcome
