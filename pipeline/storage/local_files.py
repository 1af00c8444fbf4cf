"""The folder of local state, and atomic writes to local files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from crossfuse.pipeline.errors import InputError

RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def in_ray_job() -> bool:
    return RAY_JOB_VARIABLE in os.environ


def home() -> Path:
    # Ray deletes a job's working folder some time after the job.
    default = "~/.crossfuse" if in_ray_job() else ".crossfuse"
    return Path(os.environ.get("CROSSFUSE_HOME") or default).expanduser().resolve()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """`atomic`, for a path that the user chose."""
    if path.is_dir() or path.parts[0].endswith(":"):
        raise InputError(f"{path} can't be written. Give the path of a local file.")
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(atomic(path))
            scratch.touch()
        except OSError as error:
            raise InputError(
                f"{path} can't be written: {error.strerror}. Choose another."
            ) from None
        yield scratch
