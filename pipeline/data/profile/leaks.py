"""Finds a column that gives the label away, as one filled in after the event does."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import rankdata

LEAST_ROWS, LEAST_OF_A_CLASS = 200, 20
LEAK_AUC, LEAK_EXPLAINED = 0.99, 0.97
# Being null, or not, leaks if it marks this share of the rarer class and next to nothing else.
MARKED_SHARE, MARKED_PURITY = 0.2, 0.995
BINS = 64


def leak(values: NDArray[np.float64], labels: np.ndarray, is_ordered: bool) -> str | None:
    """Says how the values leak the label, if they do. NaN is null."""
    if len(labels) < LEAST_ROWS:
        return None
    if labels.dtype != bool:
        errors = (labels - guesses for guesses in _guesses(values, labels, is_ordered))
        explained = 1 - min(np.square(error).mean() for error in errors) / (labels.var() or np.inf)
        is_leak = explained >= LEAK_EXPLAINED and labels.var()
        return f"alone it explains {explained:.1%} of the label's variance" if is_leak else None
    rare = labels if labels.mean() < 0.5 else ~labels
    if (count := int(rare.sum())) < LEAST_OF_A_CLASS:
        return None
    for how, marked in {"null": np.isnan(values), "filled in": ~np.isnan(values)}.items():
        is_common = marked.sum() >= max(MARKED_SHARE * count, LEAST_OF_A_CLASS)
        if is_common and rare[marked].mean() >= MARKED_PURITY:
            return f"it is {how} only in rows of one class"
    ranks = max(rankdata(guesses)[rare].mean() for guesses in _guesses(values, rare, is_ordered))
    auc = (ranks - (count + 1) / 2) / (len(rare) - count)
    return f"alone it has an AUC of {auc:.3f}" if auc >= LEAK_AUC else None


def _guesses(values: NDArray[np.float64], labels: np.ndarray, is_ordered: bool) -> list[np.ndarray]:
    """The mean label of the other rows with the same value and, for a number, with a near one."""
    groups = [pd.factorize(values, use_na_sentinel=False)[0]]
    if is_ordered:
        ranks = rankdata(values, "min", nan_policy="omit")
        groups.append(np.nan_to_num(ranks * BINS // len(values), nan=BINS + 1).astype(int))
    half, guesses = np.random.default_rng(0).integers(2, size=len(labels)), []
    for group in groups:
        # Each half is guessed from the other, so an id that is seen once tells nothing.
        own, other, size = 2 * group + half, 2 * group + 1 - half, 2 * group.max() + 2
        sums, counts = np.bincount(own, labels, size)[other], np.bincount(own, None, size)[other]
        guesses.append(np.where(counts > 0, sums / counts.clip(min=1), labels.mean()))
    return guesses
