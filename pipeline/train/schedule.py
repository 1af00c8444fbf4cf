"""The learning-rate schedule, when to validate, and when to stop."""

import math
from dataclasses import dataclass, field

from crossfuse.pipeline.config.training import TrainConfig
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import as_loss
from crossfuse.pipeline.train.events import Metrics

PLATEAU_FACTOR = 0.3
# Nothing validates the last pass, so it takes smaller steps.
LAST_PASS_FACTOR = 0.3
# By default, an epoch has a validation for each so many rows.
ROWS_PER_VALIDATION, MOST_VALIDATIONS = 200_000, 4
# With several validations an epoch, noise alone would keep a run going by tiny gains.
LEAST_GAIN = 0.001


@dataclass
class StoppingState:
    """What early stopping and the plateau schedule know of the validations so far.

    Each one ends a part of an epoch. `parts_done` counts those of the epoch after `epochs_done`,
    and `best_part` is 0 if the best came at its epoch's end. `gained_score` last counted as a
    gain, and came `stalls_at_best` validations before the best. `stopped_at` is the step after
    which a last pass over the validation rows began.
    """

    epochs_done: int = 0
    best_epoch: int = 0
    best_score: float | None = None
    plateaus: int = 0
    parts_done: int = 0
    best_part: int = 0
    gained_score: float | None = None
    stalls_at_best: int = 0
    stopped_at: int | None = None


def parts_per_epoch(config: TrainConfig, rows: int, steps: int) -> int:
    wanted = 1 if config.epochs else config.validations_per_epoch
    if wanted == "auto":
        wanted = min(max(rows // ROWS_PER_VALIDATION, 1), MOST_VALIDATIONS)
    return min(int(wanted), steps)


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps_per_epoch: int
    standing: StoppingState = field(default_factory=StoppingState)
    monitor: str = "logloss"
    pretraining_steps: int = 0
    parts: int = 1
    last_pass_steps: int = 0

    @property
    def last_epoch(self) -> int:
        return self.config.epochs or self.config.max_epochs

    @property
    def next_stop(self) -> int:
        """The step after which the next validation comes, or the last pass ends."""
        if self.standing.stopped_at is not None:
            return self.standing.stopped_at + self.last_pass_steps
        done = self.standing.epochs_done * self.parts + self.standing.parts_done
        return -(-(done + 1) * self.steps_per_epoch // self.parts)

    @property
    def stalls(self) -> int:
        """The validations since the last gain."""
        state = self.standing
        best = (state.best_epoch - 1) * self.parts + (state.best_part or self.parts)
        since_best = state.epochs_done * self.parts + state.parts_done - best
        return state.stalls_at_best + since_best if state.best_epoch else 0

    @property
    def finished(self) -> bool:
        is_stalled = self.config.epochs is None and self.stalls >= self.config.patience
        return self.standing.epochs_done == self.last_epoch or is_stalled

    def rate_factor(self, step: int) -> float:
        """The factor on both learning rates. `step` counts from 0 at the start of the run."""
        if self.standing.stopped_at is not None:
            return LAST_PASS_FACTOR
        warmup = min((step + 1) / (self.config.warmup_steps + 1), 1.0)
        if self.config.schedule == "cosine":
            done = step / (self.last_epoch * self.steps_per_epoch)
            return warmup * (1 + math.cos(math.pi * done)) / 2
        if self.config.schedule == "plateau":
            return warmup * PLATEAU_FACTOR**self.standing.plateaus
        return warmup

    def record(self, valid: Metrics) -> bool:
        """Records a validation's metrics, and says whether it is the best so far."""
        if (watched := valid[self.monitor]) is None:
            raise InputError(
                f"The validation rows have no {self.monitor}, since no group has both classes. "
                "Set train.monitor=logloss, or another data.group."
            )
        state, score, step = self.standing, -as_loss(self.monitor, watched), self.next_stop
        epoch = state.epochs_done + 1
        state.parts_done = (state.parts_done + 1) % self.parts
        if not state.parts_done:
            state.epochs_done = epoch
        if step <= self.pretraining_steps:
            return False
        if state.best_score is not None and score <= state.best_score:
            state.plateaus += 1
            return False
        before = state.gained_score
        if self.parts > 1 and before is not None and score - before < LEAST_GAIN * abs(before):
            state.stalls_at_best = self.stalls
        else:
            state.gained_score, state.stalls_at_best = score, 0
        state.best_score, state.best_epoch, state.best_part = score, epoch, state.parts_done
        return True
