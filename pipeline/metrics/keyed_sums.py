"""Sums by key, for streams that are too long to keep."""

import numpy as np
from numpy.typing import NDArray


class KeyedSums:
    """Sums values by key as they arrive. A subclass's `shrink` bounds the number of keys."""

    def __init__(self, columns: int) -> None:
        self._keys: list[NDArray[np.uint64]] = [np.empty(0, np.uint64)]
        self._sums: list[NDArray[np.float64]] = [np.empty((columns, 0))]
        self._unmerged = 0

    def add(self, keys: NDArray[np.uint64], sums: NDArray[np.float64]) -> None:
        """Adds keys [n] with their values [columns, n]."""
        self._keys.append(keys)
        self._sums.append(sums)
        self._unmerged += len(keys)
        # Merging only when the backlog outgrows the total keeps the sorting near n log n.
        if self._unmerged > max(len(self._keys[0]), 1 << 16):
            self.totals()

    def totals(self) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
        """The distinct keys in ascending order, and their sums."""
        merged = merge_equal(np.concatenate(self._keys), np.concatenate(self._sums, axis=1))
        keys, sums = self.shrink(*merged)
        self._keys, self._sums, self._unmerged = [keys], [sums], 0
        return keys, sums

    def shrink(
        self, keys: NDArray[np.uint64], sums: NDArray[np.float64]
    ) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
        raise NotImplementedError


def merge_equal(
    keys: NDArray[np.uint64], sums: NDArray[np.float64]
) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.array([np.bincount(places, row, len(distinct)) for row in sums], float)
