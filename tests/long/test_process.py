"""`crossfuse train` as a process, with the Ray that it starts for itself."""

import ipaddress
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest
from samples import click_config
from servers import start, wait_until

from crossfuse.pipeline.tracking.store import connect


def is_loopback(address):
    ip = ipaddress.ip_address(address)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_local_run_stays_local_shows_a_bar_and_leaves_nothing_when_stopped(
    tmp_path, monkeypatch, stop
):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    shown = bytearray()

    def watch():
        with suppress(OSError):
            while True:
                shown.extend(os.read(screen, 4096))

    overrides = ["train.epochs=100000", "cluster.workers=2", "cluster.device=cpu"]
    job = start(["crossfuse", "train", click_config(tmp_path), *overrides], stderr=terminal)
    threading.Thread(target=watch, daemon=True).start()
    try:
        wait_until(lambda: b"epoch 2:" in shown or job.poll() is not None)
        family = [job, *job.children(recursive=True)]
        sockets = [
            s for process in family if is_running(process) for s in process.net_connections()
        ]
        assert len(sockets) > 10
        assert [s for s in sockets if not is_loopback(s.laddr.ip)] == []
        # Without this file, the dashboard's process would ask the cloud metadata addresses.
        (dashboard,) = (p for p in family if any(a.endswith("/dashboard.py") for a in p.cmdline()))
        assert "ray_bootstrap_config.yaml" in os.listdir(dashboard.environ()["HOME"])  # noqa: PTH208

        (os.killpg if stop == signal.SIGINT else os.kill)(job.pid, stop)
        assert job.wait(120) == 130
    finally:
        if job.poll() is None:
            job.kill()
        os.close(terminal)
    wait_until(lambda: not any(map(is_running, family)), seconds=30)

    text = shown.decode()
    assert all(part in text for part in ("━", "rows/s, loss 0.", " left"))
    assert "Traceback" not in text
    client = connect()
    (run,) = client.search_runs([client.get_experiment_by_name("clicks").experiment_id])
    assert run.info.status == "KILLED"
    assert client.search_registered_models() == []
    assert f"crossfuse train --resume {tmp_path}/home/runs/clicks/" in text


def test_a_ray_that_cannot_start_ends_the_job_with_its_reason(tmp_path):
    job = subprocess.run(
        [sys.executable, "-m", "crossfuse", "train", click_config(tmp_path)],
        env=os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 0.5}'},
        capture_output=True,
        text=True,
        check=False,
    )
    assert job.returncode == 1
    assert "error: Ray did not start on this machine: Resource quantities must" in job.stderr
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("crossfuse.jobs.cli.app", {"torch", "ray", "mlflow", "pyarrow"}),
        (
            "crossfuse.jobs.demos.adult, crossfuse.pipeline.cluster.launch",
            {"torchrec", "fbgemm_gpu"},
        ),
    ],
)
def test_what_the_help_and_the_driver_must_not_load(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    assert not unwanted & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
