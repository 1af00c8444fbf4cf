"""The learning-rate schedule, and when to stop."""

import math
from dataclasses import dataclass, field

from crossfuse.pipeline.config.schema import TrainConfig
from crossfuse.pipeline.metrics.catalog import as_loss
from crossfuse.pipeline.train.events import Metrics

PLATEAU_FACTOR = 0.3


@dataclass
class StoppingState:
    """What early stopping and the plateau schedule know of the finished epochs."""

    epochs_done: int = 0
    best_epoch: int = 0
    best_score: float | None = None
    plateaus: int = 0


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps_per_epoch: int
    standing: StoppingState = field(default_factory=StoppingState)
    monitor: str = "logloss"
    pretraining_steps: int = 0

    @property
    def last_epoch(self) -> int:
        return self.config.epochs or self.config.max_epochs

    @property
    def finished(self) -> bool:
        done = self.standing.epochs_done
        stalled = 0 < self.standing.best_epoch <= done - self.config.patience
        return done == self.last_epoch or (stalled and self.config.epochs is None)

    def rate_factor(self, step: int) -> float:
        """The factor on both learning rates. `step` counts from 0 at the start of the run."""
        warmup = min((step + 1) / (self.config.warmup_steps + 1), 1.0)
        if self.config.schedule == "cosine":
            done = step / (self.last_epoch * self.steps_per_epoch)
            return warmup * (1 + math.cos(math.pi * done)) / 2
        if self.config.schedule == "plateau":
            return warmup * PLATEAU_FACTOR**self.standing.plateaus
        return warmup

    def end_epoch(self, valid: Metrics) -> bool:
        """Records an epoch's validation metrics, and says whether it is the best so far."""
        standing, watched = self.standing, valid[self.monitor]
        assert watched is not None
        score = -as_loss(self.monitor, watched)
        standing.epochs_done += 1
        if standing.epochs_done * self.steps_per_epoch <= self.pretraining_steps:
            return False
        if standing.best_score is not None and score <= standing.best_score:
            standing.plateaus += 1
            return False
        standing.best_score, standing.best_epoch = score, standing.epochs_done
        return True
