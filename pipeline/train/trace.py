"""Looks inside some steps: a profile for `--profile`, and the origin of a backward pass's error."""

import gzip
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from torch.autograd import set_detect_anomaly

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


@contextmanager
def noting_forward_calls() -> Iterator[None]:
    """Adds to an error of the backward pass the traceback of the forward call behind it."""
    with warnings.catch_warnings(record=True) as told, set_detect_anomaly(True, False):
        try:
            yield
        except RuntimeError as error:
            error.add_note("\n".join(str(warning.message) for warning in told))
            raise
