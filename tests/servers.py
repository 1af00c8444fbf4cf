"""Starts a command as a server on loopback, and ends it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests


def start(command, **options):
    """Starts one of this environment's programs, in a process group of its own."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return psutil.Popen(
        list(map(str, command)), env=os.environ | {"PATH": path}, start_new_session=True, **options
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, health_url):
    def is_ready():
        assert server.poll() is None, "the server stopped"
        with suppress(requests.ConnectionError):
            return requests.get(health_url, timeout=60).ok

    server = start(command, stdout=subprocess.DEVNULL)
    try:
        wait_until(is_ready)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)


def mlflow_server(folder, port):
    """It keeps its runs in the folder, and hands their artifacts out over HTTP."""
    command = ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", "MLFLOW_DISABLE_TELEMETRY=true"]
    command += ["MLFLOW_MODEL_CATALOG_URI=", "mlflow", "server", "--port", port, "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    command += ["--artifacts-destination", folder / "artifacts"]
    return serving(
        [*command, "--uvicorn-opts", "--log-level warning"], f"http://127.0.0.1:{port}/health"
    )
