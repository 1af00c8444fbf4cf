"""The errors that users see as a message, without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad usage, config or data. The command line exits with status 2."""


class RunError(RuntimeError):
    """The input was acceptable, but the job failed. The command line exits with status 1."""


class OutageError(RunError):
    """A service didn't answer, so trying again later may work."""


class DivergedError(RunError):
    """The loss is not finite, and the same run would end so again."""


class NoRowsError(InputError):
    """The data is there and can be read, but it is empty."""


class NoRoomError(InputError):
    """The tables don't fit in the workers' memory. More workers may be enough."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, after a space. Empty if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def full_traceback(error: BaseException) -> str:
    """With the errors that `raise ... from None` hides, and workers' tracebacks in its notes."""
    link: BaseException | None = error
    while link is not None:
        link.__suppress_context__, link = False, link.__cause__ or link.__context__
    return "".join(traceback.format_exception(error))
