"""The labels, the sample weight and the group."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import Keys, distinct_ids, row_keys
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import RowGroup
from crossfuse.pipeline.data.sources.sample import sample_rows
from crossfuse.pipeline.data.sources.scans import scan
from crossfuse.pipeline.data.sources.schema import column_families, family
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.catalog import Loss, Task

_SYNONYMS = {"true": "1", "yes": "1", "1.0": "1", "false": "0", "no": "0", "0.0": "0"}
_AS_NUMBER = "For a regression, store it as numbers, and set data.task or `init --task regression`."
SAMPLE_ROWS, MOST_CLASS_NUMBERS, MAX_LABEL = 100_000, 10, 1e30
FIRST_GROUPS = 64
# A share of the rows, and a standard deviation over the mean.
OFTEN_ZERO, HEAVY_TAIL = 0.5, 2.0


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """A label with its two classes, or with none if it is numeric, and any further labels.

    Those may be null. One that is `given` an earlier label is positive only where that one is.
    """

    label: str
    positive: str | None
    negative: str | None
    weight: str | None = None
    others: "tuple[Target, ...]" = ()
    group: str | None = None
    loss: Loss = "squared"
    loss_weight: float = 1.0
    given: str | None = None
    may_be_null: bool = False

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
    def has_group_metrics(self) -> bool:
        return self.group is not None and not self.is_regression

    @property
    def conditions(self) -> dict[int, int]:
        """For each label that is `given` another, the places of both."""
        places = {each.label: place for place, each in enumerate(self.each)}
        return {places[each.label]: places[each.given] for each in self.others if each.given}

    @property
    def roles(self) -> dict[str, Role]:
        roles: dict[str, Role] = {
            t.label: "numeric label" if t.is_regression else "label" for t in self.each
        }
        roles |= {self.group: "id"} if self.group else {}
        return roles | ({self.weight: "weight"} if self.weight else {})

    def for_scoring(self, dataset: Dataset) -> "Target":
        """The target for held-out data, which may lack the weight or group. It checks the rest."""
        target = self
        if self.weight is not None and self.weight not in dataset.columns:
            log.warning(f"{dataset.name} has no column {self.weight!r}, so each row weighs 1.")
            target = replace(self, weight=None)
        if self.group is not None and self.group not in dataset.columns:
            log.warning(f"{dataset.name} has no column {self.group!r}, and so no group metrics.")
            target = replace(target, group=None)
        check_columns(dataset, target.roles)
        return target

    def is_positive(self, value: str) -> bool:
        return _meaning(value) == _meaning(self.positive or "")

    def all_labels(self, raw: pa.RecordBatch) -> NDArray[np.float32]:
        """[rows, labels], with NaN for null."""
        labels = np.stack([each.labels(raw) for each in self.each], axis=1).astype(np.float32)
        for place, given in self.conditions.items():
            is_impossible, each = labels[:, given] == 0, self.each[place]
            if (labels[is_impossible, place] == 1).any():
                raise InputError(
                    f"the label {each.label!r} is positive in a row where {each.given!r} is not. "
                    "Correct those rows, or remove its `given`."
                )
            # Leaving such rows out, and keeping all the others, would lower every score.
            if np.isnan(labels[labels[:, given] == 1, place]).any():
                raise InputError(
                    f"the label {each.label!r} is null in a row where {each.given!r} is positive. "
                    "Label those rows, or remove its `given`."
                )
            labels[is_impossible, place] = 0
        return labels

    def labels(self, raw: pa.RecordBatch) -> np.ndarray:
        """The first label: whether each row is positive, or its number."""
        if self.positive is None or self.negative is None:
            return _numeric_labels(self, raw[self.label])
        classes, places = _classes(self.label, raw[self.label], self.may_be_null)
        for value in filter(None, classes):
            if _meaning(value) not in (_meaning(self.positive), _meaning(self.negative)):
                raise InputError(
                    f"the label {self.label!r} holds {value!r}, but its classes are "
                    f"{self.positive!r} and {self.negative!r}. Correct or remove those rows."
                )
        return np.array([self.is_positive(value) if value else np.nan for value in classes])[places]

    def groups(self, raw: pa.RecordBatch) -> Keys:
        """The key of each row's group, or 0 for a row that is a group by itself."""
        if self.group is None:
            return np.zeros(len(raw), np.uint64)
        return row_keys(self.group, raw[self.group])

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
    may_be_null: bool = False,
) -> Target:
    """Without a `task` or a `positive` class, a label of many distinct numbers is a regression."""
    check_columns(dataset, Target(label, "", "", weight).roles)
    rest = tuple(others)
    if task == "regression" or (task is None and positive is None and _is_numeric(dataset, label)):
        check_columns(dataset, {label: "numeric label"})
        return Target(label, None, None, weight, rest, may_be_null=may_be_null)
    classes = _find_classes(dataset, label, positive, may_be_null)
    return Target(label, *classes, weight, rest, may_be_null=may_be_null)


def usual_loss(dataset: Dataset, label: str, held_out: Sequence[Dataset] = ()) -> Loss:
    """Tweedie's loss for an amount that is often zero or else heavy-tailed.

    It must never be negative, in the `held_out` rows either.
    """
    moments = []
    for rows in (dataset, *held_out):
        check_columns(rows, {label: "numeric label"})
        moments.append(scan(partial(_moments, label), rows.groups(), lambda _: f"moments {label}"))
    if any(negatives for own in moments for negatives, *_ in own):
        return "squared"
    totals = np.sum(moments[0], axis=0)[1:]
    zeros, mean, square = totals[1:] / max(totals[0], 1)
    is_skewed = zeros >= OFTEN_ZERO or square - mean**2 > (HEAVY_TAIL * mean) ** 2
    return "tweedie" if is_skewed else "squared"


def _moments(label: str, rows: RowGroup) -> list[float]:
    """How many numbers are negative, present and zero, their sum, and that of their squares."""
    totals = np.zeros(5)
    with rows.file.named_in_errors():
        for raw in rows.chunks([label]):
            own = _numeric_labels(Target(label, None, None, may_be_null=True), raw[label])
            own = own[~np.isnan(own)]
            totals += np.array([(own < 0).sum(), len(own), (own == 0).sum(), own.sum(), own @ own])
    return [*totals.tolist()]


def _is_numeric(dataset: Dataset, label: str) -> bool:
    is_stored_so = column_families(dataset, label).keys() <= {"integer", "float"}
    if not is_stored_so or label in dataset.files[0].partitions:
        return False
    sample = [as_floats(label, raw[label]) for _, raw in sample_rows(dataset, [label], SAMPLE_ROWS)]
    numbers = np.unique(np.concatenate(sample))
    return len(numbers[~np.isnan(numbers)]) > MOST_CLASS_NUMBERS


def _numeric_labels(target: Target, values: pa.Array) -> NDArray[np.float64]:
    numbers = as_floats(label := target.label, values)
    if target.loss != "squared" and len(negative := numbers[numbers < 0]):
        raise InputError(
            f"the label {label!r} holds {negative[0]}, and the {target.loss} loss needs numbers of "
            "0 or more. Correct those rows, or set its loss to squared."
        )
    is_allowed = (np.abs(numbers) <= MAX_LABEL) | (np.isnan(numbers) & target.may_be_null)
    if len(bad := numbers[~is_allowed]):
        raise InputError(
            f"the label {label!r} holds {'null' if np.isnan(bad[0]) else bad[0]}. Give every row a "
            f"number within ±{MAX_LABEL:g}, or remove those rows."
        )
    return numbers


def _find_classes(
    dataset: Dataset, label: str, positive: str | None, may_be_null: bool
) -> tuple[str, str]:
    """Unless named, the positive class is 1, true or yes, or else the rarer.

    Only the last needs the whole column. Counting the splits refuses a third class in any row.
    """
    counts: Counter[str] = Counter()
    groups, question = dataset.groups(), f"classes {label} {may_be_null}"
    for some in (groups[:FIRST_GROUPS], groups[FIRST_GROUPS:]):
        found = scan(partial(_count_classes, label, may_be_null), some, lambda _: question)
        for (file, _), group_counts in zip(some, found, strict=True):
            counts.update(group_counts)
            with file.named_in_errors():
                _refuse_third_class(label, counts)
        meanings = {*map(_meaning, counts)}
        if len(counts) == len(meanings) == 2 and _meaning(positive or "1") in meanings:
            break

    spelling = {_meaning(value): value for value, _ in reversed(counts.most_common())}
    if len(spelling) < 2:
        raise InputError(
            f"{dataset.name}: the label {label!r} is {next(map(repr, counts), 'null')} in "
            "every row. Training needs rows of two classes."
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


def _count_classes(label: str, may_be_null: bool, rows: RowGroup) -> Counter[str]:
    counts: Counter[str] = Counter()
    with rows.file.named_in_errors():
        for chunk in rows.chunks([label]):
            classes, places = _classes(label, chunk[label], may_be_null)
            counts.update(dict(zip(classes, np.bincount(places).tolist(), strict=True)))
            del counts[""]
            _refuse_third_class(label, counts)
    return counts


def _refuse_third_class(label: str, counts: Counter[str]) -> None:
    if len({_meaning(value) for value in counts}) > 2:
        examples = ", ".join(f"{value!r:.40}" for value, _ in counts.most_common(5))
        raise InputError(
            f"the label {label!r} has more than two values ({examples}). "
            f"Map it to two classes, or name another column. {_AS_NUMBER}"
        )


def _classes(
    label: str, values: pa.Array, may_be_null: bool
) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct values, of which null is the empty one, and each row's place among them."""
    try:
        ids, places = distinct_ids(label, values)
    except InputError:
        raise InputError(
            f"the label {label!r} holds numbers that are not classes. "
            f"Map it to two classes, such as 0 and 1, or name another column. {_AS_NUMBER}"
        ) from None
    classes = [(value or b"").decode(errors="replace") for value in ids.to_pylist()]
    classes = [value if value.strip() else "" for value in classes]
    if not (may_be_null or all(classes)):
        raise InputError(f"the label {label!r} is null in some rows. Label or remove those rows.")
    if family(values.type) == "boolean":
        classes = [{"1": "true", "0": "false"}.get(value, "") for value in classes]
    return classes, places


def _meaning(value: str) -> str:
    folded = value.strip().casefold()
    return _SYNONYMS.get(folded, folded)
