"""This worker's signs of life, from which the driver tells who is stuck and who is waiting."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


class Pulse:
    def __init__(self) -> None:
        self.beats = 0
        self.waited = 0.0
        self.chores: list[str] = []

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def chore(self, doing: str) -> Iterator[None]:
        """Marks work that waits for no other worker."""
        self.chores.append(doing)
        try:
            yield
        finally:
            self.chores.remove(doing)
            self.beat()

    def reading(self, batches: Iterable[Item]) -> Iterator[Item]:
        remaining = iter(batches)
        while True:
            start = time.perf_counter()
            with self.chore("reading data"):
                batch = next(remaining, None)
            self.waited += time.perf_counter() - start
            if batch is None:
                return
            yield batch


PULSE = Pulse()
