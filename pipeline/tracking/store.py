"""The MLflow store: the server at MLFLOW_TRACKING_URI, or SQLite under CROSSFUSE_HOME."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote

from crossfuse.pipeline.credentials import redacted
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.files import home

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.store.entities import PagedList

Found = TypeVar("Found")

# Starts the log line that names a job's run. `submit` reads it.
RUN_ANNOUNCEMENT = "MLflow run: "


def is_embedded() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(home()))}/mlflow.db"


def run_link(experiment_id: str, run_id: str) -> str | None:
    if not tracking_uri().startswith(("http://", "https://")):
        return None
    return f"{redacted(tracking_uri()).rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}"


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
    # We retry for ourselves. MLflow's own retries would hold a request for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")


def connect() -> "MlflowClient":
    keep_mlflow_local()
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.WARNING)
    uri = tracking_uri()
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    if not is_embedded():
        return MlflowClient(uri, registry)
    home().mkdir(parents=True, exist_ok=True)
    # The first client creates the tables, and two doing that at once leave them half made.
    with (home() / "mlflow.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return MlflowClient(uri, registry)


@contextmanager
def mlflow_errors() -> Iterator[None]:
    keep_mlflow_local()
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        raise RunError(describe(error)) from None


def is_refusal(error: Exception) -> bool:
    """Whether the store understood a request and turned it down, so that asking again is idle."""
    status = getattr(error, "get_http_status_code", lambda: 500)()
    return isinstance(error, InputError) or (status < 500 and status not in (408, 429))


def describe(error: Exception) -> str:
    if isinstance(error, InputError | RunError):
        return redacted(str(error))
    store = f"under {home()}" if is_embedded() else f"at {tracking_uri()}"
    text = " ".join(str(error).split()).rstrip(".")
    if "Max retries exceeded" in text:
        return redacted(f"The MLflow store {store} doesn't answer.")
    return redacted(f"The MLflow store {store} failed: {text}")[:600] + "."


def every_page(search: "Callable[..., PagedList[Found]]", *arguments: str) -> list[Found]:
    found = list(page := search(*arguments))
    while page.token:
        found += (page := search(*arguments, page_token=page.token))
    return found
