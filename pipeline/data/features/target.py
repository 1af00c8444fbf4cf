"""The labels and the sample weight."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import distinct_ids
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.data.sources.schema import column_families, family
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import Task

_SYNONYMS = {"true": "1", "yes": "1", "1.0": "1", "false": "0", "no": "0", "0.0": "0"}
_AS_NUMBER = "For a regression, store it as numbers, and set data.task or `init --task regression`."
SAMPLE_ROWS, MOST_CLASS_NUMBERS, MAX_LABEL = 100_000, 10, 1e30


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """A label with its two classes, or with none if it is numeric, and any further labels."""

    label: str
    positive: str | None
    negative: str | None
    weight: str | None = None
    others: "tuple[Target, ...]" = ()

    @property
    def is_regression(self) -> bool:
        return self.positive is None

    @property
    def task(self) -> Task:
        return "regression" if self.is_regression else "classification"

    @property
    def each(self) -> "tuple[Target, ...]":
        return self, *self.others

    @property
    def tasks(self) -> dict[str, Task]:
        return {each.label: each.task for each in self.each}

    @property
    def roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {
            t.label: "numeric label" if t.is_regression else "label" for t in self.each
        }
        return roles | ({self.weight: "weight"} if self.weight else {})

    def for_scoring(self, dataset: Dataset) -> "Target":
        """The target for held-out data, which may lack the weight column. It checks the rest."""
        target = self
        if self.weight is not None and self.weight not in dataset.columns:
            log.warning(f"{dataset.name} has no column {self.weight!r}, so each row weighs 1.")
            target = replace(self, weight=None)
        check_columns(dataset, target.roles)
        return target

    def is_positive(self, value: str) -> bool:
        return _meaning(value) == _meaning(self.positive or "")

    def all_labels(self, raw: pa.RecordBatch) -> NDArray[np.float32]:
        """[rows, labels]"""
        return np.stack([each.labels(raw) for each in self.each], axis=1).astype(np.float32)

    def labels(self, raw: pa.RecordBatch) -> np.ndarray:
        """The first label: whether each row is positive, or its number."""
        if self.positive is None or self.negative is None:
            return _numeric_labels(self.label, raw[self.label])
        classes, places = _classes(self.label, raw[self.label])
        for value in classes:
            if _meaning(value) not in (_meaning(self.positive), _meaning(self.negative)):
                raise InputError(
                    f"the label {self.label!r} holds {value!r}, but its classes are "
                    f"{self.positive!r} and {self.negative!r}. Correct or remove those rows."
                )
        return np.array([self.is_positive(value) for value in classes])[places]

    def weights(self, raw: pa.RecordBatch) -> NDArray[np.float32]:
        if self.weight is None:
            return np.ones(len(raw), np.float32)
        weights = as_floats(self.weight, raw[self.weight])
        if len(bad := weights[~((weights >= 0) & (weights <= np.finfo(np.float32).max))]):
            raise InputError(
                f"the weight {self.weight!r} holds {'null' if np.isnan(bad[0]) else bad[0]}. "
                "Give every row a finite weight of 0 or more."
            )
        return weights.astype(np.float32)


def find_target(
    dataset: Dataset,
    label: str,
    positive: str | None = None,
    weight: str | None = None,
    task: Task | None = None,
    others: Sequence[Target] = (),
) -> Target:
    """Without a `task` or a `positive` class, a label of many distinct numbers is a regression."""
    check_columns(dataset, Target(label, "", "", weight).roles)
    rest = tuple(others)
    if task == "regression" or (task is None and positive is None and _is_numeric(dataset, label)):
        check_columns(dataset, {label: "numeric label"})
        return Target(label, None, None, weight, rest)
    return Target(label, *_find_classes(dataset, label, positive), weight, rest)


def _is_numeric(dataset: Dataset, label: str) -> bool:
    is_stored_so = column_families(dataset, label).keys() <= {"integer", "float"}
    if not is_stored_so or label in dataset.files[0].partitions:
        return False
    sample = [as_floats(label, raw[label]) for _, raw in sample_rows(dataset, [label], SAMPLE_ROWS)]
    return len(np.unique(np.concatenate(sample))) > MOST_CLASS_NUMBERS


def _numeric_labels(label: str, values: pa.Array) -> NDArray[np.float64]:
    numbers = as_floats(label, values)
    if len(bad := numbers[~(np.abs(numbers) <= MAX_LABEL)]):
        raise InputError(
            f"the label {label!r} holds {'null' if np.isnan(bad[0]) else bad[0]}. Give every row a "
            f"number within ±{MAX_LABEL:g}, or remove those rows."
        )
    return numbers


def _find_classes(dataset: Dataset, label: str, positive: str | None) -> tuple[str, str]:
    """Reads the whole column. Unless named, the positive class is 1, true or yes, or the rarer."""
    counts: Counter[str] = Counter()
    with ThreadPoolExecutor(8) as pool:
        groups = dataset.groups()
        found = pool.map(lambda group: _count_classes(label, *group), groups)
        for (file, _), group_counts in zip(groups, found, strict=True):
            counts.update(group_counts)
            with file.named_in_errors():
                _refuse_third_class(label, counts)

    spelling = {_meaning(value): value for value, _ in reversed(counts.most_common())}
    if len(spelling) < 2:
        raise InputError(
            f"{dataset.name}: the label {label!r} is {next(iter(counts))!r} in every row. "
            "Training needs rows of two classes."
        )
    rarer_first = sorted(
        spelling, key=lambda kind: (sum(n for v, n in counts.items() if _meaning(v) == kind), kind)
    )
    if positive is not None and _meaning(positive) not in spelling:
        raise InputError(
            f"{dataset.name}: the label {label!r} is never {positive!r}. "
            f"Set data.positive to {' or '.join(map(repr, spelling.values()))}."
        )
    default = "1" if "1" in spelling else rarer_first[0]
    chosen = spelling.pop(default if positive is None else _meaning(positive))
    (other,) = spelling.values()
    return chosen, other


def _count_classes(label: str, file: DataFile, group: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    with file.named_in_errors():
        for chunk in file.read(group, [label]):
            classes, places = _classes(label, chunk[label])
            counts.update(dict(zip(classes, np.bincount(places).tolist(), strict=True)))
            _refuse_third_class(label, counts)
    return counts


def _refuse_third_class(label: str, counts: Counter[str]) -> None:
    if len({_meaning(value) for value in counts}) > 2:
        examples = ", ".join(f"{value!r:.40}" for value, _ in counts.most_common(5))
        raise InputError(
            f"the label {label!r} has more than two values ({examples}). "
            f"Map it to two classes, or name another column. {_AS_NUMBER}"
        )


def _classes(label: str, values: pa.Array) -> tuple[list[str], NDArray[np.int32]]:
    try:
        ids, places = distinct_ids(label, values)
    except InputError:
        raise InputError(
            f"the label {label!r} holds numbers that are not classes. "
            f"Map it to two classes, such as 0 and 1, or name another column. {_AS_NUMBER}"
        ) from None
    classes = [(value or b"").decode(errors="replace") for value in ids.to_pylist()]
    if not all(value.strip() for value in classes):
        raise InputError(f"the label {label!r} is null in some rows. Label or remove those rows.")
    if family(values.type) == "boolean":
        classes = ["true" if value == "1" else "false" for value in classes]
    return classes, places


def _meaning(value: str) -> str:
    folded = value.strip().casefold()
    return _SYNONYMS.get(folded, folded)
