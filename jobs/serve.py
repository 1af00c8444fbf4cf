"""`crossfuse serve`"""

import os
from pathlib import Path

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.server.state import TOKEN_VARIABLE, Limits
from crossfuse.pipeline.server.supervisor import supervise
from crossfuse.pipeline.system import limits

# Each takes about 300 MB beside the tables, and a container may see cores that it can't use.
MOST_DEFAULT_WORKERS = 4


def serve(
    model: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int | None = None,
    max_bytes: int = limits.REQUEST_BYTES,
    max_rows: int = limits.REQUEST_ROWS,
    max_queue: int = 64,
    drain_seconds: int = 0,
) -> None:
    """Answers `/rank` and `/invocations` until SIGTERM or Ctrl-C, and follows an alias that moves.

    Its workers are new processes, so a script calls it under `if __name__ == "__main__":`.
    """
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)), MOST_DEFAULT_WORKERS)
    if min(workers, max_bytes, max_rows, max_queue) < 1 or drain_seconds < 0:
        raise InputError("--workers and the limits start from 1, and --drain-seconds from 0.")
    # A secret that was read from a file often ends in a line break.
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if TOKEN_VARIABLE in os.environ and not token:
        raise InputError(f"{TOKEN_VARIABLE} is empty. Give it a secret, or unset it.")
    own = Limits(max_bytes, max_rows, max_queue)
    supervise(str(model), host, port, workers, own, drain_seconds, token)
