"""`crossfuse.load`"""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from crossfuse.pipeline.export.onnx_inputs import onnx_inputs
from crossfuse.pipeline.serve.frames import columns_of, shaped_like
from crossfuse.pipeline.serve.ranking import ranked
from crossfuse.pipeline.tracking.registry import open_model

Frame = TypeVar("Frame")


class Model:
    """A model in this process. Several threads may score with it at once."""

    def __init__(self, model: str | Path) -> None:
        download = ExitStack()
        weakref.finalize(self, download.close)
        self._predictor = download.enter_context(open_model(model))
        self._name = str(model)

    def __repr__(self) -> str:
        return f"crossfuse.load({self._name!r})"

    @property
    def columns(self) -> list[str]:
        """The raw columns that it reads."""
        return [*self._predictor.encoders.roles]

    def predict(self, rows: Frame) -> Frame:
        """Gives `score`, and `decision` for classes, in the kind of table that it was given.

        That is a pandas or Polars DataFrame, an Arrow table, a list of dicts or a dict of lists.
        """
        predictor = self._predictor
        outputs = predictor.outputs(columns_of(rows, predictor.encoders.roles))
        answers: Frame = shaped_like(rows, predictor.answers(outputs))
        return answers

    def rank(
        self, context: Mapping[str, object], candidates: Frame, top_k: int | None = None
    ) -> Frame:
        """Like `predict`, with the columns that all the candidates share given once, as `context`.

        With `top_k` it gives only the best, from the highest score down, each with its `index`
        among the candidates.
        """
        found, rows = ranked(self._predictor, context, candidates, top_k), candidates
        if top_k and isinstance(candidates, pd.DataFrame):
            rows = candidates.iloc[found["index"]]
        answers: Frame = shaped_like(rows, found)
        return answers

    def encode(self, rows: object) -> dict[str, np.ndarray]:
        """The inputs of this model's ONNX graph, by name."""
        encoders = self._predictor.encoders
        return onnx_inputs(encoders.encode(columns_of(rows, encoders.roles)))


def load(model: str | Path) -> Model:
    """Opens an MLflow URI such as `models:/ads@champion`, or an exported folder."""
    return Model(model)
