"""Profiles a few of the first worker's steps, for `--profile`."""

import gzip
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch

from crossfuse.pipeline.train.events import Traced

# The first steps fill caches and compile.
SKIPPED_STEPS, TRACED_STEPS = 10, 5

Item = TypeVar("Item")


def traced(batches: Iterable[Item], steps: int, report: Callable[[Traced], None]) -> Iterator[Item]:
    """Yields the `steps` batches, and profiles five of them."""
    remaining = iter(batches)
    yield from islice(remaining, min(SKIPPED_STEPS, max(steps - TRACED_STEPS, 0)))
    with torch.profiler.profile(record_shapes=True) as profile:
        yield from islice(remaining, TRACED_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        report(Traced(gzip.compress(Path(folder, "trace.json").read_bytes())))
    yield from remaining
