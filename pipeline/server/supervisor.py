"""Runs uvicorn's worker processes on one socket, and follows the alias beside them."""

import gc
import logging
import socket
import tempfile
import threading
from contextlib import ExitStack, closing
from ipaddress import ip_address
from pathlib import Path

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import SIGNALS, Multiprocess, Process

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.server.follower import Follower
from crossfuse.pipeline.server.state import STATE_VARIABLE, TOKEN_VARIABLE, Limits
from crossfuse.pipeline.system.process import environment, keeping_handler

POLL_SECONDS = 2.0
# For the requests that a worker holds when it stops listening.
FINISHING_SECONDS = 20
# Longer than load balancers keep an idle connection, or they would send on one that we are closing.
KEEP_ALIVE_SECONDS = 620
UNRESPONSIVE_SECONDS = 60

log = logging.getLogger(__name__)


class _Workers(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # With a worker's end of its pipe open here too, a death during a ping would go unnoticed
        # until the ping timed out.
        for process in self.processes:
            process.child_conn.close()
        super().keep_subprocess_alive()


def supervise(
    model: str, host: str, port: int, workers: int, limits: Limits, drain_seconds: int, token: str
) -> None:
    """Returns once a SIGTERM or SIGINT has drained the workers."""
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(host, port))
        if not token and not ip_address(listener.getsockname()[0]).is_loopback:
            log.warning(f"Any host that reaches this port can score. Set {TOKEN_VARIABLE}.")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="crossfuse-")))
        variables = {STATE_VARIABLE: f"{folder}/state.json", TOKEN_VARIABLE: token}
        # A worker is one core's work: more threads would only contend with the other workers.
        variables |= {"PROMETHEUS_MULTIPROC_DIR": str(folder), "OMP_NUM_THREADS": "1"}
        stack.enter_context(environment(variables))
        follower = stack.enter_context(closing(Follower(model, limits)))
        config = uvicorn.Config(
            # By name, so that a worker answers the supervisor while it imports torch.
            "crossfuse.pipeline.server.app:create_app",
            factory=True,
            workers=workers,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=drain_seconds,
            timeout_graceful_shutdown=FINISHING_SECONDS,
            timeout_worker_healthcheck=UNRESPONSIVE_SECONDS,
        )
        for number in SIGNALS:
            stack.enter_context(keeping_handler(number))
        processes = _Workers(config, [listener])
        stack.callback(processes.should_exit.set)
        has_failed = threading.Event()
        arguments = follower, listener, processes, has_failed
        threading.Thread(target=_follow, args=arguments, daemon=True).start()
        processes.run()
    if has_failed.is_set() or STARTUP_FAILURE in [each.exitcode for each in processes.processes]:
        raise RunError("A worker could not start. Its log is above.")


def _bound(host: str, port: int) -> socket.socket:
    """It refuses connections until a worker has loaded the model, and listens."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's algorithm off only for a socket that names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"{host}:{port} can't be used ({error}). Try another --port.") from None
    return listener


def _follow(
    follower: Follower,
    listener: socket.socket,
    processes: Multiprocess,
    has_failed: threading.Event,
) -> None:
    ending, started = processes.should_exit, set[Process]()
    while not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        started.update(processes.processes)
        # uvicorn would replace it for ever, as when another program has taken the port meanwhile.
        if any(process.exitcode for process in started) and not ending.is_set():
            has_failed.set()
            ending.set()
        if ending.wait(0.1):
            return
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info(f"Serving {follower.state.model_uri} at {address}. {address}/docs has the requests.")
    while follower.moves and not ending.wait(POLL_SECONDS):
        before = follower.state
        try:
            follower.look()
        except OSError as error:
            log.warning(f"The workers can't be told of the alias: {error}")
        if follower.state.model_uri != before.model_uri:
            gc.collect()
