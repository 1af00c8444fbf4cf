"""The ONNX graph's inputs: their values for some rows, and how to make them without Python."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.encoded_rows import EncodedRows
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.serve.model_spec import ENCODERS_FILE, FORMAT, ModelSpec, encoder_entries

PADDING = -1


def input_of(encoders: Encoders) -> list[tuple[str, int | None]]:
    """For each encoder, the input that it fills, and its column there unless it fills it all."""
    found: list[tuple[str, int | None]] = []
    singles = 0
    for place, encoder in enumerate(encoders.lookups):
        found.append((f"list_{place}", None) if encoder.kind == "ids" else ("ids", singles))
        singles += encoder.kind != "ids"
    return found + [("numbers", place) for place in range(len(encoders.scaled))]


def onnx_inputs(encoded: pa.RecordBatch) -> dict[str, np.ndarray]:
    """The graph's inputs for some encoded rows. An input with no columns is left out."""
    rows = EncodedRows.of(encoded)
    inputs: dict[str, np.ndarray] = {
        "ids": rows.ids.T.astype(np.int64, order="C"),
        "numbers": rows.floats.T.copy(),
    }
    for place, lists in rows.lists.items():
        lengths = lists.value_lengths().to_numpy()
        padded = np.full((len(lengths), lengths.max(initial=1)), PADDING, np.int64)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = lists.flatten().to_numpy()
        inputs[f"list_{place}"] = padded
    return {name: values for name, values in inputs.items() if values.shape[1]}


def specification(spec: ModelSpec, folder: str) -> dict[str, Any]:
    """The contents of encoders.json (docs/export.md). `folder` has the model's own files."""
    encoders, fields = spec.encoders, []
    entries, arrays = encoder_entries(encoders)
    derived = {made.column: asdict(made) for made in encoders.derived}
    positions = [encoder.column for encoder in encoders.piecewise]
    for place, (entry, (name, column)) in enumerate(zip(entries, input_of(encoders), strict=True)):
        own = {key.partition(".")[2]: key for key in arrays if key.startswith(f"{place}.")}
        own.pop("frequencies", None)
        if entry["column"] in positions:
            entry["position_column"] = len(encoders.scaled) + positions.index(entry["column"])
        made = derived.get(entry["column"])
        fields.append({"input": name, "input_column": column, **entry, **own, "derived": made})
    where = {"format": FORMAT, "arrays": f"{folder}/{ENCODERS_FILE}"}
    return where | {"fields": fields, "spellings": encoders.spellings}
