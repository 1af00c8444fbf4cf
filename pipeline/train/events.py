"""What the driver hears from the workers. Checkpoints and the run's record store some of these."""

from dataclasses import dataclass, field
from typing import Literal

from crossfuse.pipeline.metrics import Curve
from crossfuse.pipeline.train.tables import Placement

Metrics = dict[str, float | None]
# An outcome's fields that together make up the time from the first step to the end.
TIME_USES = {
    "data_seconds": "waiting for data",
    "compute_seconds": "compute",
    "communication_seconds": "communication",
    "evaluation_seconds": "evaluation",
    "checkpoint_seconds": "checkpoints",
}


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
    valid: Metrics
    is_best: bool


History = list[Progress | EpochEnded]


@dataclass(frozen=True)
class Launched:
    """Ray is starting the workers, which leaves the driver idle for some seconds."""


@dataclass(frozen=True)
class Verdict:
    """What the check made of one fast path."""

    path: str
    outcome: Literal["used", "slower", "skipped", "wrong", "failed"]
    reason: str

    @property
    def is_used(self) -> bool:
        return self.outcome == "used"


@dataclass(frozen=True)
class Started:
    """`step` steps were done before, and `history` has their events: a driver may have died."""

    workers: int
    hosts: int
    device: str
    precision: str
    steps_per_epoch: int
    tower_parameters: int
    table_parameters: int
    plan: list[Placement]
    versions: dict[str, str]
    step: int
    history: History
    fast_paths: list[str] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)


@dataclass(frozen=True)
class Saved:
    """A checkpoint is committed."""

    step: int


@dataclass(frozen=True)
class Incident:
    """Something went wrong, and the run carries on."""

    text: str


@dataclass(frozen=True)
class Traced:
    """A profile in Chrome's format, gzipped."""

    trace: bytes


@dataclass(frozen=True)
class Outcome:
    """The evaluations, by split, are of the best epoch, whose weights are in `checkpoint`."""

    epochs: int
    best_epoch: int
    checkpoint: str
    steps: int
    rows_trained: int
    rows_per_second: float
    data_seconds: float
    compute_seconds: float
    communication_seconds: float
    evaluation_seconds: float
    checkpoint_seconds: float
    peak_memory_mb: float
    evaluations: dict[str, Evaluation]
    history: History

    @property
    def metrics(self) -> Metrics:
        return {
            f"{split}_{name}": value
            for split, evaluation in self.evaluations.items()
            for name, value in evaluation.metrics.items()
        }


Event = Launched | Started | Progress | EpochEnded | Saved | Incident | Traced | Outcome
