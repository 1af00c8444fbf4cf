"""The MLflow store: the server at MLFLOW_TRACKING_URI, or SQLite under CROSSFUSE_HOME."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import quote

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.files import home

if TYPE_CHECKING:
    from mlflow import MlflowClient


def is_embedded() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(home()))}/mlflow.db"


def require_embedded_store(problem: str) -> None:
    """Reading must not create an empty store in whichever folder the user happens to be."""
    if is_embedded() and not (home() / "mlflow.db").exists():
        raise InputError(
            f"{problem}: {home()} holds no runs. Work in the folder where you trained, or set "
            "CROSSFUSE_HOME or MLFLOW_TRACKING_URI."
        )


def keep_mlflow_local() -> None:
    """Call before importing MLflow, which otherwise reports its use and fetches a catalog."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")


def connect() -> "MlflowClient":
    keep_mlflow_local()
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.WARNING)
    uri = tracking_uri()
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    if not is_embedded():
        with mlflow_errors():
            return MlflowClient(uri, registry)
    home().mkdir(parents=True, exist_ok=True)
    # The first client creates the tables, and two doing that at once leave them half made.
    with (home() / "mlflow.lock").open("w") as lock, mlflow_errors():
        fcntl.flock(lock, fcntl.LOCK_EX)
        return MlflowClient(uri, registry)


@contextmanager
def mlflow_errors() -> Iterator[None]:
    keep_mlflow_local()
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        store = f"under {home()}" if is_embedded() else "at MLFLOW_TRACKING_URI"
        raise RunError(f"The MLflow store {store} failed: {error.message}") from None
