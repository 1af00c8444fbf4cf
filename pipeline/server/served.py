"""A worker's model, which it replaces in the background when the supervisor offers another."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.server.state import State, read_state
from crossfuse.pipeline.server.warm_up import warm_up

POLL_SECONDS, RETRY_SECONDS = 0.2, 5.0

log = logging.getLogger(__name__)


class Version(NamedTuple):
    model_uri: str
    predictor: Predictor


class ServedModel:
    """A request reads `version` once, so all of its answer comes from one."""

    def __init__(self) -> None:
        self.state, self.version = _load_offered()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        supervisor = multiprocessing.parent_process()
        while supervisor is None or supervisor.is_alive():
            time.sleep(POLL_SECONDS)
            try:
                self.state = read_state()
                if self.state.model_uri != self.version.model_uri:
                    self.state, self.version = _load_offered()
                    gc.collect()
            except Exception as error:
                log.warning(f"A worker still serves {self.version.model_uri}: {error}")
                time.sleep(RETRY_SECONDS)
        # Otherwise a supervisor that was killed would leave its workers holding the port.
        os.kill(os.getpid(), signal.SIGTERM)


def _load_offered() -> tuple[State, Version]:
    while True:
        state = read_state()
        try:
            warm_up(predictor := Predictor(Path(state.path)))
            return state, Version(state.model_uri, predictor)
        except Exception:
            # The supervisor removes a download as soon as it offers the next.
            if read_state().path == state.path:
                raise
