"""How far a run has come: all of a checkpoint but its tensors."""

from dataclasses import astuple, dataclass, field

from crossfuse.pipeline.train.events import Evaluation, History
from crossfuse.pipeline.train.schedule import StoppingState


@dataclass(frozen=True)
class Sums:
    """Totals over steps. Of `seconds`, workers `waited` for data and `talked` in collectives."""

    loss: float = 0.0
    weight: float = 0.0
    rows: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    talked: float = 0.0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def mean_loss(self) -> float:
        return self.loss / (self.weight or 1)

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds


@dataclass
class TrainingState:
    """A run's progress. `step` is also the reader's position, and seeds dropout."""

    step: int = 0
    standing: StoppingState = field(default_factory=StoppingState)
    unreported: Sums = Sums()
    epoch: Sums = Sums()
    total: Sums = Sums()
    evaluation_seconds: float = 0.0
    checkpoint_seconds: float = 0.0
    best_checkpoint: str | None = None
    former_best_checkpoint: str | None = None
    best_valid: Evaluation | None = None
    history: History = field(default_factory=list)
