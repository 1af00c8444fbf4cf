"""The driver's side of a running trial: its nested MLflow run, and how it ends."""

import logging
from contextlib import suppress

from crossfuse.pipeline.errors import DivergedError, RunError
from crossfuse.pipeline.studies.study import ENDING_FILE, Ending, Trial
from crossfuse.pipeline.studies.trainable import Failed, best_epoch_in
from crossfuse.pipeline.tracking.outbox import patiently
from crossfuse.pipeline.tracking.run import Run
from crossfuse.pipeline.train.events import (
    Event,
    Incident,
    Launched,
    Metrics,
    Outcome,
    Started,
)
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.record import StoredRun
from crossfuse.pipeline.train.sealed import write_sealed

log = logging.getLogger(__name__)


class TrialRun:
    def __init__(self, trial: Trial, stored: StoredRun, job: Job) -> None:
        self.trial, self._stored, self._job = trial, stored, job
        self._run = Run(stored)
        self._run.begin()
        self._run.log(Launched())
        self._best: Metrics = {}
        self._parameters = 0

    def hear(self, event: Event | Failed) -> None:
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
                sizes = self._parameters, event.rows_per_second
                self._close("FINISHED")
                self._end(Ending("finished", self._run.info.run_id, None, event.metrics, *sizes))

    def stop(self) -> None:
        self._close("KILLED")
        reason = "It was behind the other trials."
        self._end(Ending("stopped", self._run.info.run_id, reason, self._best))

    def fail(self, error: BaseException) -> None:
        """Only divergence would happen again. After any other fault, a rerun goes on."""
        if self.trial.ending is not None:
            return
        self._run.fail(error)
        if isinstance(error, Exception):
            ending = Ending("failed", self._run.info.run_id, str(error))
            self._end(ending, is_final=isinstance(error, DivergedError))

    def _close(self, status: str) -> None:
        run, patience = self._run, self._job.config.tracking.wait_seconds
        run.flush(patience)
        patiently(lambda: run.client.set_terminated(run.info.run_id, status), patience)

    def _end(self, ending: Ending, is_final: bool = True) -> None:
        self.trial.ending, monitor = ending, f"valid_{self._job.monitor}"
        score = f", {monitor} {ending.metrics[monitor]:.4f}" if ending.metrics else ""
        reason = f". {ending.reason}" if ending.status == "failed" else ""
        log.info(f"{self.trial.title}: {ending.status}{score}{reason}")
        if is_final:
            write_sealed(self.trial.folder, ENDING_FILE, ending)
            with suppress(RunError, OSError):
                self._stored.folder.checkpoints.remove()
                self._stored.folder.blueprint.remove()
