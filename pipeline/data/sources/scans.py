"""Runs a function over a data set's row groups: in parallel, and only where the answer is new."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from crossfuse.pipeline.data.sources.answers import Answers
from crossfuse.pipeline.data.sources.file_bytes import LocalCopies, keeping_copies
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.storage.locations import is_remote
from crossfuse.pipeline.system.read_ahead import read_ahead

TASK_ROWS = 1 << 19
LOCAL_THREADS, REMOTE_THREADS = 8, 16


class Piece(Protocol):
    """Some rows of a file. Its `key` changes whenever they may have, and None means always."""

    @property
    def stored(self) -> StoredFile: ...
    @property
    def rows(self) -> int: ...
    @property
    def key(self) -> str | None: ...


Item = TypeVar("Item", bound=Piece)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    """Tasks with the same `place` go to the same process, which may still hold their files."""

    place: int
    pieces: list[Any]


class Cluster(Protocol):
    def run(self, function: Callable[[Any], Any], tasks: Sequence[Task]) -> Iterator[Any] | None:
        """Each task's result in order, or None to leave the tasks to this process."""

    def release(self) -> None: ...


@dataclass(frozen=True)
class _Preparation:
    answers: Answers
    copies: LocalCopies
    cluster: Cluster | None


_CURRENT: ContextVar[_Preparation | None] = ContextVar("preparation", default=None)


@contextmanager
def preparing(answers: Answers, cluster: Cluster | None = None) -> Iterator[None]:
    """Scans in this block use and add to the `answers`, and may run on the `cluster`."""
    with keeping_copies(LocalCopies()) as copies:
        token = _CURRENT.set(_Preparation(answers, copies, cluster))
        try:
            yield
            pause_preparing()
        finally:
            _CURRENT.reset(token)
            copies.clear()
            if cluster:
                cluster.release()


def pause_preparing() -> None:
    """Stores the answers so far, and frees the disk and the cores for training."""
    if current := _CURRENT.get():
        current.answers.save()
        current.copies.clear()
        if current.cluster:
            current.cluster.release()


def current_answers() -> Answers:
    return current.answers if (current := _CURRENT.get()) else Answers(None)


def scan(
    function: Callable[[Item], Any], pieces: Sequence[Item], question: Callable[[Item], str]
) -> list[Any]:
    """The function's answer for each piece, which JSON must be able to hold.

    `question` gives all that the answer depends on, beside the piece's rows.
    """
    answers = current_answers()
    keys = [piece.key and answers.key(question(piece), piece.key) for piece in pieces]
    found = [answers.get(key) for key in keys]
    missing = [place for place, answer in enumerate(found) if answer is None]
    fresh = scan_tasks(partial(_each, function), [pieces[place] for place in missing])
    for place, answer in zip(missing, (a for task in fresh for a in task), strict=True):
        found[place] = answers.put(keys[place], answer)
    return found


def scan_tasks(
    function: Callable[[list[Item]], Result], pieces: Sequence[Item]
) -> Iterator[Result]:
    """Its results for runs of pieces, in order. The runs depend on the data alone."""
    tasks, current = [*_tasks(pieces)], _CURRENT.get()
    if current and current.cluster and (results := current.cluster.run(function, tasks)):
        yield from results
        return
    is_waiting = any(is_remote(piece.stored.path) for piece in pieces[:1])
    threads = REMOTE_THREADS if is_waiting else min(pa.cpu_count(), LOCAL_THREADS)
    pool = ThreadPoolExecutor(threads, "scan")
    try:
        futures = (pool.submit(copy_context().run, function, task.pieces) for task in tasks)
        yield from read_ahead(futures, threads + 1)
    finally:
        pool.shutdown(cancel_futures=True)


def _each(function: Callable[[Item], Result], pieces: list[Item]) -> list[Result]:
    return [*map(function, pieces)]


def _tasks(pieces: Sequence[Item]) -> Iterator[Task]:
    task, batch, rows = Task(0, []), -1, 0
    for piece in pieces:
        if piece.stored.batch != batch or rows >= TASK_ROWS:
            yield from [task] if task.pieces else []
            place = task.place + 1 if piece.stored.batch == batch else piece.stored.batch
            task, batch, rows = Task(place, []), piece.stored.batch, 0
        task.pieces.append(piece)
        rows += piece.rows
    yield from [task] if task.pieces else []
