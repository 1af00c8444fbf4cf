"""`crossfuse predict`"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.dataset import open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.files import atomic_output
from crossfuse.pipeline.tracking.registry import open_model

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")


@dataclass(frozen=True)
class PredictResult:
    rows: int
    output: str


def predict(model: str | Path, data: str | Path, output: str | Path) -> PredictResult:
    """Writes a Parquet file with each row's score and decision, in input order."""
    dataset = open_dataset(data)
    dataset.refuse_as_output(output)
    if Path(output).suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"{output}: scores are written as Parquet. End the name in .parquet.")
    rows = 0
    with open_model(model) as predictor:
        chunks = predictor.stream(dataset)
        none = predictor.answers(np.empty((0, len(predictor.target.each)), np.float32))
        with (
            atomic_output(Path(output)) as scratch,
            pq.ParquetWriter(scratch, pa.record_batch(none).schema) as writer,
        ):
            for _, _, outputs in chunks:
                writer.write_batch(pa.record_batch(predictor.answers(outputs)))
                rows += len(outputs)
    return PredictResult(rows, str(output))
