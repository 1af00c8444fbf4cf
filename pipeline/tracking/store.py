"""The MLflow store: the server at MLFLOW_TRACKING_URI, or SQLite under CROSSFUSE_HOME."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeVar
from urllib.parse import quote

from crossfuse.pipeline.errors import InputError, OutageError, RunError
from crossfuse.pipeline.storage.credentials import EXPERIMENTS_VARIABLE, redacted
from crossfuse.pipeline.storage.local_files import home

if TYPE_CHECKING:
    import mlflow
    from mlflow.store.entities import PagedList

# As text, since MLflow takes seconds to import, and must first be told to stay local.
Client: TypeAlias = "mlflow.MlflowClient"
Run: TypeAlias = "mlflow.entities.Run"
RunInfo: TypeAlias = "mlflow.entities.RunInfo"
Found = TypeVar("Found")

# Starts the log line that names a job's run. `submit` reads it.
RUN_ANNOUNCEMENT = "MLflow run: "
KEY_TAG, FOLDER_TAG, NIGHT_TAG = "crossfuse.key", "crossfuse.folder", "night.date"
NOT_FOUND = "RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND"
MAX_TEXT_LENGTH, UNITY_TAG_LENGTH = 5000, 255

log = logging.getLogger(__name__)


def is_embedded() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(home()))}/mlflow.db"


def is_databricks() -> bool:
    return tracking_uri().partition("://")[0] == "databricks"


def registry_uri() -> str:
    usual = tracking_uri()
    usual = usual.replace("databricks", "databricks-uc", 1) if is_databricks() else usual
    return os.environ.get("MLFLOW_REGISTRY_URI") or usual


def is_unity_catalog() -> bool:
    return registry_uri().startswith("databricks-uc")


def registry_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Tags as the registry takes them. Unity Catalog refuses a dot in a key, and a long value."""
    if not is_unity_catalog():
        return dict(tags)
    return {key.replace(".", "_"): text[:UNITY_TAG_LENGTH] for key, text in tags.items()}


def require_embedded_store(problem: str) -> None:
    """Raises InputError if there is no store to read. Connecting would create an empty one."""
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


def connect() -> Client:
    keep_mlflow_local()
    from mlflow import MlflowClient

    logging.getLogger("alembic").setLevel(logging.WARNING)
    uri, registry = tracking_uri(), registry_uri()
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


def is_outage(error: Exception) -> bool:
    """Whether a store could not be reached or is overloaded, so that asking again may work."""
    import botocore.exceptions as boto
    import requests.exceptions as http
    from sqlalchemy.exc import OperationalError

    if (status := _http_status(error)) is not None:
        # MLflow gives the status 500 to a failed connection, and also to its client's own refusals.
        is_local = type(error).__name__ == "MlflowException" and "API request to" not in str(error)
        return status in (408, 429, 503) or (status >= 500 and not is_local)
    lost = ConnectionError, TimeoutError, http.ConnectionError, http.Timeout, http.RetryError
    cut_off = http.ChunkedEncodingError, boto.ConnectionError, boto.HTTPClientError
    return isinstance(error, (OutageError, OperationalError, *cut_off, *lost))


def _http_status(error: Exception) -> int | None:
    """Of MLflow's errors, and those of requests and boto3, which its uploads raise."""
    if hasattr(error, "get_http_status_code"):
        return int(error.get_http_status_code())
    cause = error.__context__ if type(error).__name__ == "S3UploadFailedError" else error
    if isinstance(response := getattr(cause, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None)


def is_forbidden(error: Exception) -> bool:
    return _http_status(error) == 403


def describe(error: Exception) -> str:
    if isinstance(error, InputError | RunError):
        return redacted(str(error))
    if _http_status(error) is None and not is_outage(error):
        return redacted(f"Logging to MLflow failed: {type(error).__name__}: {error}")[:600] + "."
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


def find_run(client: Client, experiment: str, key: str) -> "Run | None":
    return next(iter(client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'")), None)


def create_model(client: Client, name: str) -> None:
    """Unless the registry has it."""
    from mlflow.exceptions import MlflowException

    if is_unity_catalog() and name.count(".") != 2:
        raise InputError(f"In Unity Catalog, `name` is CATALOG.SCHEMA.MODEL, and not {name!r}.")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise


def experiment_id(client: Client, name: str) -> str:
    from mlflow.exceptions import MlflowException

    if is_databricks():
        name = f"{os.environ.get(EXPERIMENTS_VARIABLE, '/Shared').rstrip('/')}/{name}"
    if client.get_experiment_by_name(name) is None:
        # Without a location, an embedded store puts artifacts in the working folder.
        location = (home() / "artifacts").as_uri() if is_embedded() else None
        try:
            return client.create_experiment(name, artifact_location=location)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage == "deleted":
        raise InputError(
            f"The MLflow experiment {name!r} was deleted. Set another `name`, or restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment.experiment_id


def announce_run(run: RunInfo) -> None:
    """Logs the run's link or, for a store without a UI, its id."""
    server, path = redacted(tracking_uri()).rstrip("/"), f"{run.experiment_id}/runs/{run.run_id}"
    is_http = server.startswith(("http://", "https://"))
    log.info(RUN_ANNOUNCEMENT + (f"{server}/#/experiments/{path}" if is_http else run.run_id))
