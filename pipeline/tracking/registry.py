"""Registers a trained model, and fetches one by its URI."""

import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import crossfuse
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.blueprint import MANIFEST
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage import absolute, is_remote
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.store import connect, mlflow_errors, require_embedded_store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo
    from mlflow.models import ModelSignature

ARTIFACT = "model"
SERVING_PACKAGES = ("torch", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "fsspec")
_NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def register(
    client: "MlflowClient",
    run: "RunInfo",
    config: dict[str, Any],
    files: Iterable[tuple[str, bytes]],
) -> str:
    """Stores a model's files in the run, and gives the URI of its version. Safe to repeat."""
    from mlflow.exceptions import MlflowException

    name = config["name"]
    for found in client.search_model_versions(f"run_id = '{run.run_id}'"):
        if found.name == name:
            return f"models:/{name}/{found.version}"
    for path, contents in _packaging(list(config["features"])):
        artifacts.put(client, run, f"{ARTIFACT}/{path}", contents)
    for path, contents in files:
        artifacts.put(client, run, f"{ARTIFACT}/data/{ARTIFACT}/{path}", contents)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source, tags = f"{run.artifact_uri}/{ARTIFACT}", {"model.type": config["model"]["type"]}
    return f"models:/{name}/{client.create_model_version(name, source, run.run_id, tags).version}"


def _packaging(columns: list[str]) -> Iterator[tuple[str, bytes]]:
    """What MLflow needs around the model's own files, which may not fit the driver's disk."""
    import mlflow.pyfunc

    with tempfile.TemporaryDirectory() as scratch:
        packaged, no_weights = Path(scratch, "packaged"), Path(scratch, ARTIFACT)
        no_weights.mkdir()
        with warnings.catch_warnings():
            # An example would put a user's row in the registry.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            mlflow.pyfunc.save_model(
                str(packaged),
                loader_module="crossfuse.pipeline.serve.flavor",
                data_path=str(no_weights),
                code_paths=[str(_copy_code(Path(scratch, "crossfuse")))],
                signature=_signature(columns),
                # Without the local part of a version such as 2.13.0+cpu, which PyPI doesn't have.
                pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in SERVING_PACKAGES],
            )
        for path in packaged.rglob("*"):
            if path.is_file():
                yield str(path.relative_to(packaged)), path.read_bytes()


def _copy_code(package: Path) -> Path:
    """The model carries the code that scores it, so it loads where crossfuse isn't installed."""
    unused = shutil.ignore_patterns("__pycache__", "jobs", "train", "tracking", "__main__.py")
    return shutil.copytree(Path(crossfuse.__file__).parent, package, ignore=unused)


def _signature(columns: list[str]) -> "ModelSignature":
    """Names the raw columns, and leaves their types to the encoders.

    MLflow would refuse int64 for a double, and an integer column that a null has turned to floats.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    inputs = Schema([ColSpec(AnyType(), column, required=False) for column in columns])
    return ModelSignature(inputs, Schema([ColSpec("double", "score")]))


@contextmanager
def open_model(model: str | Path) -> Iterator[Predictor]:
    """Opens a `models:/` or `runs:/` URI, or a folder that holds a model."""
    name = str(model)
    with tempfile.TemporaryDirectory() as scratch:
        if name.startswith(("models:/", "runs:/")):
            path = _download(name, Path(scratch))
        elif is_remote(name):
            path = artifacts.fetch(absolute(name), Path(scratch))
        else:
            path = Path(absolute(name))
        yield Predictor(_model_folder(path, name))


def _model_folder(path: Path, name: str) -> Path:
    for folder in (path, path / "data" / ARTIFACT):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(
        f"{name} is not a crossfuse model. Give a model's folder, or a URI like models:/NAME/1."
    )


def _download(uri: str, into: Path) -> Path:
    require_embedded_store(f"{uri} can't be found")
    with mlflow_errors():
        from mlflow.exceptions import MlflowException

        client = connect()
        try:
            return _fetch(client, uri, into)
        except MlflowException as error:
            if error.error_code not in _NOT_FOUND and "Not a proper" not in error.message:
                raise
            names = ", ".join(
                model.name for model in client.search_registered_models(max_results=10)
            )
            raise InputError(
                f"{uri} can't be found: {error.message.rstrip('.')}. "
                f"Registered models: {names or 'none'}."
            ) from None


def _fetch(client: "MlflowClient", uri: str, into: Path) -> Path:
    """Resolves the URI with our client: `download_artifacts` would ask MLflow's default store."""
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    if uri.startswith("runs:/"):
        run_id, _, path = uri.removeprefix("runs:/").partition("/")
        source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
    else:
        name, *number = get_model_name_and_version(client, uri)
        if not number:
            raise InputError(f"{uri} names no version. Write {uri}/1, {uri}/latest or {uri}@ALIAS.")
        source = client.get_model_version_download_uri(name, number[0])
    return artifacts.fetch(source, into, client.tracking_uri)
