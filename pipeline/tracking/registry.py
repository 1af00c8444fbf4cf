"""Registers a trained model, and fetches one by its URI."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.model_spec import MANIFEST
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.locations import Folder, absolute, is_remote
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.outbox import retrying
from crossfuse.pipeline.tracking.packaging import DATA_FOLDER, packaging
from crossfuse.pipeline.tracking.store import (
    NOT_FOUND,
    Client,
    RunInfo,
    connect,
    create_model,
    every_page,
    is_unity_catalog,
    mlflow_errors,
    registry_tags,
    require_embedded_store,
)
from crossfuse.pipeline.train.run_record import Record

ARTIFACT = "model"
COPYING_THREADS = 4


def register(
    client: Client,
    run: RunInfo,
    record: Record,
    files: Mapping[str, Callable[[], bytes | memoryview]],
    patience: float,
) -> str:
    """Stores a model's files in the run, and gives the URI of its version. Safe to repeat.

    Each request has `patience` of its own, so an outage doesn't undo a long copy.
    """
    if uri := retrying(partial(_registered_as, client, run, record.config["name"]), patience):
        return uri

    def store(path: str) -> None:
        retrying(lambda: artifacts.put(client, run, f"{ARTIFACT}/{path}", every[path]()), patience)

    target = TypeAdapter(Target).validate_python(
        json.loads(bytes(retrying(files[MANIFEST], patience)))["target"]
    )
    features, model_type = list(record.config["features"]), record.config["model"]["type"]
    with packaging(features, model_type, target) as around:
        every = around | {f"{DATA_FOLDER}/{name}": read for name, read in files.items()}
        with ThreadPoolExecutor(COPYING_THREADS) as pool:
            list(pool.map(store, every))
    return retrying(partial(_create_version, client, run, record), patience)


def _registered_as(client: Client, run: RunInfo, name: str) -> str | None:
    # Unity Catalog searches by name alone.
    own = f"name = {name!r}" if is_unity_catalog() else f"run_id = '{run.run_id}'"
    versions = every_page(client.search_model_versions, own)
    found = (v.version for v in versions if (v.name, v.run_id) == (name, run.run_id))
    return next((f"models:/{name}/{version}" for version in found), None)


def _create_version(client: Client, run: RunInfo, record: Record) -> str:
    name = record.config["name"]
    if uri := _registered_as(client, run, name):
        return uri
    create_model(client, name)
    source, tags = f"{run.artifact_uri}/{ARTIFACT}", {"model.type": record.config["model"]["type"]}
    tags = registry_tags(tags | (record.night.version_tags if record.night else {}))
    return f"models:/{name}/{client.create_model_version(name, source, run.run_id, tags).version}"


@contextmanager
def open_model(model: str | Path) -> Iterator[Predictor]:
    """Opens a `models:/` or `runs:/` URI, or a folder that holds a model."""
    with local_copy(str(model)) as path:
        yield Predictor(_model_folder(path, str(model)))


@contextmanager
def local_copy(model: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        if model.startswith(("models:/", "runs:/")):
            yield _download(model, Path(scratch))
        elif is_remote(model):
            Folder(absolute(model)).download(Path(scratch))
            yield Path(scratch)
        else:
            yield Path(absolute(model))


def _model_folder(path: Path, name: str) -> Path:
    for folder in (path, path / DATA_FOLDER):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(
        f"{name} is not a crossfuse model. Give a model's folder, or a URI like models:/NAME/1."
    )


def pinned(model: str) -> str:
    """Names the version behind an alias, which may move while several workers open it."""
    if not model.startswith("models:/"):
        return model if model.startswith("runs:/") else absolute(model)
    with _finding(model) as client:
        return "models:/{}/{}".format(*registered_version(client, model))


def _download(uri: str, into: Path) -> Path:
    with _finding(uri) as client:
        return _fetch(client, uri, into)


@contextmanager
def _finding(uri: str) -> Iterator[Client]:
    require_embedded_store(f"{uri} can't be found")
    with mlflow_errors():
        from mlflow.exceptions import MlflowException

        client = connect()
        try:
            yield client
        except MlflowException as error:
            if error.error_code not in NOT_FOUND and "Not a proper" not in error.message:
                raise
            names = ", ".join(
                model.name + "".join(f" @{alias}" for alias in model.aliases)
                for model in client.search_registered_models(max_results=10)
            )
            raise InputError(
                f"{uri} can't be found: {error.message.rstrip('.')}. "
                f"Registered models: {names or 'none'}."
            ) from None


def _fetch(client: Client, uri: str, into: Path) -> Path:
    """Resolves the URI with our client: `download_artifacts` would ask MLflow's default store."""
    if uri.startswith("runs:/"):
        run_id, _, path = uri.removeprefix("runs:/").partition("/")
        source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
    elif is_unity_catalog():
        # Its storage opens only to the short-lived keys that MLflow asks it for.
        source = "models:/{}/{}".format(*registered_version(client, uri))
    else:
        source = client.get_model_version_download_uri(*registered_version(client, uri))
    return artifacts.fetch(client, source, into)


def registered_version(client: Client, uri: str) -> tuple[str, str]:
    """The name and the version that a `models:/` URI stands for."""
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    name, *number = get_model_name_and_version(client, uri)
    if not number:
        raise InputError(f"{uri} names no version. Write {uri}/1, {uri}/latest or {uri}@ALIAS.")
    return name, str(number[0])
