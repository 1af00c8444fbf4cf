"""Keeps background work a fixed number of results ahead of its consumer."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

Result = TypeVar("Result")


def read_ahead(futures: Iterator[Future[Result]], depth: int) -> Iterator[Result]:
    """Results in order. `futures` starts its work lazily: `depth` at once, then one per result."""
    waiting = deque(islice(futures, depth))

    def results() -> Iterator[Result]:
        while waiting:
            result = waiting.popleft().result()
            waiting.extend(islice(futures, 1))
            yield result

    return results()
