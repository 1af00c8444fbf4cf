"""From a request's body to the model's answers, for each format that the server takes."""

import io
import logging
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic_core

from crossfuse.pipeline.convert.any_data import converted
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.features.column_types import for_model
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.serve.batch_scoring import SliceScorer, slices_of
from crossfuse.pipeline.serve.frames import are_objects, columns_of
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.ranking import ranked
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.server.row_limit import check_csv, check_json, check_rows
from crossfuse.pipeline.system import limits

Answers = dict[str, np.ndarray]
RANK_KEYS = "context", "candidates", "top_k"
# MLflow's names for the ways to give rows.
ROW_KEYS = "dataframe_records", "dataframe_split", "instances", "inputs"
READERS_LOGGERS = [logging.getLogger(f"crossfuse.pipeline.{name}") for name in ("convert", "data")]
_NO_OPTIONS = (
    " Only `crossfuse predict` takes such options. Send UTF-8, with a header line, ISO 8601 times "
    "and decimal points. curl needs --data-binary."
)


class Scorer:
    """Scores one request. `unseen` counts its ids."""

    def __init__(self, predictor: Predictor, most_rows: int) -> None:
        self._predictor, self._most_rows = predictor, most_rows
        self.unseen = UnseenIds(predictor.encoders)

    def rank(self, body: bytes) -> Answers:
        check_json(body, self._most_rows, depth=2)
        request = _json_object(body, RANK_KEYS)
        candidates = _objects("candidates", request.get("candidates"), "candidate")
        context = {} if request.get("context") is None else request["context"]
        return ranked(self._predictor, context, candidates, request.get("top_k"), self.unseen)

    def json(self, body: bytes) -> Answers:
        # Until it is parsed, a list of column names looks like one of rows.
        least = limits.COLUMNS if b'"dataframe_split"' in body else 0
        check_json(body, self._most_rows, depth=3, unless_within=least)
        request = _json_object(body, (*ROW_KEYS, "params"))
        if len(keys := [key for key in ROW_KEYS if key in request]) != 1:
            raise InputError(f"The body must have exactly one of {', '.join(ROW_KEYS)}.")
        predictor, rows = self._predictor, _rows(keys[0], request[keys[0]])
        columns = columns_of(
            rows or {c: [] for c in predictor.encoders.roles}, predictor.encoders.roles
        )
        check_rows(len(next(iter(columns.values()))), self._most_rows)
        return predictor.answers(predictor.outputs(columns, self.unseen))

    def csv(self, body: bytes) -> Answers:
        check_csv(body, self._most_rows)
        return self._file(body, "body.csv")

    def parquet(self, body: bytes) -> Answers:
        try:
            check_rows(pq.read_metadata(io.BytesIO(body)).num_rows, self._most_rows)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"The body is not a Parquet file ({error}).") from None
        return self._file(body, "body.parquet")

    def _file(self, body: bytes, name: str) -> Answers:
        """Reads it as `crossfuse predict` does."""
        predictor = self._predictor
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="crossfuse-")))
            (path := folder / name).write_bytes(body)
            # A warning has the stray value that makes a column of numbers text.
            warnings = BufferingHandler(limits.COLUMNS)
            for logger in READERS_LOGGERS:
                logger.addHandler(warnings)
                stack.callback(logger.removeHandler, warnings)
            try:
                if path.suffix == ".csv":
                    # A row of nulls keeps its place, since the answers go by place.
                    options = [str(path)], TextFormat(), predictor.spec, folder, (), True
                    dataset = stack.enter_context(converted(str(path), *options))
                else:
                    dataset = open_dataset(path)
                check_rows(dataset.rows, self._most_rows)
                encoders, scorer = predictor.encoders, SliceScorer(predictor, ())
                slices = slices_of(for_model(dataset, encoders.roles, encoders.spellings))
                outputs = [found for own in slices for _, found in scorer.scored(own, self.unseen)]
            except InputError as error:
                notes = [record.getMessage() for record in warnings.buffer[:3]]
                message = " ".join([str(error), *notes]).replace(str(path), "The body")
                raise type(error)(message + (_NO_OPTIONS if " --" in message else "")) from None
        if not outputs or sum(map(len, outputs)) != dataset.rows:
            raise InputError("The body is damaged: it lacks some of the rows that it lists.")
        return predictor.answers(np.concatenate(outputs))


def _json_object(body: bytes, keys: tuple[str, ...]) -> dict[str, Any]:
    try:
        request = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings="keys")
    except ValueError as error:
        hint = "/invocations takes CSV, with the Content-Type text/csv."
        raise InputError(f"The body is not JSON: {error}. {hint}") from None
    if not isinstance(request, dict):
        raise InputError(f"The body must be a JSON object, with keys among {', '.join(keys)}.")
    if (unknown := next((key[:80] for key in request if key not in keys), None)) is not None:
        hint = did_you_mean(unknown, keys) or f" Its keys are among {', '.join(keys)}."
        if unknown in (*RANK_KEYS, *ROW_KEYS):
            hint = f" It is for {'/rank' if unknown in RANK_KEYS else '/invocations'}."
        raise InputError(f"The body has the unknown key {unknown!r}.{hint}")
    return request


def _rows(key: str, rows: Any) -> list[dict[str, Any]] | Mapping[str, list[Any]]:
    if key == "dataframe_split":
        return _split_rows(rows)
    if isinstance(rows, dict) and rows:
        # An object of lists has a list for each column. Any other is one row.
        return rows if all(isinstance(values, list) for values in rows.values()) else [rows]
    return _objects(key, rows, "row")


def _objects(key: str, rows: Any, noun: str) -> list[dict[str, Any]]:
    if not isinstance(rows, list) or not are_objects(rows):
        raise InputError(f"`{key}` must be a list, with an object for each {noun}.")
    return rows


def _split_rows(split: Any) -> list[dict[str, Any]]:
    names, rows = (split.get("columns"), split.get("data")) if isinstance(split, dict) else (0, 0)
    if not (isinstance(names, list) and isinstance(rows, list)):
        raise InputError("`dataframe_split` must have the lists `columns` and `data`.")
    if len({*map(str, names)}) < len(names):
        raise InputError("`columns` has a name twice.")
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        raise InputError(f"Each row of `data` must be a list of {len(names)} values, one a column.")
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]
