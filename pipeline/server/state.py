"""What the supervisor tells its workers, through one file that it replaces whole."""

import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from crossfuse.pipeline.storage.local_files import atomic

STATE_VARIABLE, TOKEN_VARIABLE = "_CROSSFUSE_SERVER_STATE", "CROSSFUSE_SERVE_TOKEN"


@dataclass(frozen=True)
class Limits:
    """`queue` is how many requests a worker holds at once."""

    bytes: int
    rows: int
    queue: int


@dataclass(frozen=True)
class State:
    """`path` is the local folder of the checked version `model_uri`.

    `failures` counts the attempts to follow the alias that failed, and `is_current` is whether
    the last one worked.
    """

    limits: Limits
    model_uri: str
    path: str
    is_current: bool = True
    is_registry_up: bool = True
    failures: int = 0


_STATE = TypeAdapter(State)


def write_state(state: State) -> None:
    with atomic(Path(os.environ[STATE_VARIABLE])) as scratch:
        scratch.write_bytes(_STATE.dump_json(state))


def read_state() -> State:
    return _STATE.validate_json(Path(os.environ[STATE_VARIABLE]).read_bytes())
