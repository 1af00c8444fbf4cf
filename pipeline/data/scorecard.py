"""The metrics of every label, by the names under which they are reported."""

import re
from collections.abc import Sequence

import numpy as np

from crossfuse.pipeline.data.target import Target
from crossfuse.pipeline.metrics import Errors, Scores


class Scorecard:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.tallies: list[Scores | Errors] = [
            Errors() if each.is_regression else Scores() for each in target.each
        ]

    @property
    def rows(self) -> int:
        return self.tallies[0].rows

    def update(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """The first two are [rows, labels]."""
        for place, tally in enumerate(self.tallies):
            tally.update(outputs[:, place], labels[:, place], weights)

    def compact(self) -> None:
        """Sums the batches that are still pending, so that less is sent to other workers."""
        for tally in self.tallies:
            if isinstance(tally, Scores):
                tally.totals()

    def add(self, other: "Scorecard") -> None:
        for tally, more in zip(self.tallies, other.tallies, strict=True):
            tally.absorb(more)  # type: ignore[arg-type]

    def best_thresholds(self) -> list[float]:
        return [t.best_threshold() if isinstance(t, Scores) else 0.0 for t in self.tallies]

    def metrics(self, thresholds: Sequence[float]) -> dict[str, float | None]:
        """The first label's have plain names, and another's start with its own."""
        found: dict[str, float | None] = {}
        for place, (prefix, tally) in enumerate(zip(self._prefixes(), self.tallies, strict=True)):
            own = tally.metrics(thresholds[place]) if isinstance(tally, Scores) else tally.metrics()
            found |= {prefix + name: value for name, value in own.items()}
        return found

    def _prefixes(self) -> list[str]:
        """MLflow takes few other characters in a metric's name, and at most 250."""
        prefixes = [""]
        for target in self._target.others:
            prefix = re.sub(r"\W", "_", target.label)[:100] + "_"
            while prefix in prefixes:
                prefix += "_"
            prefixes.append(prefix)
        return prefixes
