"""Sends to MLflow on a background thread, and keeps what it couldn't send during an outage."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from crossfuse.pipeline.errors import OutageError, RunError
from crossfuse.pipeline.storage.checksummed import DamagedError
from crossfuse.pipeline.tracking.store import describe, is_outage
from crossfuse.pipeline.train.checkpoint.run_folder import TakenOverError

# A request for each report would load the server, and draw the same curves.
ROUND_SECONDS = 3.0

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Outbox:
    """A queue of calls to MLflow. Each must be safe to repeat, since an answer can be lost.

    `each_round` runs first in every round. If it fails in the first, and not for an outage, the
    settings are wrong, and `problem` holds the error.
    """

    def __init__(self, each_round: Callable[[], None]) -> None:
        self._each_round = each_round
        self._waiting: deque[Callable[[], None]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="mlflow", daemon=True)
        self.is_down = False
        self._rounds = 0
        self.problem: Exception | None = None

    def add(self, delivery: Callable[[], None]) -> None:
        self._waiting.append(delivery)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def send_once(self) -> None:
        try:
            self._send()
        except Exception as error:
            if self._rounds == 0 and not is_outage(error):
                self.problem = error
            elif not self.is_down:
                self.is_down = True
                log.warning(f"{describe(error)} Training goes on, and its metrics will follow.")
        self._rounds += 1

    def stop(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def close(self, patience: float) -> None:
        """Sends all that is left, or raises OutageError after `patience` seconds of trying."""
        self.stop()
        retrying(self._send, patience)

    def _keep_sending(self) -> None:
        self.send_once()
        while not self._closing.wait(ROUND_SECONDS):
            self.send_once()

    def _send(self) -> None:
        self._each_round()
        while self._waiting:
            deliver(self._waiting[0])
            self._waiting.popleft()
        if self.is_down:
            self.is_down = False
            log.info("MLflow is back, and has caught up.")


def deliver(call: Callable[[], object]) -> None:
    """Raises only for an outage. An entry that MLflow refuses must not hold up the others."""
    try:
        call()
    except Exception as error:
        if is_outage(error):
            raise
        log.warning(f"{describe(error)} That entry is left out of the run.")


def retrying(call: Callable[[], Result], patience: float) -> Result:
    """Repeats a call through an outage of up to `patience` seconds, but after no other error."""
    deadline = None
    while True:
        try:
            return call()
        except (DamagedError, TakenOverError):
            raise
        except Exception as error:
            if not is_outage(error):
                raise RunError(describe(error)) from error
            if deadline is None and patience:
                log.warning(f"{describe(error)} Trying for {patience:g} s more.")
            deadline = deadline or time.monotonic() + patience
            if time.monotonic() >= deadline:
                raise OutageError(describe(error)) from None
            time.sleep(ROUND_SECONDS)
