"""Settings for the interpreter and the scheduler. It is imported early, so it must stay light."""

import gc
import os
from contextlib import suppress
from datetime import timedelta

import psutil

# Waiting for another worker to save is no fault. The driver decides when a worker is stuck.
COLLECTIVE_TIMEOUT = timedelta(hours=24)


def collect_garbage_rarely() -> None:
    """At Python's default threshold, the collector takes a quarter of the time to import torch."""
    gc.set_threshold(100_000)


def stop_preempting() -> None:
    """Keeps this process's threads from interrupting a running thread when they wake.

    When every core is busy, gloo's network thread interrupts the thread that holds its lock and
    then spins. Batch scheduling halves the time of a small collective.
    """
    for thread in psutil.Process().threads():
        with suppress(OSError):
            os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))
