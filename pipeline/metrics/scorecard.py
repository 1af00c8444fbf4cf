"""The metrics of every label, by the names under which they are reported."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from crossfuse.pipeline.metrics.catalog import Task
from crossfuse.pipeline.metrics.mergeable import BinaryMetrics, RegressionMetrics


class Scorecard:
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        """`tasks` has each label's task, by its column."""
        self._labels = list(tasks)
        self.per_label: list[BinaryMetrics | RegressionMetrics] = [
            RegressionMetrics() if task == "regression" else BinaryMetrics()
            for task in tasks.values()
        ]

    @property
    def rows(self) -> int:
        return self.per_label[0].rows

    def update(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """`outputs` and `labels` are [rows, labels]."""
        for place, own in enumerate(self.per_label):
            own.update(outputs[:, place], labels[:, place], weights)

    def compact(self) -> None:
        """Sums the batches that are still pending, so that less is sent to other workers."""
        for own in self.per_label:
            if isinstance(own, BinaryMetrics):
                own.totals()

    def add(self, other: "Scorecard") -> None:
        for own, more in zip(self.per_label, other.per_label, strict=True):
            own.merge(more)  # type: ignore[arg-type]

    def best_thresholds(self) -> list[float]:
        return [t.best_threshold() if isinstance(t, BinaryMetrics) else 0.0 for t in self.per_label]

    def metrics(self, thresholds: Sequence[float]) -> dict[str, float | None]:
        """The first label's metrics have plain names, and another's start with its column."""
        found: dict[str, float | None] = {}
        for prefix, own, cutoff in zip(self._prefixes(), self.per_label, thresholds, strict=True):
            found |= {prefix + name: value for name, value in own.metrics(cutoff).items()}
        return found

    def _prefixes(self) -> list[str]:
        """Each label's prefix, within MLflow's limits on a metric's name."""
        prefixes = [""]
        for label in self._labels[1:]:
            prefix = re.sub(r"\W", "_", label)[:100] + "_"
            while prefix in prefixes:
                prefix += "_"
            prefixes.append(prefix)
        return prefixes
