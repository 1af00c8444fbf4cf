"""A worker's progress, from which the driver tells who is stuck and who is only waiting."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Heartbeat:
    """`beats` rises while the worker makes progress. `task` is its current `Activity.task`."""

    rank: int
    host: str
    pid: int
    beats: int
    task: str | None
    node: str = ""

    def __str__(self) -> str:
        return f"worker {self.rank} (process {self.pid} on {self.host})"


class Activity:
    def __init__(self) -> None:
        self.beats = 0
        self.waited = 0.0
        self.tasks: list[str] = []
        # The driver's answer to a heartbeat: it wants a checkpoint now.
        self.must_save = False

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def task(self, doing: str) -> Iterator[None]:
        """Marks work that waits for no other worker, so that a hang in it is this worker's."""
        self.tasks.append(doing)
        try:
            yield
        finally:
            self.tasks.remove(doing)
            self.beat()

    def reading(self, batches: Iterable[Item]) -> Iterator[Item]:
        remaining = iter(batches)
        while True:
            start = time.perf_counter()
            with self.task("reading data"):
                batch = next(remaining, None)
            self.waited += time.perf_counter() - start
            if batch is None:
                return
            yield batch


ACTIVITY = Activity()
