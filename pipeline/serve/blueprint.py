"""All of a stored model but its weights. docs/architecture.md gives the format."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from crossfuse.models.options import ModelOptions
from crossfuse.pipeline.config import ModelConfig
from crossfuse.pipeline.data.encoders import (
    BinsEncoder,
    Encoder,
    Encoders,
    HashEncoder,
    ScaledEncoder,
    SharedEncoder,
    VocabularyEncoder,
)
from crossfuse.pipeline.data.target import Target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage import Folder

FORMAT = 1
MANIFEST = "model.json"
ENCODERS_FILE = "encoders.safetensors"
_ENCODER_TYPES: dict[str, type[Encoder]] = {
    "vocabulary": VocabularyEncoder,
    "hash": HashEncoder,
    "bins": BinsEncoder,
    "shared": SharedEncoder,
    "scaled": ScaledEncoder,
}


@dataclass(frozen=True)
class Blueprint:
    options: ModelOptions
    encoders: Encoders
    target: Target

    def files(self) -> dict[str, bytes]:
        arrays, entries = {}, []
        type_names = {kind: name for name, kind in _ENCODER_TYPES.items()}
        for place, encoder in enumerate(self.encoders.all):
            entry: dict[str, Any] = {"type": type_names[type(encoder)]}
            for field in fields(encoder):
                value = getattr(encoder, field.name)
                if isinstance(value, np.ndarray):
                    arrays[f"{place}.{field.name}"] = value
                else:
                    entry[field.name] = value.column if field.name == "owner" else value
            entries.append(entry)
        manifest = {
            "format": FORMAT,
            "model": asdict(self.options),
            "target": asdict(self.target),
            "encoders": entries,
        }
        return {
            ENCODERS_FILE: safetensors.numpy.save(arrays),
            MANIFEST: json.dumps(manifest, indent=1).encode(),
        }

    @classmethod
    def read(cls, folder: Folder) -> "Blueprint":
        manifest = json.loads(folder.read(MANIFEST))
        if manifest["format"] != FORMAT:
            raise InputError(
                f"{folder} is a model of format {manifest['format']}, and this release reads "
                f"format {FORMAT}. Upgrade crossfuse."
            )
        entries = manifest["encoders"]
        for key, array in safetensors.numpy.load(folder.read(ENCODERS_FILE)).items():
            place, name = key.split(".")
            entries[int(place)][name] = array
        encoders: dict[str, Any] = dict.fromkeys(entry["column"] for entry in entries)
        for entry in sorted(entries, key=lambda entry: "owner" in entry):
            if "owner" in entry:
                entry["owner"] = encoders[entry["owner"]]
            encoders[entry["column"]] = _ENCODER_TYPES[entry.pop("type")](**entry)
        return cls(
            TypeAdapter(ModelConfig).validate_python(manifest["model"]),
            Encoders.of(list(encoders.values())),
            Target(**manifest["target"]),
        )
