"""Settings for the interpreter and the scheduler. It is imported early, so it must stay light."""

import ctypes
import gc
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil

# Waiting for another worker to save is no fault. The driver decides when a worker is stuck.
COLLECTIVE_TIMEOUT = timedelta(hours=24)


def collect_garbage_rarely() -> None:
    """At Python's default threshold, the collector takes a quarter of the time to import torch."""
    gc.set_threshold(100_000)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory, which the next step would fault in again."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 512 << 20)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def stop_preempting() -> None:
    """Keeps this process's threads from interrupting a running thread when they wake.

    When every core is busy, gloo's network thread interrupts the thread that holds its lock and
    then spins. Batch scheduling halves the time of a small collective.
    """
    for thread in psutil.Process().threads():
        with suppress(OSError):
            os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def keeping_handler(number: signal.Signals) -> Iterator[None]:
    """Restores a signal's handler after the block, since Ray and uvicorn leave their own."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)
