"""The device under test, where the results go, and the time that is left."""

import os
import time
from pathlib import Path

import pytest
import torch

# `cpu` rehearses the run on a machine without a card.
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
WORKERS = torch.cuda.device_count() if DEVICE == "cuda" else 2
RESULTS = Path(os.environ.get("RESULTS", "gpu-results")).resolve()
_END = time.monotonic() + 60 * float(os.environ.get("MINUTES", 9.5))

needs_a_card = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def seconds_left():
    return _END - time.monotonic()
