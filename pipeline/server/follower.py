"""Follows an alias: fetches and checks each version that it names, and offers it to the workers."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.server.state import Limits, State, write_state
from crossfuse.pipeline.server.warm_up import warm_up
from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.tracking.registry import open_model, pinned

# A version that failed may be large, so it isn't fetched again at every look.
RETRY_SECONDS = 30.0

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, model: str, limits: Limits) -> None:
        self._model, self._download = model, ExitStack()
        self._columns: set[str] | None = None
        self._failed: tuple[str, float] | None = None
        self._problem = ""
        uri = pinned(model)
        self.moves = model.startswith("models:/") and uri != model
        self.state = State(limits, "", "")
        self._take(uri)

    def close(self) -> None:
        self._download.close()

    def look(self) -> None:
        """Whatever goes wrong, the workers keep the version that they have."""
        try:
            uri = pinned(self._model)
        except Exception as error:
            self._fail(f"{self._model} can't be looked up", error, isinstance(error, InputError))
            return
        if uri == self.state.model_uri:
            self._publish(replace(self.state, is_current=True, is_registry_up=True))
        elif self._failed and self._failed[0] == uri and time.monotonic() < self._failed[1]:
            self._publish(replace(self.state, is_registry_up=True))
        else:
            try:
                self._take(uri)
                log.info(f"Now serving {uri}")
            except Exception as error:
                self._failed = uri, time.monotonic() + RETRY_SECONDS
                self._fail(f"{uri} can't be served", error, True)

    def _take(self, uri: str) -> None:
        with ExitStack() as download:
            warm_up(predictor := download.enter_context(open_model(uri)))
            self._problem, self._failed = "", None
            place = str(predictor.path.absolute())
            self._publish(
                State(self.state.limits, redacted(uri), place, failures=self.state.failures)
            )
            # The workers' mappings outlive the names of the old files.
            self._download.close()
            self._download = download.pop_all()
        columns = {*predictor.encoders.roles}
        if self._columns is not None and (added := sorted(columns - self._columns)):
            log.warning(f"{uri} reads new columns, which every request must now have: {added}")
        self._columns = columns

    def _fail(self, what: str, error: Exception, is_registry_up: bool) -> None:
        if what != self._problem:
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            log.warning(f"{what}: {cause}. Still serving {self.state.model_uri}.")
        self._problem, failures = what, self.state.failures + 1
        self._publish(
            replace(self.state, is_current=False, is_registry_up=is_registry_up, failures=failures)
        )

    def _publish(self, state: State) -> None:
        if state != self.state:
            write_state(state)
            self.state = state
        if state.is_current and self._problem:
            log.info(f"{self._model} is {state.model_uri}, which is being served.")
            self._problem = ""
