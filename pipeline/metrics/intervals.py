"""Estimates with confidence intervals, which stay paired when two models score the same rows.

An estimate is kept with each row's share of its error, to first order. Subtracting two estimates
subtracts those shares, so whatever the models have in common cancels. For the AUC this is the
method of DeLong, DeLong and Clarke-Pearson 1988, with weights.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import ClassVar

import numpy as np

from crossfuse.pipeline.metrics.mergeable import sigmoid

CONFIDENCE, _MANY = 0.95, 200
# NDCG counts a group's first ten rows.
_DISCOUNTS = np.append(1 / np.log2(np.arange(2, 12)), 0)


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    @property
    def reach(self) -> float:
        return max(self.high - self.value, self.value - self.low)

    def within(self, least: float, most: float) -> "Interval":
        return Interval(self.value, max(self.low, least), min(self.high, most))


@dataclass(frozen=True)
class Estimate:
    """A value, with each row's share of its error, or each group's if the rows have groups."""

    value: float
    errors: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.errors - other.errors)

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value + other.value, self.errors + other.errors)

    def interval(self, confidence: float = CONFIDENCE) -> Interval:
        reach = NormalDist().inv_cdf((1 + confidence) / 2)
        if 1 < (count := np.count_nonzero(self.errors)) < _MANY:
            from scipy.special import stdtrit

            # Student's t, since the spread of a few groups is itself uncertain.
            reach = float(stdtrit(count - 1, (1 + confidence) / 2) * np.sqrt(count / (count - 1)))
        reach *= float(np.linalg.norm(self.errors))
        return Interval(self.value, self.value - reach, self.value + reach)


@dataclass(frozen=True)
class LabelledRows:
    """Rows with a two-class label. Rows that share one of the `groups` may be correlated."""

    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    # The loss comes first.
    METRICS: ClassVar[tuple[str, ...]] = "logloss", "auc", "group_auc", "ndcg", "calibration"

    def __getitem__(self, chosen: np.ndarray) -> "LabelledRows":
        groups = None if self.groups is None else self.groups[chosen]
        return type(self)(self.labels[chosen], self.weights[chosen], groups)

    @property
    def positives(self) -> int:
        return int(self.labels.sum())

    def loss(self, outputs: np.ndarray) -> Estimate:
        return getattr(self, self.METRICS[0])(outputs)

    @property
    def rarer_class(self) -> int:
        positives = int(np.count_nonzero(self.weights[self.labels]))
        return min(positives, int(np.count_nonzero(self.weights)) - positives)

    @cached_property
    def evidence(self) -> int:
        """The groups that hold the rarer class. Without groups, its rows."""
        if self.groups is None:
            return self.rarer_class
        return min(map(len, self._groups_by_class))

    @property
    def mixed_groups(self) -> int:
        """The groups that hold both classes. Only these tell how well a model ranks within one."""
        return len(np.intersect1d(*self._groups_by_class))

    @cached_property
    def _groups_by_class(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.groups is not None
        is_counted = self.weights > 0
        negative, positive = (self.groups[(self.labels == each) & is_counted] for each in (0, 1))
        return np.unique(negative), np.unique(positive)

    def logloss(self, logits: np.ndarray) -> Estimate:
        losses = np.logaddexp(0, logits.astype(float) * np.where(self.labels, -1, 1))
        return self._ratio(self.weights * losses, self.weights)

    def constant_loss(self) -> Estimate:
        """The loss of scoring every row with these rows' own positive rate."""
        odds = self.weights[self.labels].sum() / self.weights[~self.labels].sum()
        return self.logloss(np.full(len(self.labels), np.log(odds)))

    def decided(self, is_flagged: np.ndarray) -> list[Estimate]:
        """Precision, recall and F1."""
        hits, flagged, positive = (
            self.weights * x for x in (self.labels & is_flagged, is_flagged, self.labels)
        )
        precision = self._ratio(hits, flagged) if flagged.any() else self._ratio(hits, positive)
        return [precision, self._ratio(hits, positive), self._ratio(2 * hits, flagged + positive)]

    def calibration(self, logits: np.ndarray) -> Estimate:
        return self._ratio(self.weights * sigmoid(logits), self.weights * self.labels)

    def auc(self, logits: np.ndarray) -> Estimate:
        beaten, _ = self._pairs(logits, np.zeros(len(logits), np.int64))
        positives = self.weights[self.labels].sum()
        own_class = np.where(self.labels, positives, self.weights.sum() - positives)
        value = float((self.weights * beaten)[self.labels].sum() / positives)
        return self._estimate(value, self.weights * (beaten - value) / own_class)

    def group_auc(self, logits: np.ndarray) -> Estimate | None:
        return _mean_over_groups(self.by_group("group_auc", logits))

    def ndcg(self, logits: np.ndarray) -> Estimate | None:
        return _mean_over_groups(self.by_group("ndcg", logits))

    def by_group(self, metric: str, logits: np.ndarray) -> np.ndarray:
        """Each group's AUC, or NaN if it lacks a class; or its NDCG, or NaN without a positive."""
        assert self.groups is not None
        if not len(logits):
            return np.empty(0)
        if metric == "ndcg":
            found, best = _discounted_gains(self.groups, logits, self.labels)
        else:
            beaten, has_rivals = self._pairs(logits, self.groups)
            found = np.bincount(self.groups, self.weights * self.labels * beaten)
            best = np.bincount(self.groups, self.weights * self.labels * has_rivals)
        return found / np.where(best > 0, best, np.nan)

    def _pairs(self, logits: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The share of its group's other class that each row is in order with, if there is any."""
        _, ranks = np.unique(logits, return_inverse=True)
        levels, level = np.unique(groups * len(logits) + ranks, return_inverse=True)
        first = np.searchsorted(levels, groups * len(logits))
        after_last = np.searchsorted(levels, (groups + 1) * len(logits))
        shares, has_rivals = np.zeros(len(logits)), np.zeros(len(logits), bool)
        for is_positive in (True, False):
            own = self.labels == is_positive
            at_level = np.bincount(level, self.weights * ~own)
            below = np.append(0, np.cumsum(at_level))
            total = below[after_last] - below[first]
            lower = (below[level] - below[first] + at_level[level] / 2) / np.where(total, total, 1)
            shares[own] = (lower if is_positive else 1 - lower)[own]
            has_rivals[own] = total[own] > 0
        return shares, has_rivals

    def _ratio(self, above: np.ndarray, below: np.ndarray) -> Estimate:
        value = float(above.sum() / below.sum())
        return self._estimate(value, (above - value * below) / below.sum())

    def _estimate(self, value: float, errors: np.ndarray) -> Estimate:
        return Estimate(value, errors if self.groups is None else np.bincount(self.groups, errors))


@dataclass(frozen=True)
class NumericLabels(LabelledRows):
    """Rows with a numeric label. Their AUC is that of telling which are above the median."""

    METRICS = "rmse", "auc", "group_auc", "mae"

    @cached_property
    def _halves(self) -> LabelledRows:
        median = np.median(self.labels)
        above = self.labels > median if self.labels.max() > median else self.labels >= median
        return LabelledRows(above, self.weights, self.groups)

    @property
    def positives(self) -> int:
        return 0

    @property
    def rarer_class(self) -> int:
        return self._halves.rarer_class

    @cached_property
    def evidence(self) -> int:
        return self._halves.evidence

    @property
    def mixed_groups(self) -> int:
        return self._halves.mixed_groups

    def rmse(self, predicted: np.ndarray) -> Estimate:
        squared = self._ratio(self.weights * (predicted - self.labels) ** 2, self.weights)
        return Estimate(squared.value**0.5, squared.errors / (2 * squared.value**0.5 or 1))

    def mae(self, predicted: np.ndarray) -> Estimate:
        return self._ratio(self.weights * np.abs(predicted - self.labels), self.weights)

    def constant_loss(self) -> Estimate:
        return self.rmse(np.full(len(self.labels), np.average(self.labels, weights=self.weights)))

    def auc(self, logits: np.ndarray) -> Estimate:
        return self._halves.auc(logits)

    def group_auc(self, logits: np.ndarray) -> Estimate | None:
        return self._halves.group_auc(logits)


def _discounted_gains(
    groups: np.ndarray, logits: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's DCG, and its best possible one. Rows with equal scores share their gains."""
    order = np.lexsort((-logits, groups))
    groups, logits, labels = groups[order], logits[order], labels[order]
    ties = np.append(0, np.cumsum((groups[1:] != groups[:-1]) | (logits[1:] != logits[:-1])))
    gains = (np.bincount(ties, labels) / np.bincount(ties))[ties]
    places = np.arange(len(groups)) - groups.searchsorted(groups)
    found = np.bincount(groups, gains * _DISCOUNTS.take(places, mode="clip"))
    positives = np.bincount(groups, labels).astype(int)
    return found, np.append(0, _DISCOUNTS.cumsum()).take(positives, mode="clip")


def _mean_over_groups(values: np.ndarray) -> Estimate | None:
    if (count := np.count_nonzero(~np.isnan(values))) < 2:
        return None
    mean = float(np.nanmean(values))
    return Estimate(mean, np.nan_to_num(values - mean) / count)


def numbered_groups(keys: np.ndarray) -> np.ndarray:
    """Numbers the groups from 0. Each row with a null key, which is 0, is a group of its own."""
    distinct, groups = np.unique(keys, return_inverse=True)
    groups[keys == 0] = len(distinct) + np.arange(np.count_nonzero(keys == 0))
    return groups


def design_effect(groups: np.ndarray, values: np.ndarray) -> float:
    """How many of these rows tell as much as one independent row (Rao and Scott 1981)."""
    sizes, rows = np.bincount(groups).astype(float), len(groups)
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) == 1 or len(sizes) == 1:
        return float(sizes @ sizes / rows)
    shares, (_, cells) = counts / rows, np.unique(groups * rows + kinds, return_counts=True)
    # The squared gaps between each group's count of each value, and the count that was expected.
    scatter = (
        cells @ cells - 2 * sizes[groups] @ shares[kinds] + (shares @ shares) * (sizes @ sizes)
    )
    return max(float(scatter / (rows * (1 - shares @ shares))), 1.0)


def labelled_rows(
    is_regression: bool, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray | None = None
) -> LabelledRows:
    weights = weights.astype(float)
    if is_regression:
        return NumericLabels(labels.astype(float), weights, groups)
    return LabelledRows(labels.astype(bool), weights, groups)
