"""Tells integer ids from quantities, when a column's name doesn't.

Only rare values are at stake: as a number, every common value gets a table row of its own anyway.
"""

from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.fitters import fit_bins
from crossfuse.pipeline.data.features.kinds import COMMON_VALUE_COUNT

MIN_DISTINCT, LEAST_MEAN_COUNT = 200, 3
# In standard errors: chance alone exceeds it about once in three million columns.
ID_EVIDENCE = 5.0


def integer_kind(
    numbers: NDArray[np.float64], labels: NDArray[np.bool_]
) -> Literal["id", "number", "either"]:
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(values) < MIN_DISTINCT:
        return "number"
    if not (_popularity_ignores_order(counts) or _rare_values_matter(numbers, labels)):
        return "number"
    # Ids are mostly numbered in sequence, or hashed over a huge range. Quantities have a thin tail.
    spread = values[-1] - values[0]
    is_spaced_so = len(values) > spread / 10 or spread > max(2**31, values[-1] / 2)
    if is_spaced_so:
        return "id"
    # If most values hardly repeat, a row for each would only learn their labels by heart.
    return "either" if counts.mean() >= LEAST_MEAN_COUNT else "number"


def _popularity_ignores_order(counts: NDArray[np.int64]) -> bool:
    """Some values are far commoner than chance allows, and their neighbours are not."""
    popularity = np.log(counts) - np.log(counts).mean()
    neighbours_agree = popularity[1:] @ popularity[:-1] > 0.1 * popularity @ popularity
    return bool(counts.var() > 3 * counts.mean() and not neighbours_agree)


def _rare_values_matter(numbers: NDArray[np.float64], labels: NDArray[np.bool_]) -> bool:
    """Whether rows that share a rare value also share a label, more than their bin explains."""
    bins = fit_bins("", numbers, bins=256).lookup(pa.array(numbers))
    residuals = labels - (np.bincount(bins, labels) / np.bincount(bins).clip(min=1))[bins]
    _, value, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    rare = counts < COMMON_VALUE_COUNT
    first, second, fourth = (np.bincount(value, residuals**power)[rare] for power in (1, 2, 4))
    # Sums over the pairs of rows with equal values: their residuals' products, and the squares.
    agreement, variance = (first**2 - second).sum() / 2, (second**2 - fourth).sum() / 2
    return bool(variance > 1 and agreement > ID_EVIDENCE * np.sqrt(variance))
