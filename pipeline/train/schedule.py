"""The learning-rate schedule, and when to stop."""

import math
from dataclasses import dataclass

from crossfuse.pipeline.config import TrainConfig
from crossfuse.pipeline.train.job import Metrics

PLATEAU_FACTOR = 0.3


@dataclass
class Schedule:
    config: TrainConfig
    steps_per_epoch: int
    epochs_done: int = 0
    best_epoch: int = 0
    best_score: float = -math.inf
    plateaus: int = 0

    @property
    def last_epoch(self) -> int:
        return self.config.epochs or self.config.max_epochs

    @property
    def finished(self) -> bool:
        stalled = self.epochs_done - self.best_epoch >= self.config.patience
        return self.epochs_done == self.last_epoch or (stalled and self.config.epochs is None)

    def rate_factor(self, step: int) -> float:
        """Multiplies both learning rates. `step` counts from 0 at the start of the run."""
        warmup = min((step + 1) / (self.config.warmup_steps + 1), 1.0)
        if self.config.schedule == "cosine":
            done = step / (self.last_epoch * self.steps_per_epoch)
            return warmup * (1 + math.cos(math.pi * done)) / 2
        if self.config.schedule == "plateau":
            return warmup * PLATEAU_FACTOR**self.plateaus
        return warmup

    def end_epoch(self, valid: Metrics) -> bool:
        """Records an epoch's validation metrics, and says whether it is the best so far."""
        watched = valid[self.config.monitor]
        assert watched is not None
        score = -watched if self.config.monitor == "logloss" else watched
        self.epochs_done += 1
        if score <= self.best_score:
            self.plateaus += 1
            return False
        self.best_score, self.best_epoch = score, self.epochs_done
        return True
