"""Runs a model before it takes a request, and refuses one that can't give a score."""

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.predictor import Predictor

# One row, and more than the encoders take together.
ROW_COUNTS = 1, 64
_VALUES = {"id": "1", "ids": ["1", "2"], "number": 1.0, "text": "a b", "time": 1_700_000_000}


def warm_up(predictor: Predictor) -> None:
    roles = predictor.encoders.roles
    for count in ROW_COUNTS:
        nulls = {column: pa.nulls(count) for column in roles}
        values = {column: pa.array([_VALUES.get(role)] * count) for column, role in roles.items()}
        if not all(np.isfinite(predictor.outputs(rows)).all() for rows in (nulls, values)):
            raise InputError(f"{predictor.path} gives scores that are not numbers. It is damaged.")
