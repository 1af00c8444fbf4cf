"""Launches training again after each failure, on the workers that there are, until it finishes."""

from collections.abc import Callable
from dataclasses import replace

from crossfuse.pipeline.cluster.capacity import Reservations, Workers, live_nodes, wait_for_room
from crossfuse.pipeline.cluster.failures import AttemptError, with_notes
from crossfuse.pipeline.cluster.launch import are_idle, launch
from crossfuse.pipeline.errors import NoRoomError, RunError
from crossfuse.pipeline.train.events import Event, Incident, Outcome, Saved, Started
from crossfuse.pipeline.train.training_setup import TrainingSetup


class _RoomToGrowError(Exception):
    """Ends an attempt on purpose, just after a checkpoint."""


class Recovery:
    def __init__(
        self, setup: TrainingSetup, wanted: Workers, on_event: Callable[[Event], None]
    ) -> None:
        self._setup = setup
        self._config = setup.config.cluster
        self._wanted = self._workers = wanted
        self._on_event = on_event
        self._missing = Reservations()
        self._failures = 0
        self._last_bug_place: str | None = None
        self._has_checked_paths = False

    def run(self) -> Outcome:
        least, patience = self._config.min_workers, self._config.wait_seconds
        is_ready = are_idle(self._wanted)
        first = self._wanted if is_ready else wait_for_room(self._wanted, least, patience, True)
        if first.count == self._wanted.count:
            # An autoscaler may have added the nodes only now.
            self._wanted = self._workers = self._wanted.sized_for(live_nodes())
        patience = 0
        while True:
            # The same number of threads matters too: it decides how sums are rounded.
            if not are_idle(self._workers):
                self._workers = wait_for_room(self._workers, least, patience)
            if self._workers.count < self._wanted.count:
                fewer = f"{self._workers.count} of the {self._wanted.count} workers"
                self._on_event(Incident(f"Going on with {fewer}, until there is room for more."))
            try:
                return launch(self._setup, self._workers, self._follow)
            except _RoomToGrowError:
                grown = replace(self._wanted, count=self._workers.count + self._missing.granted())
                self._workers = grown if grown == self._wanted else grown.sized_for(live_nodes())
                self._on_event(Incident(f"There is room again: moving to {grown.count} workers."))
                patience = 0
            except NoRoomError:
                if self._workers.count == self._wanted.count:
                    raise
                self._on_event(Incident(f"The tables don't fit {self._workers.count} worker(s)."))
                least, self._workers = self._workers.count + 1, self._wanted
            except AttemptError as error:
                self._count_failure(error)
                patience = self._config.wait_seconds
            finally:
                self._missing.close()

    def _count_failure(self, error: AttemptError) -> None:
        """Raises RunError if there is to be no further attempt."""
        self._failures += 1
        bug, most = error.bug, self._config.max_restarts
        is_certain = bug is not None and (bug.is_in_own_model or bug.place == self._last_bug_place)
        self._last_bug_place = bug.place if bug else None
        if is_certain and (self._setup.skips_checked_paths or not self._has_checked_paths):
            message = f"{error}. Another attempt would fail alike. --debug shows the traceback."
            raise with_notes(RunError(message), [error])
        if self._failures > most:
            count = f"{self._failures} failure(s) with no checkpoint between them"
            message = f"{error}. That is {count}, and cluster.max_restarts is {most}."
            raise with_notes(RunError(message), [error])
        tracebacks = "\n".join(getattr(error, "__notes__", ()))
        self._on_event(Incident(f"{error}. Restarting from the last checkpoint.", tracebacks))
        # The check ran on one worker and small tables, so a path may pass it and still fail.
        if is_certain or self._failures == most > 1:
            self._setup = replace(self._setup, skips_checked_paths=True)

    def _follow(self, event: Event) -> None:
        self._on_event(event)
        if isinstance(event, Started):
            self._has_checked_paths = any(verdict.is_used for verdict in event.verdicts)
            self._missing.add(self._workers.bundle, self._wanted.count - self._workers.count)
        elif isinstance(event, Saved):
            self._failures, self._last_bug_place = 0, None
            if self._missing.granted():
                raise _RoomToGrowError
