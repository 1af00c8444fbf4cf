"""`crossfuse explain`"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from crossfuse.pipeline.data.features.column_types import for_model
from crossfuse.pipeline.data.sources.dataset import Dataset, open_dataset
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.explain.effects import Pair, contributions, effects
from crossfuse.pipeline.explain.field_swaps import FieldSwaps
from crossfuse.pipeline.metrics.mergeable import sigmoid
from crossfuse.pipeline.reports.pages import explanation_page
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.local_files import atomic_output
from crossfuse.pipeline.tracking.registry import open_model

MOST_ROWS, POOL_ROWS = 10_000, 50_000


@dataclass(frozen=True)
class ExplainedRow:
    """`base` and the contributions add up to `logit`, which in a regression is the prediction."""

    number: int
    values: dict[str, str]
    base: float
    contributions: dict[str, float]
    logit: float
    score: float


@dataclass(frozen=True)
class ExplainResult:
    """docs/studies.md defines each figure. `unit` is `logit` or `amount`."""

    model: str
    label: str
    unit: str
    rows: int
    importance: dict[str, float]
    pairs: list[Pair]
    orders: dict[str, float]
    towers: dict[str, float]
    row: ExplainedRow
    html: str
    json: str


@torch.inference_mode()
def explain(
    model: str | Path,
    data: str | Path,
    output: str | Path = "explanation.html",
    *,
    row: int = 0,
    rows: int = 500,
    label: str | None = None,
) -> ExplainResult:
    """Explains a model on a sample of `rows` rows, and the score of row number `row`, from 0.

    It writes a page to `output`, and the same figures as JSON beside it. The data needs no labels.
    """
    dataset, path = open_dataset(data), Path(output)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output}: the explanation is a page. End the name in .html.")
    marks = {path: b"scores as it does</title>", path.with_suffix(".json"): b'"importance": {'}
    for written, mark in marks.items():
        if written.is_file() and mark not in written.read_bytes():
            raise InputError(f"{written} exists, and is no explanation. Choose another with -o.")
    if not 0 <= row < dataset.rows:
        raise InputError(f"--row is from 0 to {dataset.rows - 1:,}.")
    if not 2 <= rows <= MOST_ROWS:
        raise InputError(f"--rows is from 2 to {MOST_ROWS:,}.")
    if dataset.rows < 2:
        raise InputError(f"{dataset.name} has only one row. Add others to compare it with.")
    with (
        open_model(model) as predictor,
        atomic_output(path) as html,
        atomic_output(path.with_suffix(".json")) as figures,
    ):
        labels = [each.label for each in predictor.target.each]
        if (label := label or labels[0]) not in labels:
            raise InputError(f"The model has no label {label!r}.{did_you_mean(label, labels)}")
        dataset = for_model(dataset, predictor.encoders.roles, predictor.encoders.spellings)
        sample, place = _sample(predictor, dataset, rows), labels.index(label)
        file, raw = dataset.row(row, list(predictor.encoders.roles))
        with file.named_in_errors():
            encoded = pa.concat_batches([sample, predictor.encoders.encode(raw)])
        swaps = FieldSwaps(predictor, predictor.look_up(encoded.columns), place)
        is_numeric = predictor.target.each[place].is_regression
        result = ExplainResult(
            str(model),
            label,
            "amount" if is_numeric else "logit",
            len(sample),
            **vars(effects(swaps, len(sample))),
            row=_explained(swaps, len(sample), row, raw, is_numeric),
            html=str(path),
            json=str(path.with_suffix(".json")),
        )
        html.write_text(explanation_page(result), encoding="utf-8")
        figures.write_text(json.dumps(asdict(result), indent=1), encoding="utf-8")
    return result


def _sample(predictor: Predictor, dataset: Dataset, rows: int) -> pa.RecordBatch:
    """A random sample, encoded, since the files may store a column in different types."""
    encoders, pieces = predictor.encoders, []
    pool = list(sample_rows(dataset, list(encoders.roles), POOL_ROWS))
    total, start = sum(len(raw) for _, raw in pool), 0
    chosen = np.sort(np.random.default_rng(0).choice(total, min(rows, total), replace=False))
    for file, raw in pool:
        with file.named_in_errors():
            own = chosen[(chosen >= start) & (chosen < start + len(raw))] - start
            pieces += [encoders.encode(raw.take(own))] if len(own) else []
        start += len(raw)
    return pa.concat_batches(pieces)


def _explained(
    swaps: FieldSwaps, rows: int, number: int, raw: pa.RecordBatch, is_numeric: bool
) -> ExplainedRow:
    """Explains the row that comes after the sample's `rows` in `swaps`."""
    base, values, logit = contributions(swaps, rows, rows)
    shares = zip(swaps.fields, values.tolist(), strict=True)
    return ExplainedRow(
        number,
        {name: "null" if v is None else str(v) for name, v in raw.to_pylist()[0].items()},
        base,
        dict(sorted(shares, key=lambda share: -abs(share[1]))),
        logit,
        logit if is_numeric else float(sigmoid(np.array(logit))),
    )
