"""Where the archives of stored formats are, and the folder that each was made in."""

import fcntl
import os
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

ARCHIVES = Path(__file__).with_name("formats")


@contextmanager
def project(number):
    """Always the same folder, since runs and MLflow's store hold absolute paths."""
    root = Path(f"/tmp/crossfuse-format-{number}")
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        try:
            with chdir(root), patch.dict(os.environ, CROSSFUSE_HOME=str(root / "home")):
                yield root
        finally:
            shutil.rmtree(root)


def unless_never_read(file):
    return None if Path(file.name).suffix in (".pyc", ".png", ".html") else file
