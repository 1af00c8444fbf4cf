"""The stored model: JSON and safetensors in one folder. docs/architecture.md gives the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from crossfuse.models.options import ModelOptions
from crossfuse.pipeline.config import ModelConfig
from crossfuse.pipeline.data.encoders import (
    BinsEncoder,
    Encoder,
    Encoders,
    HashEncoder,
    ScaledEncoder,
    VocabularyEncoder,
)
from crossfuse.pipeline.data.target import Target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.files import atomic

FORMAT = 1
MANIFEST = "model.json"
_ENCODERS = "encoders.safetensors"
_TOWERS = "towers.safetensors"
_ENCODER_TYPES: dict[str, type[Encoder]] = {
    "vocabulary": VocabularyEncoder,
    "hash": HashEncoder,
    "bins": BinsEncoder,
    "scaled": ScaledEncoder,
}

# Runs of whole table rows, by (table, first row).
Shards = Mapping[tuple[int, int], Tensor]


@dataclass(frozen=True)
class Blueprint:
    """All of a model but its trained weights."""

    options: ModelOptions
    encoders: Encoders
    target: Target


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    def write_blueprint(self, blueprint: Blueprint) -> None:
        arrays, entries = {}, []
        type_names = {kind: name for name, kind in _ENCODER_TYPES.items()}
        for place, encoder in enumerate(blueprint.encoders.all):
            entry: dict[str, Any] = {"type": type_names[type(encoder)]}
            for field in fields(encoder):
                value = getattr(encoder, field.name)
                if isinstance(value, np.ndarray):
                    arrays[f"{place}.{field.name}"] = value
                else:
                    entry[field.name] = value
            entries.append(entry)
        manifest = {
            "format": FORMAT,
            "model": asdict(blueprint.options),
            "target": asdict(blueprint.target),
            "encoders": entries,
        }
        with atomic(self.path / _ENCODERS) as scratch:
            safetensors.numpy.save_file(arrays, scratch)
        with atomic(self.path / MANIFEST) as scratch:
            scratch.write_text(json.dumps(manifest, indent=1))

    def read_blueprint(self) -> Blueprint:
        manifest = json.loads((self.path / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise InputError(
                f"{self.path} is a model of format {manifest['format']}, and this release reads "
                f"format {FORMAT}. Upgrade crossfuse."
            )
        entries = manifest["encoders"]
        for key, array in safetensors.numpy.load_file(self.path / _ENCODERS).items():
            place, name = key.split(".")
            entries[int(place)][name] = array
        return Blueprint(
            TypeAdapter(ModelConfig).validate_python(manifest["model"]),
            Encoders.of([_ENCODER_TYPES[entry.pop("type")](**entry) for entry in entries]),
            Target(**manifest["target"]),
        )

    def write_towers(self, state: Mapping[str, Tensor]) -> None:
        _write_tensors(self.path / _TOWERS, state)

    def read_towers(self) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self.path / _TOWERS)

    def write_shards(self, rank: int, shards: Shards) -> None:
        """Each worker writes its own file, so no process ever gathers the tables."""
        named = {f"{table}.{first_row}": rows for (table, first_row), rows in shards.items()}
        _write_tensors(self.path / f"tables-{rank:05}.safetensors", named)

    def read_shards(self) -> Shards:
        """Every worker's shards, memory-mapped."""
        shards = {}
        for path in self.path.glob("tables-*.safetensors"):
            for name, rows in safetensors.torch.load_file(path).items():
                table, first_row = name.split(".")
                shards[int(table), int(first_row)] = rows
        return shards


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # As arrays, because safetensors refuses torch tensors that are views of one buffer.
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    with atomic(path) as scratch:
        safetensors.numpy.save_file(arrays, scratch)
