"""A setting's metrics over its seeds, with intervals that allow for the seeds and for the rows.

Every run scores the same held-out rows, so a difference is paired by row and by seed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from scipy.stats import t as student

from crossfuse.pipeline.metrics.catalog import GROUP_METRICS
from crossfuse.pipeline.metrics.intervals import (
    CONFIDENCE,
    Estimate,
    Interval,
    LabelledRows,
    labelled_rows,
    numbered_groups,
)
from crossfuse.pipeline.studies.study import Trial
from crossfuse.pipeline.train.training_setup import SAMPLE_FILE

_DECIDED = ("precision", "recall", "f1")


@dataclass(frozen=True)
class Measure:
    """`errors` are the rows' shares of the error of the mean over the seeds."""

    by_seed: dict[int, float]
    errors: np.ndarray

    def __sub__(self, other: "Measure") -> "Measure":
        """The difference by seed. A seed that `other` lacks is compared with its mean."""
        usual = float(np.mean([*other.by_seed.values()]))
        gaps = {seed: own - other.by_seed.get(seed, usual) for seed, own in self.by_seed.items()}
        return Measure(gaps, self.errors - other.errors)

    def interval(self) -> Interval:
        values = np.array([*self.by_seed.values()])
        mean = float(values.mean())
        reach = Estimate(0, self.errors).interval().high
        if len(values) > 1:
            quantile = student.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
            reach = float(np.hypot(reach, quantile * values.std(ddof=1) / len(values) ** 0.5))
        return Interval(mean, mean - reach, mean + reach)


def measures(trials: Sequence[Trial]) -> dict[str, Measure]:
    """The metrics of one setting's finished trials: on the test rows, or else on validation."""
    found: dict[str, dict[int, Estimate]] = {}
    for trial in trials:
        assert trial.result is not None
        name = held_out(trial)
        split = trial.data.splits[name]
        sample = safetensors.numpy.load(trial.folder.read(SAMPLE_FILE))
        groups = numbered_groups(sample["groups"]) if "groups" in sample else None
        rows = labelled_rows(
            split.target.is_regression, sample["labels"], sample["weights"], groups
        )
        own = estimates(rows, sample["outputs"], float(sample["threshold"][0]))
        # The value is that of all the rows, and its error is smaller than the sample's.
        share = (len(rows.labels) / split.rows) ** 0.5
        for metric, estimate in own.items():
            if (value := trial.result.metrics.get(f"{name}_{metric}")) is not None:
                by_seed = found.setdefault(metric, {})
                by_seed[trial.data.config.train.seed] = Estimate(value, share * estimate.errors)
    return {metric: over_seeds(by_seed) for metric, by_seed in found.items()}


def over_seeds(by_seed: dict[int, Estimate]) -> Measure:
    errors = np.mean([estimate.errors for estimate in by_seed.values()], axis=0)
    return Measure({seed: estimate.value for seed, estimate in by_seed.items()}, errors)


def estimates(rows: LabelledRows, outputs: np.ndarray, threshold: float) -> dict[str, Estimate]:
    # The reader interleaves the classes of a file that is sorted by label. This undoes that.
    order = np.argsort(rows.labels.astype(np.float32), kind="stable")
    rows, outputs = rows[order], outputs[order]
    if "rmse" in rows.METRICS:
        return {name: getattr(rows, name)(outputs) for name in ("rmse", "mae")}
    found = {"logloss": rows.logloss(outputs)}
    if rows.rarer_class:
        found["auc"] = rows.auc(outputs)
        found |= dict(zip(_DECIDED, rows.decided(outputs >= threshold), strict=True))
    for name in GROUP_METRICS if rows.groups is not None else ():
        if estimate := getattr(rows, name)(outputs):
            found[name] = estimate
    return found


def held_out(trial: Trial) -> str:
    return "test" if "test" in trial.data.splits else "valid"
