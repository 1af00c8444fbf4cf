"""Scores the gate's rows with both models, and checks the candidate as serving would load it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.config.nightly import GateConfig
from crossfuse.pipeline.data.features.ids import distinct_ids, row_keys
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.features.roles import fits
from crossfuse.pipeline.data.loader.split import Split
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.schema import family
from crossfuse.pipeline.metrics.intervals import (
    LabelledRows,
    NumericLabels,
    labelled_rows,
    numbered_groups,
)
from crossfuse.pipeline.metrics.mergeable import sigmoid
from crossfuse.pipeline.nightly.gate import Scored
from crossfuse.pipeline.serve.predictor import Predictor

SLICES_PER_COLUMN = 12
SERVED_ROWS = 1000
SERVING_TOLERANCE = 1e-5
# The trainer may have run on a GPU, and added in another order.
TRAINER_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ScoredRows:
    """The gate's rows with both models' outputs. `request` has the first rows, raw."""

    rows: LabelledRows
    candidate: np.ndarray
    champion: np.ndarray | None
    slices: dict[str, np.ndarray]
    request: pa.RecordBatch
    other_labels: dict[str, Scored]
    baseline: np.ndarray | None


def score_rows(
    split: Split, candidate: Predictor, rivals: Mapping[str, Predictor], config: GateConfig
) -> ScoredRows:
    """`rivals` may have a "champion" and a "baseline"."""
    columns = [name for model in (candidate, *rivals.values()) for name in model.encoders.roles]
    columns += [*config.slices, *filter(None, [config.group])]
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    sliced: dict[str, list[pa.Array]] = defaultdict(list)
    request = None
    for part in (part for parts in split.strata for part in parts):
        with part.file.named_in_errors():
            for raw in split.read(part, columns):
                if request is None:
                    request = raw.select(list(candidate.encoders.roles)).slice(0, SERVED_ROWS)
                found["labels"].append(split.target.all_labels(raw))
                found["weights"].append(split.target.weights(raw).astype(float))
                found["candidate"].append(candidate.outputs(raw))
                for name, rival in rivals.items():
                    found[name].append(rival.outputs(readable_by(rival, raw)))
                if config.group:
                    found["groups"].append(row_keys(config.group, raw[config.group]))
                for column in config.slices:
                    sliced[column].append(_slice_values(column, raw[column]))
    whole = {name: np.concatenate(pieces) for name, pieces in found.items()}
    groups = numbered_groups(whole["groups"]) if config.group else None
    slices = {name: at for column in sliced for name, at in _slices(column, sliced[column]).items()}
    first, *others = (
        Scored(
            labelled_rows(
                target.is_regression, whole["labels"][:, place], whole["weights"], groups
            ),
            whole["candidate"][:, place],
            whole["champion"][:, place] if rivals else None,
        ).at(~np.isnan(whole["labels"][:, place]))
        for place, target in enumerate(split.target.each)
    )
    by_label = {t.label: scored for t, scored in zip(split.target.others, others, strict=True)}
    baseline = whole["baseline"][:, 0] if "baseline" in rivals else None
    return ScoredRows(*first, slices, request, by_label, baseline)


class EvidenceCount:
    """About the gate's `evidence` in the splits so far. It stops reading once there is `enough`."""

    def __init__(self, group: str | None, enough: int) -> None:
        self._group, self._enough = group, enough
        self._groups, self._ungrouped = np.empty(0, np.uint64), 0

    @property
    def is_enough(self) -> bool:
        return len(self._groups) + self._ungrouped >= self._enough

    def add(self, split: Split) -> None:
        is_numeric, negatives = split.target.is_regression, split.rows - split.positives
        if (group := self._group) is None:
            self._ungrouped += split.rows // 2 if is_numeric else min(split.positives, negatives)
            return
        for part in split.parts:
            with part.file.named_in_errors():
                for raw in split.read(part, [group]):
                    keys = row_keys(group, raw[group])
                    if not is_numeric:
                        keys = keys[split.target.labels(raw) == (split.positives <= negatives)]
                    self._groups = np.union1d(self._groups, keys[keys != 0])
                    self._ungrouped += int((keys == 0).sum())
                    if self.is_enough:
                        return


def read_gate_columns(dataset: Dataset, config: GateConfig) -> None:
    """Raises InputError for a value that can't name a slice or a group."""
    readers = dict.fromkeys(config.slices, _slice_values)
    readers |= {config.group: row_keys} if config.group else {}
    for file, group in dataset.groups():
        for column in readers.keys() & file.columns:
            with file.named_in_errors():
                for raw in file.read(group, [column]):
                    readers[column](column, raw[column])


def serving_fault(model: Path, scored: ScoredRows, trainer_loss: float | None) -> str | None:
    """Loads the registered folder as MLflow serves it, and says what is wrong, if anything."""
    import mlflow.pyfunc

    loss = scored.rows.loss(scored.candidate).value
    if trainer_loss is None or not np.isclose(loss, trainer_loss, rtol=TRAINER_TOLERANCE):
        return f"The registered model's loss is {loss:.6g}, not the trainer's {trainer_loss}."
    frame = scored.request.to_pandas(integer_object_nulls=True, ignore_metadata=True)
    try:
        served = mlflow.pyfunc.load_model(str(model)).predict(frame)["score"].to_numpy()
    except Exception as error:
        return f"The registered model fails when MLflow serves it: {error}"
    outputs = scored.candidate[: len(frame)]
    if isinstance(scored.rows, NumericLabels):
        gap = np.abs(served - outputs).max() / (np.abs(scored.candidate).max() or 1)
    else:
        gap = np.abs(served - sigmoid(outputs)).max()
    return None if gap <= SERVING_TOLERANCE else f"Served by MLflow, scores are off by {gap:.2g}."


def readable_by(model: Predictor, raw: pa.RecordBatch) -> dict[str, pa.Array]:
    """The model's columns, with nulls for any whose type has changed since it was trained."""
    return {
        column: raw[column] if fits(raw[column].type, role) else pa.nulls(len(raw))
        for column, role in model.encoders.roles.items()
    }


def _slice_values(column: str, values: pa.Array) -> pa.Array:
    if family(values.type) == "float":
        return pa.array(as_floats(column, values), from_pandas=True)
    ids, places = distinct_ids(column, values)
    return ids.take(places)


def _slices(column: str, pieces: list[pa.Array]) -> dict[str, np.ndarray]:
    """The rows of a column's most common values or, for many distinct fractions, its quartiles."""
    if any(pa.types.is_floating(piece.type) for piece in pieces):
        numbers = np.concatenate([as_floats(column, piece) for piece in pieces])
        if (numbers % 1 > 0).any() and len(np.unique(numbers)) > SLICES_PER_COLUMN:
            return _quartiles(column, numbers)
        pieces = [pa.array(numbers, from_pandas=True).cast(pa.large_string())]
    ids, places = distinct_ids(column, pa.concat_arrays(pieces))
    slices = {}
    for place in np.argsort(-np.bincount(places), kind="stable")[:SLICES_PER_COLUMN]:
        value = ids[place].as_py()
        text = "null" if value is None else repr(value.decode(errors="replace"))
        slices[f"{column} = {text}"] = np.flatnonzero(places == place)
    return slices


def _quartiles(column: str, numbers: np.ndarray) -> dict[str, np.ndarray]:
    starts = np.unique(np.nanquantile(numbers, [0, 0.25, 0.5, 0.75], method="lower"))
    names = [f"{column} = null"] + [f"{column} from {start:.10g}" for start in starts]
    places = np.where(np.isnan(numbers), 0, np.searchsorted(starts, numbers, side="right"))
    return {names[place]: np.flatnonzero(places == place) for place in np.unique(places)}
