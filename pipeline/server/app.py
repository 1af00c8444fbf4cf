"""A worker's routes. One thread scores, which leaves the event loop free for probes and 503s."""

import asyncio
import gc
import hmac
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from http import HTTPStatus
from itertools import count
from types import FrameType

import pydantic_core
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.server import openapi
from crossfuse.pipeline.server.bodies import READERS_LOGGERS, Answers, Scorer
from crossfuse.pipeline.server.metrics import Metrics
from crossfuse.pipeline.server.row_limit import TooLargeError
from crossfuse.pipeline.server.served import ServedModel
from crossfuse.pipeline.server.state import TOKEN_VARIABLE

# A client that stalls holds a place in the queue.
BODY_SECONDS = 20
# A kept connection stays with one worker. A busy one has a client reconnect now and then, so that
# the load spreads to idle workers and new pods.
QUEUED_PER_RECONNECT = 20
Reader = Callable[[Scorer, bytes], Answers]
_READERS: dict[str, Reader] = {
    "application/json": Scorer.json,
    "text/csv": Scorer.csv,
    "application/vnd.apache.parquet": Scorer.parquet,
    # What curl says of a body, unless it is told otherwise.
    "application/x-www-form-urlencoded": Scorer.json,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


def create_app() -> Starlette:
    logging.basicConfig(format="worker %(process)d: %(message)s")
    # Their warnings are about a request's rows, and would let one client fill the log.
    for logger in READERS_LOGGERS:
        logger.propagate = False
    worker = _Worker()
    routes = [
        Route("/rank", worker.score, methods=["POST"]),
        Route("/invocations", worker.score, methods=["POST"]),
        Route("/health", worker.liveness),
        *(Route(path, worker.readiness) for path in ("/ready", "/ping")),
        Route("/metrics", worker.metrics),
        *(Route(path, worker.docs) for path in ("/docs", "/openapi.json")),
    ]
    return Starlette(
        routes=routes, lifespan=worker.lifespan, exception_handlers={HTTPException: worker.refuse}
    )


class _Worker:
    def __init__(self) -> None:
        self._token = os.fsencode(os.environ[TOKEN_VARIABLE])
        self._thread, self._held, self._is_draining = ThreadPoolExecutor(1), 0, False
        self._queued = count(1)

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        # The collector needn't walk the libraries' objects again, while requests wait.
        gc.freeze()
        self._model = ServedModel()
        self._metrics, self._limits = Metrics(self._model), self._model.state.limits
        stop = signal.getsignal(signal.SIGTERM)

        def drain(number: int, frame: FrameType | None) -> None:
            self._is_draining = True
            if callable(stop):
                stop(number, frame)

        signal.signal(signal.SIGTERM, drain)
        yield

    async def score(self, request: Request) -> Response:
        began = time.perf_counter()
        try:
            response = await self._admitted(request)
        except HTTPException as refusal:
            response = await self.refuse(request, refusal)
        # After a refusal, the client may still be sending, and would lose the answer.
        is_busy = self._held and response.status_code == 200
        if is_busy and next(self._queued) % QUEUED_PER_RECONNECT == 0:
            response.headers["Connection"] = "close"
        seconds = time.perf_counter() - began
        self._metrics.count_request(request.scope["path"], response.status_code, seconds)
        return response

    async def liveness(self, request: Request) -> Response:
        return self._answer(request, {"status": "alive"})

    async def readiness(self, request: Request) -> Response:
        if self._is_draining:
            raise HTTPException(503, "The server is stopping.")
        return self._answer(request, {"status": "ready"})

    async def metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(self._metrics.page(), media_type=CONTENT_TYPE_LATEST)

    async def docs(self, request: Request) -> Response:
        self._authorise(request)
        arguments = self._model.version, self._limits, bool(self._token)
        if request.scope["path"] == "/docs":
            return HTMLResponse(openapi.page(*arguments))
        return _json(openapi.description(*arguments))

    async def refuse(self, request: Request, refusal: Exception) -> Response:
        assert isinstance(refusal, HTTPException)
        status = refusal.status_code
        response = self._answer(request, _error(status, refusal.detail), status)
        response.headers.update({**_HEADERS.get(status, {}), **(refusal.headers or {})})
        return response

    async def _admitted(self, request: Request) -> Response:
        self._authorise(request)
        read = Scorer.rank if request.scope["path"] == "/rank" else _reader(request)
        if "top_k" in request.query_params:
            raise HTTPException(400, "`top_k` goes in the body.")
        if self._held >= self._limits.queue:
            raise HTTPException(503, "The server is overloaded. Try again.")
        self._held += 1
        try:
            body = await self._body(request)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, self._scored, read, body)
        finally:
            self._held -= 1

    async def _body(self, request: Request) -> bytes:
        most, chunks, size = self._limits.bytes, [], 0
        too_large = HTTPException(413, f"The body is over the limit of {most:,} bytes.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > most:
                        raise too_large
                    chunks.append(chunk)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The body did not arrive in {BODY_SECONDS} s.") from None
        return b"".join(chunks)

    def _scored(self, read: Reader, body: bytes) -> Response:
        model_uri, predictor = self._model.version
        named, scorer = {"model_uri": model_uri}, Scorer(predictor, self._limits.rows)
        try:
            answers = read(scorer, body)
        except InputError as error:
            status = 413 if isinstance(error, TooLargeError) else 400
            return _json(named | _error(status, str(error)), status)
        except Exception:
            log.exception(f"{model_uri} failed on a request.")
            return _json(named | _error(500, "Scoring failed. The server's log says why."), 500)
        rows = zip(*(column.tolist() for column in answers.values()), strict=True)
        predictions = [dict(zip(answers, row, strict=True)) for row in rows]
        self._metrics.count_rows(len(predictions), predictor.encoders, scorer.unseen)
        return _json(named | {"predictions": predictions})

    def _answer(self, request: Request, fields: dict[str, str], status: int = 200) -> Response:
        named = {"model_uri": self._model.version.model_uri} if self._is_allowed(request) else {}
        return _json(named | fields, status)

    def _authorise(self, request: Request) -> None:
        if not self._is_allowed(request):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.")

    def _is_allowed(self, request: Request) -> bool:
        if not self._token:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_same = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        return is_same and scheme.lower() == "bearer"


def _reader(request: Request) -> Reader:
    kind = request.headers.get("content-type", "application/json").partition(";")[0]
    if (read := _READERS.get(kind.strip().lower())) is None:
        raise HTTPException(415, f"The Content-Type must be one of {', '.join([*_READERS][:-1])}.")
    return read


def _error(status: int, message: str) -> dict[str, str]:
    """In the shape of MLflow's errors."""
    return {"error_code": HTTPStatus(status).name, "message": message[:2000]}


def _json(fields: object, status: int = 200) -> Response:
    body = pydantic_core.to_json(fields, inf_nan_mode="null")
    return Response(body, status, media_type="application/json")
