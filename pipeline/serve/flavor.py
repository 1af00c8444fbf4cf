"""The model as `mlflow.pyfunc` loads it."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.frames import columns_of
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.system import limits

# The scoring server sets it. A batch in a caller's own process has no limit.
SERVER_VARIABLE = "_MLFLOW_IS_IN_SERVING_ENVIRONMENT"


class BadRowsError(MlflowException, ValueError):
    """An InputError as an MlflowException, the only kind whose message the server shows."""


class FrameScorer:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def predict(self, frame: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        try:
            columns = columns_of(frame, self._predictor.encoders.roles)
            rows = len(next(iter(columns.values())))
            if rows > limits.REQUEST_ROWS and SERVER_VARIABLE in os.environ:
                raise InputError(
                    f"The request has {rows:,} rows, and the limit is {limits.REQUEST_ROWS:,}."
                )
            answers = self._predictor.answers(self._predictor.outputs(columns))
        except InputError as error:
            raise BadRowsError(str(error), INVALID_PARAMETER_VALUE) from None
        return pd.DataFrame(answers, index=frame.index if isinstance(frame, pd.DataFrame) else None)


def _load_pyfunc(data_path: str) -> FrameScorer:
    """MLflow calls this by name."""
    return FrameScorer(Predictor(Path(data_path)))
