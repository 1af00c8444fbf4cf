"""Shows a run's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import logging
import time
from collections import Counter, deque
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from crossfuse.pipeline.metrics.scorecard import no_better_than_constant
from crossfuse.pipeline.reports.text import counted, figure
from crossfuse.pipeline.train import events
from crossfuse.pipeline.train.training_setup import TrainingSetup

LINE_SECONDS = 10.0
# The reader is the bottleneck if the steps wait this share of their time, and this long.
STARVED_SHARE, STARVED_SECONDS = 0.2, 30.0

log = logging.getLogger(__name__)


class TrainingDisplay:
    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup
        self._steps = 1
        self._speeds: deque[float] = deque(maxlen=10)
        self._last_line = -LINE_SECONDS
        console = Console(stderr=True)
        self._bar = Bar(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            console=console,
            transient=True,
            disable=not (console.is_interactive and log.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("starting", total=None, status="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, event: events.Event) -> None:
        match event:
            case events.Started():
                self._steps = event.steps_per_epoch
                self._show_start(event)
            case events.Progress():
                self._show_progress(event)
            case events.Validated():
                names = {"logloss": "loss", "auc": "AUC", "rmse": "RMSE", "mae": "MAE"}
                names |= {"group_auc": "group AUC"}
                shown = [key for key in names if key in event.valid]
                valid = [f"valid {names[key]} {figure(event.valid[key])}" for key in shown]
                figures = ", ".join([f"train loss {event.train_loss:.4f}", *valid])
                part = f", part {event.part}/{event.parts}" if event.parts > 1 else ""
                best = " (best)" if event.is_best else ""
                log.info(f"epoch {event.epoch}{part}: {figures}{best}")
            case events.Traced():
                log.info("Traced five steps. Open the run's trace.json.gz in Perfetto.")
            case events.Outcome():
                if rows := self._setup.last_pass:
                    log.info(
                        f"The best model then learnt the {rows.rows:,} validation rows "
                        "(data.learn_valid). Its validation metrics are from before that."
                    )
                show_time(event)
                warn_of_unlearnt_labels(self._setup, event)

    def _show_start(self, event: events.Started) -> None:
        hosts = f" on {event.hosts} hosts" if event.hosts > 1 else ""
        kinds = Counter({shard.column: shard.sharding for shard in event.plan}.values())
        tables = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        log.info(
            f"Training {self._setup.config.model.type} in {event.precision} with "
            f"{counted(event.workers, f'{event.device} worker')}{hosts}, {self._steps:,} steps of "
            f"{self._setup.batch_size:,} rows an epoch. Tables: {tables or 'none'}"
        )
        if event.verdicts:
            verdicts = (
                f"{v.path} {'on' if v.is_used else 'off'} ({v.reason})" for v in event.verdicts
            )
            log.info(f"Fast paths: {', '.join(verdicts)}")
        if event.workers > (lanes := self._setup.config.data.lanes):
            log.warning(
                f"With {lanes} lanes, some of the {event.workers} workers decode the same rows. "
                f"Set data.lanes={event.workers} to read faster."
            )

    def _show_progress(self, event: events.Progress) -> None:
        is_last_pass = event.stopped_at is not None
        steps = self._setup.last_pass_steps if is_last_pass else self._steps
        epoch, done = divmod(event.step - (event.stopped_at or 0) - 1, steps)
        done += 1
        self._speeds.append(event.rows_per_second)
        speed = sorted(self._speeds)[len(self._speeds) // 2]
        # With early stopping, only the epoch's end is known.
        epochs = None if is_last_pass else self._setup.config.train.epochs
        steps_left = epochs * steps - event.step if epochs else steps - done
        left = timedelta(seconds=round(steps_left * self._setup.batch_size / speed))
        title = f"epoch {epoch + 1}" + (f"/{epochs}" if epochs else "")
        title = "last pass" if is_last_pass else title
        status = f"{speed:,.0f} rows/s, loss {event.loss:.4f}, {left} left"
        status += "" if epochs or is_last_pass else " in epoch"
        self._bar.update(self._task, description=title, total=steps, completed=done, status=status)
        if self._bar.disable and time.monotonic() - self._last_line >= LINE_SECONDS:
            self._last_line = time.monotonic()
            log.info(f"{title}, step {done:,}/{steps:,}: {status}")


def show_time(outcome: events.Outcome) -> None:
    seconds = {name: getattr(outcome, use) for use, name in events.TIME_USES.items()}
    total = sum(seconds.values())
    shares = (f"{name} {part / total:.0%}" for name, part in seconds.items())
    log.info(f"Time: {total:,.0f} s, of which {', '.join(shares)}")
    training = outcome.data_seconds + outcome.compute_seconds + outcome.communication_seconds
    if outcome.data_seconds > max(STARVED_SHARE * training, STARVED_SECONDS):
        log.warning(
            "The reader is the bottleneck. Set speed.cache to a local folder, add workers, keep "
            "the data nearer to them, or drop the columns that you don't need."
        )


def warn_of_unlearnt_labels(setup: TrainingSetup, outcome: events.Outcome, title: str = "") -> None:
    metrics = outcome.evaluations["valid"].metrics
    for label in no_better_than_constant(setup.config.data.labels, metrics):
        log.warning(
            f"On the validation rows, {title or 'the model'} predicts {label!r} no better than a "
            "constant would. Check that label, its loss and the features."
        )
