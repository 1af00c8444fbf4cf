"""Finds keys in a sorted vocabulary, in about one step each."""

import numpy as np
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import Keys

# Small vocabularies get more slots than keys, so that few keys share one.
SPARE_BITS, MOST_SPARE_SLOT_BITS = 3, 20
# Each process has its own slots, so their number must not grow with a huge vocabulary.
MOST_SLOT_BITS = 21
FEW_KEYS = 32


class KeyIndex:
    """Keys are hashes, so a key's first bits say nearly where it stands among the others."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        bits = len(keys).bit_length()
        self._is_crowded = bits - 1 > MOST_SLOT_BITS
        bits = min(max(bits - 1, min(bits + SPARE_BITS, MOST_SPARE_SLOT_BITS)), MOST_SLOT_BITS)
        self._shift = np.uint64(64 - bits)
        slots = np.arange(1 << bits, dtype=np.uint64) << self._shift
        self._starts = keys.searchsorted(slots).astype(np.int32)
        self._halvings = int(np.diff(self._starts, append=len(keys)).max()).bit_length()

    def find(self, keys: Keys) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each key's place in the vocabulary, and whether it is really there."""
        if len(keys) <= FEW_KEYS and len(self._keys):
            places = self._keys.searchsorted(keys)
            return places, self._keys.take(places, mode="clip") == keys
        places = self._starts.take((keys >> self._shift).view(np.int64)).astype(np.int64)
        if len(self._keys) == 0:
            return places, np.zeros(len(keys), bool)
        # A binary search from the slot's start, whose steps touch few cache lines.
        for power in reversed(range(self._halvings * self._is_crowded)):
            places += (self._keys.take(places + ((1 << power) - 1), mode="clip") < keys) << power
        found = self._keys.take(places, mode="clip")
        further = np.flatnonzero(found < keys)
        places[further] = self._keys.searchsorted(keys[further])
        found[further] = self._keys.take(places[further], mode="clip")
        return places, found == keys


def find_sorted(known: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, NDArray[np.bool_]]:
    """Each value's place in the sorted array `known`, and whether it is really there."""
    if len(known) == 0:
        return np.zeros(len(values), np.int64), np.zeros(len(values), bool)
    places = np.minimum(np.searchsorted(known, values), len(known) - 1)
    return places, known[places] == values
