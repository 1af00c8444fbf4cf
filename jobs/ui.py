"""`crossfuse ui`"""

import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.tracking import store

HOST = "127.0.0.1"

log = logging.getLogger(__name__)


def ui(port: int = 5000) -> None:
    """Serves the MLflow UI to this machine only, until it is interrupted."""
    uri = store.tracking_uri()
    if uri.startswith(("http://", "https://")):
        log.warning("MLFLOW_TRACKING_URI names a server that has its own UI. Open that address.")
        return
    store.require_embedded_store("There is nothing to show")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except (OSError, OverflowError) as error:
            raise InputError(f"Port {port} can't be used ({error}). Try another --port.") from None

    store.keep_mlflow_local()
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    command += ["--artifacts-destination", (home() / "artifacts").as_uri()]
    # The URI goes by the environment, since it may hold a password. Background jobs serve only
    # MLflow's LLM features, and cost several processes.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log.info(f"MLflow is starting at http://{HOST}:{port}. Ctrl-C stops it.")
    with psutil.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            status = server.wait()
        finally:
            _stop(server)
    if status:
        raise RunError(f"The MLflow server stopped with status {status}.")


def _stop(server: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        processes = [*server.children(recursive=True), server]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        psutil.wait_procs(processes, timeout=10)
