"""Runs this folder's tests with torch's and FBGEMM's CUDA builds, on a stand-in for the driver."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
DRIVER = Path(os.environ.get("NULL_DRIVER", HERE.parents[2] / "shared/gpu/null")).resolve()

if __name__ == "__main__":
    if os.environ.get("TEST_DEVICE") == "null":
        import pytest

        sys.exit(pytest.main([str(HERE), *sys.argv[1:]]))
    elif (DRIVER / "run").exists():
        os.environ.update(TEST_DEVICE="null", NULL_GPUS="2")
        os.execv(DRIVER / "run", ["run", os.path.relpath(__file__, DRIVER), *sys.argv[1:]])
    else:
        print(f"Skipped: there is no stand-in CUDA driver in {DRIVER}. NULL_DRIVER names another.")
