"""Launches a job again and again, on the workers that there are, until it finishes."""

from collections.abc import Callable
from dataclasses import replace

from crossfuse.pipeline.errors import NoRoomError, RunError
from crossfuse.pipeline.train.capacity import Vacancies, Workers, live_nodes, wait_for_room
from crossfuse.pipeline.train.events import Event, Incident, Outcome, Saved, Started
from crossfuse.pipeline.train.job import Job
from crossfuse.pipeline.train.launch import WorkersLostError, launch


class _RoomToGrowError(Exception):
    """Ends an attempt on purpose, just after a checkpoint."""


class Recovery:
    def __init__(self, job: Job, wanted: Workers, on_event: Callable[[Event], None]) -> None:
        self._job = job
        self._config = job.config.cluster
        self._wanted = self._workers = wanted
        self._on_event = on_event
        self._vacancies = Vacancies()
        self._failures = 0

    def run(self) -> Outcome:
        least, patience = self._config.min_workers, self._config.wait_seconds
        first = wait_for_room(self._wanted, least, patience, any_cores=True)
        if first.count == self._wanted.count:
            # An autoscaler may have added the nodes only now.
            self._wanted = self._workers = self._wanted.sized_for(live_nodes())
        patience = 0
        while True:
            # The same number of threads matters too: it decides how sums are rounded.
            self._workers = wait_for_room(self._workers, least, patience)
            if self._workers.count < self._wanted.count:
                fewer = f"{self._workers.count} of the {self._wanted.count} workers"
                self._on_event(Incident(f"Going on with {fewer}, until there is room for more."))
            try:
                return launch(self._job, self._workers, self._follow)
            except _RoomToGrowError:
                grown = replace(self._wanted, count=self._workers.count + self._vacancies.granted())
                self._workers = grown if grown == self._wanted else grown.sized_for(live_nodes())
                self._on_event(Incident(f"There is room again: moving to {grown.count} workers."))
                patience = 0
            except NoRoomError:
                if self._workers.count == self._wanted.count:
                    raise
                self._on_event(Incident(f"The tables don't fit {self._workers.count} worker(s)."))
                least, self._workers = self._workers.count + 1, self._wanted
            except WorkersLostError as error:
                self._count_failure(str(error))
                patience = self._config.wait_seconds
            finally:
                self._vacancies.withdraw()

    def _count_failure(self, cause: str) -> None:
        self._failures += 1
        if self._failures > self._config.max_restarts:
            raise RunError(
                f"{cause}. That is {self._failures} failure(s) with no checkpoint between them, "
                f"and cluster.max_restarts is {self._config.max_restarts}."
            )
        self._on_event(Incident(f"{cause}. Restarting from the last checkpoint."))
        # The check ran on one worker and small tables, so a path may pass it and still fail.
        if self._failures == self._config.max_restarts > 1:
            self._job = replace(self._job, skips_checked_paths=True)

    def _follow(self, event: Event) -> None:
        self._on_event(event)
        if isinstance(event, Started):
            self._vacancies.ask_for(self._workers, self._wanted.count - self._workers.count)
        elif isinstance(event, Saved):
            self._failures = 0
            if self._vacancies.granted():
                raise _RoomToGrowError
