"""A run's artifacts: through pyarrow, or through MLflow where only it knows the way."""

import tempfile
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
from urllib.request import url2pathname

from crossfuse.pipeline.storage.credentials import MLFLOW_S3_VARIABLES, values_of
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.tracking.store import Client, RunInfo, registry_uri


def put(client: Client, run: RunInfo, name: str, contents: bytes | memoryview) -> None:
    path = PurePosixPath(name)
    if folder := _as_folder(run.artifact_uri):
        folder.write(name, contents)
        return
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, path.name).write_bytes(contents)
        parent = str(path.parent) if path.parent.name else None
        client.log_artifact(run.run_id, f"{scratch}/{path.name}", parent)


def get(client: Client, run: RunInfo, name: str) -> bytes | None:
    """A file at the top of the run's artifacts, if it is there."""
    if folder := _as_folder(run.artifact_uri):
        return folder.read(name) if name in folder.names() else None
    if name not in (entry.path for entry in client.list_artifacts(run.run_id)):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        return Path(client.download_artifacts(run.run_id, name, scratch)).read_bytes()


def remove_folder(client: Client, run: RunInfo, name: str) -> None:
    if folder := _as_folder(run.artifact_uri):
        (folder / name).remove()
        return
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(run.artifact_uri, client.tracking_uri).delete_artifacts(name)


def fetch(client: Client, uri: str, into: Path) -> Path:
    """Downloads an artifact folder, and gives its path. A local one is used where it is."""
    if (folder := _as_folder(uri.rstrip("/"))) and is_local(uri):
        return Path(folder.location)
    if folder:
        folder.download(into)
        return into
    from mlflow.artifacts import download_artifacts

    stores = {"tracking_uri": client.tracking_uri, "registry_uri": registry_uri()}
    return Path(download_artifacts(uri, dst_path=str(into), **stores))


def is_local(uri: str) -> bool:
    return uri.startswith(("file:", "/"))


def _as_folder(uri: str) -> Folder | None:
    if uri.startswith("file:"):
        return Folder(url2pathname(urlparse(uri).path))
    is_plain_s3 = uri.startswith("s3://") and not values_of(MLFLOW_S3_VARIABLES)
    return Folder(uri) if is_plain_s3 or uri.startswith("/") else None
