"""Says where a worker's error came from, and whether another attempt could end otherwise."""

import re
import traceback
from collections.abc import Iterable, Mapping
from typing import TypeVar

from ray.exceptions import RayError

from crossfuse.pipeline.cluster.watchdog import Watchdog
from crossfuse.pipeline.errors import InputError, OutageError, RunError, full_traceback

# torch raises a plain RuntimeError for most broken collectives and faults of a device.
_MAY_PASS = re.compile("gloo|nccl|cuda error|out of memory|allocate memory|Dist\\w*Error", re.I)

Error = TypeVar("Error", bound=Exception)


class WorkerError(Exception):
    """An unexpected error, as text: the driver may be unable to import its class.

    `place` is a file and line. It is in the user's own model if `is_in_own_model`.
    """

    place, may_pass, is_in_own_model = "", True, False

    @classmethod
    def of(cls, error: Exception, own_package: str | None) -> "WorkerError":
        places: dict[str | None, str] = {}
        for frame, line in traceback.walk_tb(error.__traceback__):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            places[package] = f"{frame.f_code.co_filename}:{line}"
        # The towers may have returned before their mistake showed. A note then names them.
        noted = f'File "(.*/{own_package}(?:/.*)?\\.py)", line (\\d+)'
        for file, number in re.findall(noted, "\n".join(getattr(error, "__notes__", ()))):
            places[own_package] = f"{file}:{number}"
        place, text = places.get(own_package) or places.get("crossfuse", ""), one_line(error)
        failure = cls(f"{text} (at {place})")
        failure.place, failure.is_in_own_model = place, own_package in places
        # A file that a user's model can't open will be missing the next time too.
        io = ConnectionError | TimeoutError if failure.is_in_own_model else OSError | RayError
        failure.may_pass = isinstance(error, io | MemoryError) or bool(_MAY_PASS.search(text))
        failure.add_note(full_traceback(error))
        return failure


class AttemptError(Exception):
    """An attempt failed. `bug` is its cause, if that is an error that is likely to come again."""

    bug: WorkerError | None = None


def attempt_error(failures: Mapping[int, Exception], watchdog: Watchdog) -> Exception:
    """One worker's failure makes the others' collectives fail too. This picks the cause."""
    for failure in failures.values():
        if isinstance(failure, InputError | RunError) and not isinstance(failure, OutageError):
            return failure
    # A worker that is alive raises one of ours. Any other error is Ray's word of its death.
    raised = {rank: f for rank, f in failures.items() if isinstance(f, WorkerError | RunError)}
    bugs = {rank: f for rank, f in raised.items() if isinstance(f, WorkerError) and not f.may_pass}
    if lost := sorted(failures.keys() - raised.keys() | (set() if bugs else watchdog.silent())):
        is_memory = any("low on memory" in str(failure) for failure in failures.values())
        cause = ": its node ran out of memory" if is_memory else ""
        error = AttemptError(f"Lost {' and '.join(map(watchdog.name, lost))}{cause}")
    else:
        rank, first = next(iter((bugs or raised).items()))
        error = AttemptError(f"Training failed on {watchdog.name(rank)}: {one_line(first)}")
        error.bug = bugs.get(rank)
    return with_notes(error, failures.values())


def with_notes(error: Error, causes: Iterable[BaseException]) -> Error:
    """Passes on the tracebacks that the causes carry as notes."""
    for cause in causes:
        for note in getattr(cause, "__notes__", ()):
            error.add_note(note)
    return error


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split()).rstrip(".")
    is_ours = isinstance(error, RunError | WorkerError)
    return text if is_ours else f"{type(error).__name__}: {text:.500}"
