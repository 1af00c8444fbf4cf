"""Finds or starts Ray."""

import json
import logging
import os
import signal
import site
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray
import torch

from crossfuse.models.catalog import code_to_ship
from crossfuse.pipeline.cluster.capacity import wants_gpu
from crossfuse.pipeline.cluster.ray_private import create_auth_token, loopback_only, usable_cpus
from crossfuse.pipeline.cluster.running_ray import has_cluster
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.storage.local_files import RAY_JOB_VARIABLE
from crossfuse.pipeline.system.process import collector_paused, environment, keeping_handler
from crossfuse.pipeline.system.versions import installed_versions
from crossfuse.pipeline.tables.description import check_device_options

# Batches never pass through the object store, so it needs little of its usual 30% of memory.
OBJECT_STORE_BYTES = 256 << 20
_SETUP_HOOK = "crossfuse.pipeline.system.process.collect_garbage_rarely"
_STAY_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
_START_QUICKLY = {
    # Ray Train can't use processes that were started ahead of it.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


def check_local_machine(config: Config) -> None:
    """If the workers will run here, refuses GPUs, libraries or options that this machine lacks."""
    if has_cluster():
        return
    gpus, workers = torch.cuda.device_count(), config.cluster.workers or config.cluster.min_workers
    use_gpu = wants_gpu(config.cluster, gpus)
    if use_gpu and gpus < workers:
        raise InputError(
            f"{workers} worker(s) need a GPU each, and torch sees {gpus}. Set "
            "cluster.device=cpu or fewer cluster.workers, or run `crossfuse doctor`."
        )
    check_device_options(config, use_gpu)
    if problems := installed_versions().problems(use_gpu):
        raise RunError(problems[0])


@contextmanager
def ray_session(workers: int | None, *model_types: str) -> Iterator[None]:
    """Uses the process's Ray if it has one, else RAY_ADDRESS, else a private local Ray."""
    if ray.is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="crossfuse-") as ray_home:
        others = set(psutil.Process().children())
        try:
            with keeping_handler(signal.SIGTERM):
                if address := os.environ.get("RAY_ADDRESS"):
                    _connect(address, model_types)
                else:
                    _start_embedded(workers or 1, Path(ray_home))
            yield
        finally:
            _shut_down(set(psutil.Process().children()) - others)


def _shut_down(children: set[psutil.Process]) -> None:
    """Stops Ray, and kills its raylet's children: an agent that is starting would stay alive."""
    helpers: list[psutil.Process] = []
    for child in children:
        with suppress(psutil.NoSuchProcess):
            helpers += [child, *child.children(recursive=True)] if child.name() == "raylet" else []
    # Ray exits the process if another thread's collection frees an ObjectRef while it shuts down.
    with collector_paused():
        ray.shutdown()
    for helper in helpers:
        with suppress(psutil.NoSuchProcess):
            helper.kill()


def _connect(address: str, model_types: Sequence[str]) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, but must be `auto` or the head's host:port. To send a job "
            "to that address, use `crossfuse submit`."
        )
    # Ray refuses a driver that sets a field that its job has set.
    submitted = json.loads(os.environ.get(RAY_JOB_VARIABLE, "{}")).get("runtime_env", {})
    code = {} if submitted.get("py_modules") else {"py_modules": code_to_ship(model_types)}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, runtime_env=code)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise RunError(f"Can't join the Ray cluster at RAY_ADDRESS={address}: {error}") from None


def _start_embedded(workers: int, home: Path) -> None:
    real_home = Path.home()
    # Ray asks the cloud metadata addresses where it is running, even with usage statistics off,
    # unless this file is in the home folder. Its processes keep that home; the workers don't.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    startup = {
        **_STAY_LOCAL,
        **_START_QUICKLY,
        # By default Ray lowers its workers' priority, and one busy neighbour then starves them.
        "RAY_worker_niceness": "0",
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    # All of Ray's processes must find the same token, which it keeps in the real home.
    create_auth_token()
    token = real_home / ".ray" / "auth_token"
    if token.exists() and not os.environ.get("RAY_AUTH_TOKEN_PATH"):
        startup["RAY_AUTH_TOKEN_PATH"] = str(token)
    # The watcher is one more process to start, and nothing pre-empts a local worker.
    worker_variables = {"HOME": str(real_home), "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
    try:
        with environment(startup), loopback_only():
            ray.init(
                "local",
                num_cpus=max(usable_cpus(), workers),
                num_gpus=torch.cuda.device_count(),
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env={
                    "env_vars": worker_variables,
                    "worker_process_setup_hook": _SETUP_HOOK,
                },
            )
    # Ray reports a start that timed out with a bare Exception.
    except Exception as error:
        raise RunError(f"Ray did not start on this machine: {str(error).strip()}") from error
