"""The metrics of every label, by the names under which they are reported."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from crossfuse.pipeline.metrics.catalog import Task
from crossfuse.pipeline.metrics.grouped import Exchange, GroupMetrics, group_means
from crossfuse.pipeline.metrics.mergeable import BinaryMetrics, RegressionMetrics


class Scorecard:
    def __init__(self, tasks: Mapping[str, Task], grouped: GroupMetrics | None = None) -> None:
        """`tasks` has each label's task, by its column. `grouped` measures the first label."""
        self._grouped = grouped
        self._group_totals: list[np.ndarray] = []
        self._labels = list(tasks)
        self.per_label: list[BinaryMetrics | RegressionMetrics] = [
            RegressionMetrics() if task == "regression" else BinaryMetrics()
            for task in tasks.values()
        ]

    @property
    def rows(self) -> int:
        return self.per_label[0].rows

    def update(
        self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> None:
        """`outputs` and `labels` are [rows, labels]. A label skips the rows where it is NaN."""
        for place, own in enumerate(self.per_label):
            known = ~np.isnan(labels[:, place])
            own.update(outputs[known, place], labels[known, place], weights[known])
        if self._grouped:
            self._grouped.update(groups, outputs[:, 0], labels[:, 0], weights)

    def finish(self, exchange: Exchange = np.concatenate) -> None:
        """Sums up after the last batch, so that little is sent to other workers. All call it."""
        if self._grouped:
            self._group_totals, self._grouped = [self._grouped.totals(exchange)], None
        for own in self.per_label:
            if isinstance(own, BinaryMetrics):
                own.totals()

    def add(self, other: "Scorecard") -> None:
        for own, more in zip(self.per_label, other.per_label, strict=True):
            own.merge(more)  # type: ignore[arg-type]
        self._group_totals += other._group_totals

    def best_thresholds(self) -> list[float]:
        return [t.best_threshold() if isinstance(t, BinaryMetrics) else 0.0 for t in self.per_label]

    def metrics(self, thresholds: Sequence[float]) -> dict[str, float | None]:
        """The first label's metrics have plain names, and another's start with its column."""
        self.finish()
        found: dict[str, float | None] = {}
        for prefix, own, cutoff in zip(
            prefixes_of(self._labels), self.per_label, thresholds, strict=True
        ):
            found |= {prefix + name: value for name, value in own.metrics(cutoff).items()}
        return found | (group_means(np.sum(self._group_totals, 0)) if self._group_totals else {})


def prefixes_of(labels: Sequence[str]) -> list[str]:
    """What each label's metrics start with, within MLflow's limits on a metric's name."""
    prefixes = [""]
    for label in labels[1:]:
        prefix = re.sub(r"\W", "_", label)[:100] + "_"
        while prefix in prefixes:
            prefix += "_"
        prefixes.append(prefix)
    return prefixes


def no_better_than_constant(
    labels: Sequence[str], metrics: Mapping[str, float | None]
) -> list[str]:
    """The labels that giving every row their mean would predict as well."""

    def gain(prefix: str) -> float | None:
        entropy = metrics.get(f"{prefix}normalized_entropy")
        return metrics.get(f"{prefix}r2") if entropy is None else 1 - entropy

    gains = zip(labels, map(gain, prefixes_of(labels)), strict=True)
    return [label for label, found in gains if found is not None and found <= 0]
