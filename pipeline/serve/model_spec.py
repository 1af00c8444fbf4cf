"""All of a stored model but its weights. docs/architecture.md gives the format."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from crossfuse.models.catalog import own_package
from crossfuse.models.options import ModelOptions, RowShape, effective_keys
from crossfuse.pipeline.config.model import ModelConfig
from crossfuse.pipeline.data.features.derived import Derived
from crossfuse.pipeline.data.features.encoders import (
    BinsEncoder,
    Encoder,
    Encoders,
    HashEncoder,
    PiecewiseEncoder,
    ScaledEncoder,
    SharedEncoder,
    VocabularyEncoder,
)
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.array_files import arrays_in, as_safetensors
from crossfuse.pipeline.storage.locations import Folder

FORMAT = 2
MANIFEST = "model.json"
ENCODERS_FILE = "encoders.safetensors"
_ENCODER_TYPES: dict[str, type[Encoder]] = {
    "vocabulary": VocabularyEncoder,
    "hash": HashEncoder,
    "bins": BinsEncoder,
    "piecewise": PiecewiseEncoder,
    "shared": SharedEncoder,
    "scaled": ScaledEncoder,
}


@dataclass(frozen=True)
class ModelSpec:
    """A model's options, encoders and labels, and each lookup's embedding width.

    `text_ids` are the raw columns whose ids were strings, so that `2.0` or `NA` is one of them.
    `defaults` is the config's key of that name, which a warm start from this model keeps.
    """

    options: ModelOptions
    encoders: Encoders
    target: Target
    widths: tuple[int, ...]
    text_ids: tuple[str, ...] = ()
    defaults: int = 1

    @property
    def shape(self) -> RowShape:
        shape, labels = self.encoders.shape, self.target.each
        return replace(
            shape,
            widths=self.widths[: shape.lookups],
            labels=len(labels),
            losses=tuple(label.loss for label in labels),
            conditions=tuple(self.target.conditions.items()),
        )

    def linear_columns(self, lookup: int) -> int:
        return linear_columns(self.options, self.shape, lookup)

    def files(self) -> dict[str, bytes | memoryview]:
        manifest = {
            "format": FORMAT,
            "model": effective_keys(self.options),
            "target": asdict(self.target),
            "widths": self.widths,
            "text_ids": self.text_ids,
            "defaults": self.defaults,
        }
        return encoder_files(self.encoders, manifest)

    @classmethod
    def read(cls, folder: Folder, code: Path | None = None) -> "ModelSpec":
        """Reads it from a model's folder. `code` is the package that a registered model carries."""
        manifest = json.loads(folder.read(MANIFEST))
        if manifest["format"] not in range(1, FORMAT + 1):
            raise InputError(
                f"{folder} is a model of format {manifest['format']}, and this release reads "
                f"up to format {FORMAT}. Upgrade crossfuse."
            )
        try:
            options = _options(manifest["model"], code)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"The model in {folder} can't be built: {cause}.") from None
        return cls(
            options,
            read_encoders(manifest, folder.map(ENCODERS_FILE)),
            TypeAdapter(Target).validate_python(manifest["target"]),
            tuple(manifest["widths"]),
            tuple(manifest["text_ids"]),
            manifest.get("defaults", 1),
        )


def encoder_files(
    encoders: Encoders, others: Mapping[str, Any] = {}
) -> dict[str, bytes | memoryview]:
    """`others` are the manifest's further keys."""
    entries, arrays = encoder_entries(encoders)
    own = {"encoders": entries, "derived": [*map(asdict, encoders.derived)]}
    manifest = {**others, **own, "spellings": encoders.spellings}
    return {
        ENCODERS_FILE: as_safetensors(arrays),
        MANIFEST: json.dumps(manifest, indent=1).encode(),
    }


def read_encoders(manifest: dict[str, Any], arrays: bytes | memoryview) -> Encoders:
    entries = manifest["encoders"]
    for key, array in arrays_in(arrays).items():
        place, name = key.split(".")
        entries[int(place)][name] = array
    encoders: dict[str, Any] = dict.fromkeys(entry["column"] for entry in entries)
    for entry in sorted(entries, key=lambda entry: "owner" in entry):
        if "owner" in entry:
            entry["owner"] = encoders[entry["owner"]]
        encoders[entry["column"]] = _ENCODER_TYPES[entry.pop("type")](**entry)
    derived = [Derived(**made) for made in manifest["derived"]]
    return Encoders.of([*encoders.values()], derived, manifest.get("spellings", {}))


def encoder_entries(encoders: Encoders) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Each encoder's settings, and all of their arrays by `PLACE.NAME`."""
    arrays, entries = {}, []
    type_names = {kind: name for name, kind in _ENCODER_TYPES.items()}
    for place, encoder in enumerate(encoders.all):
        entry: dict[str, Any] = {"type": type_names[type(encoder)]}
        for field in fields(encoder):
            value = getattr(encoder, field.name)
            if isinstance(value, np.ndarray):
                arrays[f"{place}.{field.name}"] = value
            else:
                entry[field.name] = value.column if field.name == "owner" else value
        entries.append(entry)
    return entries, arrays


def _options(keys: dict[str, Any], code: Path | None) -> ModelOptions:
    """The model's options. A user's own come from the model's copy of their code, not today's."""
    if code is None or not own_package(keys["type"]):
        return TypeAdapter(ModelConfig).validate_python(keys)
    # The same code may have come with an earlier model, whose download has been removed since.
    for name, package in [*sys.modules.items()]:
        if name.partition(".")[0] == code.name and hasattr(package, "__path__"):
            package.__path__ = [str(code.parent.joinpath(*name.split(".")))]
    sys.path.append(str(code.parent))
    try:
        # Some stored models have the module under its earlier name.
        module = "config.model" if (code / "pipeline/config").is_dir() else "config_model"
        carried = import_module(f"{code.name}.pipeline.{module}")
        return TypeAdapter(carried.ModelConfig).validate_python(keys)
    finally:
        sys.path.remove(str(code.parent))


def lookup_widths(options: ModelOptions, shape: RowShape, rows: Iterable[int]) -> tuple[int, ...]:
    """Each lookup's embedding width, given its table's `rows`. A cross has none."""
    return tuple(
        0 if shape.lookups <= place < shape.bags else options.lookup_width(size, shape)
        for place, size in enumerate(rows)
    )


def linear_columns(options: ModelOptions, shape: RowShape, lookup: int) -> int:
    """How many columns a lookup's table has for the linear term, after its embedding."""
    return shape.labels if options.has_linear and lookup < shape.bags else 0
