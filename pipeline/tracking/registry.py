"""Registers a trained model, and fetches one by its URI."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlparse
from urllib.request import url2pathname

import crossfuse
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.folder import MANIFEST, ModelFolder
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.tracking.store import connect, mlflow_errors, require_embedded_store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.models import ModelSignature

ARTIFACT = "model"
SERVING_PACKAGES = ("torch", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "fsspec")
_NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def register(client: "MlflowClient", run_id: str, name: str, folder: ModelFolder) -> str:
    """Stores the model in the run, and gives the URI of its new version."""
    import mlflow.pyfunc
    from mlflow.exceptions import MlflowException

    blueprint = folder.read_blueprint()
    with tempfile.TemporaryDirectory(dir=folder.path.parent) as scratch, warnings.catch_warnings():
        # An example would put a user's row in the registry.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        packaged = Path(scratch, ARTIFACT)
        mlflow.pyfunc.save_model(
            str(packaged),
            loader_module="crossfuse.pipeline.serve.flavor",
            data_path=str(folder.path),
            code_paths=[str(_copy_code(Path(scratch, "crossfuse")))],
            signature=_signature(list(blueprint.encoders.roles)),
            # Without the local part of a version such as 2.13.0+cpu, which PyPI doesn't have.
            pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in SERVING_PACKAGES],
        )
        client.log_artifacts(run_id, str(packaged), ARTIFACT)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACT}"
    tags = {"model.type": blueprint.options.type}
    return f"models:/{name}/{client.create_model_version(name, source, run_id, tags).version}"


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
    if not str(model).startswith(("models:/", "runs:/")):
        yield Predictor(_model_folder(Path(model).expanduser(), str(model)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Predictor(_model_folder(_download(str(model), scratch), str(model)))


def _model_folder(path: Path, name: str) -> Path:
    for folder in (path, path / "data" / ARTIFACT):
        if (folder / MANIFEST).is_file():
            return folder
    raise InputError(
        f"{name} is not a crossfuse model. Give a model's folder, or a URI like models:/NAME/1."
    )


def _download(uri: str, into: str) -> Path:
    require_embedded_store(f"{uri} can't be found")
    client = connect()
    from mlflow.exceptions import MlflowException

    with mlflow_errors():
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


def _fetch(client: "MlflowClient", uri: str, into: str) -> Path:
    """Resolves the URI with our client: `download_artifacts` would ask MLflow's default store."""
    from mlflow.artifacts import download_artifacts
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    if uri.startswith("runs:/"):
        run_id, _, path = uri.removeprefix("runs:/").partition("/")
        source = f"{client.get_run(run_id).info.artifact_uri}/{path}"
    else:
        name, *number = get_model_name_and_version(client, uri)
        if not number:
            raise InputError(f"{uri} names no version. Write {uri}/1, {uri}/latest or {uri}@ALIAS.")
        source = client.get_model_version_download_uri(name, number[0])
    if source.startswith("file:"):
        return Path(url2pathname(urlparse(source).path))
    return Path(download_artifacts(source, dst_path=into, tracking_uri=client.tracking_uri))
