"""Runs a crossfuse command, and samples the anonymous memory of its processes."""

import json
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

LOOK_SECONDS = 0.05
WORKER = "ray::RayTrainWo"


def started(*arguments, **options):
    command = [sys.executable, "-m", "crossfuse", *map(str, arguments), "--json"]
    return psutil.Popen(command, stdout=subprocess.PIPE, **options)


def samples(job, seconds=LOOK_SECONDS):
    """Yields a process, its name and its bytes, again and again until the job has ended."""
    family, listed_at = [job], 0
    while job.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if time.monotonic() - listed_at > 1:
                family, listed_at = [job, *job.children(recursive=True)], time.monotonic()
        for process in family:
            with suppress(OSError, TypeError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                size = 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])
                yield process, "driver" if process is job else status.split()[1], size
        time.sleep(seconds)
    if job.returncode:
        sys.exit(job.returncode)


def watched(*arguments):
    """Prints the peaks of the largest kinds of process, and gives the command's result."""
    job, began, peaks = started(*arguments), time.monotonic(), Counter()
    for _, name, size in samples(job):
        peaks[name] = max(peaks[name], size)
    largest = ", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in peaks.most_common(3))
    print(f"{arguments[0]}: {time.monotonic() - began:.0f} s; {largest}", flush=True)
    return json.load(job.stdout)
