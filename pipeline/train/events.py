"""The events that workers send the driver. Checkpoints and the run's record store some of them."""

from dataclasses import dataclass, field
from typing import Literal

from crossfuse.pipeline.metrics.mergeable import Curve
from crossfuse.pipeline.tables.description import Placement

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
    """The loss and speed since the last report. `step` counts from the start of the run.

    In a last pass over the validation rows, `stopped_at` is the step after which that began.
    """

    step: int
    loss: float
    rows_per_second: float
    learning_rate: float
    stopped_at: int | None = None


@dataclass(frozen=True)
class Evaluation:
    rows: int
    metrics: Metrics
    roc: Curve
    calibration: Curve


@dataclass(frozen=True)
class Validated:
    """A validation after `part` of an epoch's `parts`. The loss is of the steps since the last."""

    epoch: int
    step: int
    train_loss: float
    valid: Metrics
    is_best: bool
    part: int = 1
    parts: int = 1


History = list[Progress | Validated]


@dataclass(frozen=True)
class Launched:
    """Ray is starting the workers, which leaves the driver idle for some seconds."""


@dataclass(frozen=True)
class PathVerdict:
    """The start-up check's result for one fast path."""

    path: str
    outcome: Literal["used", "slower", "skipped", "wrong", "failed"]
    reason: str

    @property
    def is_used(self) -> bool:
        return self.outcome == "used"


@dataclass(frozen=True)
class Started:
    """Training begins. On a resume, `step` steps are done and `history` has their events."""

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
    verdicts: list[PathVerdict] = field(default_factory=list)


@dataclass(frozen=True)
class Saved:
    """A checkpoint is committed."""

    step: int


@dataclass(frozen=True)
class Incident:
    """Something went wrong, and the run carries on."""

    text: str
    traceback: str = ""


@dataclass(frozen=True)
class Traced:
    """A profile in Chrome's format, gzipped."""

    trace: bytes


@dataclass(frozen=True)
class Outcome:
    """Training has ended. `checkpoint` holds the best epoch, after any last pass."""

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
        splits = self.evaluations.items()
        return {f"{split}_{name}": v for split, own in splits for name, v in own.metrics.items()}


Event = Launched | Started | Progress | Validated | Saved | Incident | Traced | Outcome
