"""`crossfuse predict`"""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.dataset import open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.files import atomic_output
from crossfuse.pipeline.metrics import sigmoid
from crossfuse.pipeline.tracking.registry import open_model

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
_SCHEMA = pa.schema({"score": pa.float64()})


@dataclass(frozen=True)
class PredictResult:
    rows: int
    output: str


def predict(model: str | Path, data: str | Path, output: str | Path) -> PredictResult:
    """Writes a Parquet file with each row's probability of the positive class, in input order."""
    dataset = open_dataset(data)
    dataset.refuse_as_output(output)
    if Path(output).suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"{output}: scores are written as Parquet. End the name in .parquet.")
    rows = 0
    with open_model(model) as predictor:
        chunks = predictor.stream(dataset)
        with atomic_output(Path(output)) as scratch, pq.ParquetWriter(scratch, _SCHEMA) as writer:
            for _, _, logits in chunks:
                writer.write_batch(pa.record_batch([sigmoid(logits)], _SCHEMA))
                rows += len(logits)
    return PredictResult(rows, str(output))
