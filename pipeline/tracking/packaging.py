"""What MLflow needs around a model's own files: its signature, requirements and code."""

import hashlib
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import crossfuse
from crossfuse.models.catalog import BUNDLED, own_package, package_path
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.sources.flat import parents
from crossfuse.pipeline.serve.predictor import answer_names

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

DATA_FOLDER = "data/model"
SERVING_PACKAGES = ("torch", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "fsspec")
# `serve`, and all that the import contracts allow it.
_PACKAGES = "serve", "config", "data", "metrics", "storage", "system"
_SCORING_CODE = ["models/**/*.py", "pipeline/__init__.py", "pipeline/errors.py"]
_SCORING_CODE += [f"pipeline/{package}/**/*.py" for package in _PACKAGES]


@contextmanager
def packaging(
    columns: list[str], model_type: str, target: Target
) -> Iterator[dict[str, Callable[[], bytes]]]:
    """Yields a reader for each file but the weights, which may not fit the driver's disk."""
    import mlflow.pyfunc

    with tempfile.TemporaryDirectory() as scratch:
        packaged, no_weights = Path(scratch, "packaged"), Path(scratch, DATA_FOLDER)
        no_weights.mkdir(parents=True)
        code = _copy_code(Path(scratch), own_package(model_type))
        with warnings.catch_warnings():
            # An example would put a user's row in the registry.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            mlflow.pyfunc.save_model(
                str(packaged),
                loader_module=f"{code.name}.pipeline.serve.flavor",
                data_path=str(no_weights),
                code_paths=[str(code)],
                signature=_signature(columns, target),
                # Without the local part of a version such as 2.13.0+cpu, which PyPI doesn't have.
                pip_requirements=[f"{p}=={version(p).partition('+')[0]}" for p in SERVING_PACKAGES],
            )
        files = filter(Path.is_file, packaged.rglob("*"))
        yield {str(path.relative_to(packaged)): path.read_bytes for path in files}


def _copy_code(folder: Path, own: str | None) -> Path:
    """The model carries the code that scores it, so it loads where crossfuse isn't installed.

    The copy is named after its contents. MLflow puts it first on the import path, where our own
    name would hide an installed crossfuse, and the code of another release's model.
    """
    root = Path(crossfuse.__file__).parent
    paths = sorted(path for pattern in _SCORING_CODE for path in root.glob(pattern))
    sources = {path.relative_to(root): path.read_bytes() for path in paths}
    if own:
        top = package_path(own)
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            sources[Path("models", BUNDLED) / path.relative_to(top.parent)] = path.read_bytes()
    package = folder / f"crossfuse_{hashlib.sha256(b''.join(sources.values())).hexdigest()[:12]}"
    names = {"crossfuse": package.name}
    names |= {own: f"{package.name}.models.{BUNDLED}.{own}"} if own else {}
    imports = re.compile(rf"^(\s*from )({'|'.join(names)})\b".encode(), re.MULTILINE)
    for path, source in (sources | {Path("__init__.py"): b""}).items():
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        renamed = imports.sub(lambda found: found[1] + names[found[2].decode()].encode(), source)
        (package / path).write_bytes(renamed)
    return package


def _signature(columns: list[str], target: Target) -> "ModelSignature":
    """Names the raw columns, and leaves their types to the encoders.

    MLflow would refuse int64 for a double, and an integer column that a null has turned to floats.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    # MLflow drops the columns that aren't named here, and a struct arrives whole.
    names = dict.fromkeys(name for column in columns for name in (column, *parents(column)))
    inputs = Schema([ColSpec(AnyType(), name, required=False) for name in names])
    outputs = [
        ColSpec(kind, name)
        for names in answer_names(target)
        for kind, name in zip(("double", "boolean"), names, strict=True)
        if name
    ]
    return ModelSignature(inputs, Schema([*outputs]))
