"""The driver's side of a running trial: its nested MLflow run, and how it ends."""

import logging
from contextlib import suppress

from crossfuse.pipeline.errors import DivergedError, RunError
from crossfuse.pipeline.reports.training_progress import warn_of_unlearnt_labels
from crossfuse.pipeline.storage.checksummed import write_checksummed
from crossfuse.pipeline.studies.study import ENDING_FILE, Trial, TrialResult
from crossfuse.pipeline.studies.trainable import Failed, best_epoch_in
from crossfuse.pipeline.tracking.outbox import retrying
from crossfuse.pipeline.tracking.run import TrackedRun
from crossfuse.pipeline.train.events import Event, Incident, Launched, Metrics, Outcome, Started
from crossfuse.pipeline.train.run_record import StoredRun
from crossfuse.pipeline.train.training_setup import TrainingSetup

log = logging.getLogger(__name__)


class TrialRun:
    def __init__(self, trial: Trial, stored: StoredRun, setup: TrainingSetup) -> None:
        self.trial, self._stored, self._setup = trial, stored, setup
        self._run = TrackedRun(stored)
        self._run.begin()
        self._run.log(Launched())
        self._best: Metrics = {}
        self._parameters = 0

    def on_event(self, event: Event | Failed) -> None:
        if isinstance(event, Failed):
            self.fail(event.error)
            return
        self._run.log(event)
        if best := best_epoch_in(event):
            self._best = {f"valid_{name}": value for name, value in best.valid.items()}
        match event:
            case Started():
                self._parameters = event.tower_parameters + event.table_parameters
            case Incident():
                log.warning(f"{self.trial.title}: {event.text}")
            case Outcome():
                warn_of_unlearnt_labels(self._setup, event, self.trial.title)
                sizes = self._parameters, event.rows_per_second
                self._close("FINISHED")
                run_id = self._run.info.run_id
                self._end(TrialResult("finished", run_id, None, event.metrics, *sizes))

    def stop(self) -> None:
        self._close("KILLED")
        reason = "It was behind the other trials."
        self._end(TrialResult("stopped", self._run.info.run_id, reason, self._best))

    def fail(self, error: BaseException) -> None:
        """Records a failure. Only divergence is final: a rerun resumes after any other."""
        if self.trial.result is not None:
            return
        self._run.fail(error)
        if isinstance(error, Exception):
            result = TrialResult("failed", self._run.info.run_id, str(error))
            self._end(result, is_final=isinstance(error, DivergedError))

    def _close(self, status: str) -> None:
        run, patience = self._run, self._setup.config.tracking.wait_seconds
        run.flush(patience)
        retrying(lambda: run.client.set_terminated(run.info.run_id, status), patience)

    def _end(self, result: TrialResult, is_final: bool = True) -> None:
        self.trial.result, monitor = result, f"valid_{self._setup.monitor}"
        score = f", {monitor} {result.metrics[monitor]:.4f}" if result.metrics else ""
        reason = f". {result.reason}" if result.status == "failed" else ""
        log.info(f"{self.trial.title}: {result.status}{score}{reason}")
        if is_final:
            write_checksummed(self.trial.folder, ENDING_FILE, result)
            with suppress(RunError, OSError):
                self._stored.folder.checkpoints.remove()
                self._stored.folder.spec.remove()
