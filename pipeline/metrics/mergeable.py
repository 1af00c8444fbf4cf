"""Metrics that merge across batches and workers, in bounded memory."""

import numpy as np
from numpy.typing import NDArray

from crossfuse.pipeline.metrics.keyed_sums import KeyedSums, merge_equal

MAX_LEVELS = 1 << 18
_SIGN = np.uint32(1 << 31)

Curve = tuple[list[float], list[float]]


class BinaryMetrics(KeyedSums):
    """The weight of negatives and of positives at each distinct float32 logit.

    Ranking metrics are exact up to MAX_LEVELS distinct logits. Beyond that, the logits' lowest bits
    are dropped until they fit, which adapts to any range of scores and any order of merging.
    """

    def __init__(self) -> None:
        super().__init__(columns=2)
        self.rows = 0
        self._loss = 0.0
        self._score = 0.0
        self._dropped_bits = 0

    def update(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        wide, labels, weights = (values.astype(np.float64) for values in (logits, labels, weights))
        self.rows += len(logits)
        with np.errstate(invalid="ignore"):
            self._loss += float((weights * np.logaddexp(0, wide * (1 - 2 * labels))).sum())
            self._score += float((weights * sigmoid(wide)).sum())
        # Adding zero turns -0.0 into 0.0. Flipping bits so makes integers sort as the floats do.
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.uint32)
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN).astype(np.uint64)
        self.add(keys, np.stack([weights * (1 - labels), weights * labels]))

    def merge(self, other: "BinaryMetrics") -> None:
        levels = other.totals()
        self.rows += other.rows
        self._loss += other._loss
        self._score += other._score
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self.add(*levels)

    def shrink(
        self, keys: NDArray[np.uint64], sums: NDArray[np.float64]
    ) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
        while True:
            if bits := np.uint64(self._dropped_bits):
                keys, sums = merge_equal(keys >> bits << bits, sums)
            if len(keys) <= MAX_LEVELS:
                return keys, sums
            self._dropped_bits += 1

    def best_threshold(self) -> float:
        """The logit with the best F1: halfway between the last row flagged and the next."""
        logits, negative, positive = self._levels()
        if not (positive.sum() and negative.sum()):
            return 0.0
        last = np.argmax(np.cumsum(positive) / (np.cumsum(positive + negative) + positive.sum()))
        return float(np.append(logits, logits[-1] - 1)[last : last + 2].mean())

    def metrics(self, threshold: float = 0.0) -> dict[str, float | None]:
        """A metric that these rows leave undefined, such as the AUC of one class, is None."""
        logits, negative, positive = self._levels()
        negatives, positives = float(negative.sum()), float(positive.sum())
        total = negatives + positives
        found, flagged = np.cumsum(positive), np.cumsum(positive + negative)
        hits = float(positive[logits >= threshold].sum())
        alarms = hits + float(negative[logits >= threshold].sum())
        entropy = -sum(count * np.log(count / total) for count in (negatives, positives) if count)
        return {
            "auc": _ratio((negative * (found - positive / 2)).sum(), negatives * positives),
            "logloss": _ratio(self._loss, total),
            "pr_auc": _ratio((positive * found / flagged).sum(), positives),
            "calibration": _ratio(self._score, positives),
            "normalized_entropy": _ratio(self._loss, entropy),
            "precision": _ratio(hits, alarms) or 0.0,
            "recall": _ratio(hits, positives),
            "f1": _ratio(2 * hits, alarms + positives),
            "threshold": float(sigmoid(np.array(threshold))),
        }

    def roc_curve(self, points: int = 200) -> Curve:
        """False and true positive rates."""
        _, negative, positive = self._levels()
        if not (negative.sum() and positive.sum()):
            return [], []
        false, true = (np.append(0, np.cumsum(side)) / side.sum() for side in (negative, positive))
        kept = np.unique(np.searchsorted((false + true)[:-1], np.linspace(0, 2, points)))
        return false[kept].tolist(), true[kept].tolist()

    def calibration_curve(self, groups: int = 10) -> Curve:
        """The mean score and the share of positives, in groups of equal weight."""
        logits, negative, positive = self._levels()
        weight = negative + positive
        group = ((np.cumsum(weight) - weight / 2) / weight.sum() * groups).astype(np.uint64)
        _, (total, score, found) = merge_equal(
            group, np.stack([weight, weight * sigmoid(logits), positive])
        )
        return (score / total).tolist(), (found / total).tolist()

    def _levels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Logits from the highest down, with the weight of negatives and positives at each."""
        keys, sums = self.totals()
        kept = np.flatnonzero(sums.sum(axis=0) > 0)[::-1]
        bits = keys[kept].astype(np.uint32)
        logits = np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float32)
        return logits, sums[0, kept], sums[1, kept]


class RegressionMetrics:
    """The errors of a numeric label's predictions."""

    def __init__(self) -> None:
        self.rows = 0
        self._sums = np.zeros(6)

    def update(self, predicted: np.ndarray, sums: np.ndarray, weights: np.ndarray) -> None:
        sums = sums.astype(np.float64)
        errors = predicted - sums
        terms = np.ones(len(errors)), errors, np.abs(errors), errors**2, sums, sums**2
        self.rows += len(errors)
        self._sums += (np.stack(terms) * weights).sum(1)

    def merge(self, other: "RegressionMetrics") -> None:
        self.rows += other.rows
        self._sums += other._sums

    def metrics(self, threshold: float = 0.0) -> dict[str, float | None]:
        if not self._sums[0]:
            return dict.fromkeys(["rmse", "mae", "r2", "bias"])
        bias, absolute, squared, mean, square = (self._sums[1:] / self._sums[0]).tolist()
        variance = square - mean**2
        r2 = 1 - squared / variance if variance > 1e-12 * square else None
        return {"rmse": squared**0.5, "mae": absolute, "r2": r2, "bias": bias}


def sigmoid(logits: np.ndarray) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
