"""The model as `mlflow.pyfunc` loads it."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from crossfuse.pipeline.data.schema import check_type
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.serve.predictor import Predictor


class FrameScorer:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def predict(self, frame: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        columns = {}
        for column, role in self._predictor.encoders.roles.items():
            if column not in frame:
                hint = did_you_mean(column, map(str, frame.columns))
                raise InputError(
                    f"The rows have no column {column!r}. Add it, if only as nulls.{hint}"
                )
            columns[column] = _to_arrow(column, frame[column])
            check_type(column, columns[column].type, role)
        answers = self._predictor.answers(self._predictor.outputs(columns))
        return pd.DataFrame(answers, index=frame.index)


def _to_arrow(column: str, values: pd.Series) -> pa.Array:
    if values.isna().all():
        return pa.nulls(len(values))
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"Column {column!r} must hold values of one type ({error}).") from None
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _load_pyfunc(data_path: str) -> FrameScorer:
    """MLflow calls this by name."""
    return FrameScorer(Predictor(Path(data_path)))
