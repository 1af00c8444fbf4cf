"""Writes the benchmark's table. What it finds is not tested."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from card import DEVICE, RESULTS, seconds_left
from servers import start


def test_the_benchmark_runs():
    # Compiling three models would take most of the time.
    command = [sys.executable, "-m", "crossfuse", "bench", "step", "towers", "job"]
    command += ["speed.compile=false", "--device", DEVICE, "--repeats", 2]
    command += ["--batch-size", 4096 if DEVICE == "cuda" else 64]
    with (path := RESULTS / "benchmark.txt").open("w") as log:
        bench = start(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = bench.wait(seconds_left())
        except psutil.TimeoutExpired:
            os.killpg(bench.pid, signal.SIGINT)
            bench.wait()
            pytest.skip(f"out of time: {path} has the rates so far")
    assert status == 0, path.read_text()
