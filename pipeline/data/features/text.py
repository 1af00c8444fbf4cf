"""Cuts texts into n-grams and words, with no dictionary. Stored models depend on the keys."""

import unicodedata
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import GOLDEN, Keys, as_ids, mix
from crossfuse.pipeline.errors import InputError

# Scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED = (0xE00, 0xF00), (0x1000, 0x10A0), (0x1780, 0x1800), (0x2E80, 0xA000), (0x20000, 0x40000)


class Texts:
    """Normalised texts: case, full-width forms and extra white space are dropped. Null is empty."""

    def __init__(self, column: str, values: pa.Array) -> None:
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        try:
            texts = values.cast(pa.large_string()).fill_null("")
        except pa.ArrowInvalid:
            raise InputError(f"column {column!r} is not UTF-8 text. Write it as that.") from None
        texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"[\s\pZ]+", " "))
        whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
        joined = pc.binary_join(whole, pa.scalar("", pa.large_string()))[0].as_py()
        self._rows = len(texts)
        self._codes = np.frombuffer(joined.encode("utf-32-le"), "<u4").astype(np.uint64)
        self._owners = np.repeat(np.arange(len(texts)), pc.utf8_length(texts).to_numpy())

    def characters(self, size: int) -> pa.Array:
        """Each text's distinct runs of `size` characters."""
        count = max(len(self._codes) - size + 1, 0)
        keys = np.zeros(count, np.uint64)
        for place in range(size):
            keys = mix(keys + GOLDEN + self._codes[place:][:count])
        owners = self._owners[:count]
        is_inside = owners == self._owners[size - 1 :]
        return self._distinct(keys[is_inside], owners[is_inside])

    def words(self) -> pa.Array:
        return self._distinct(*self._tokens)

    def tokens(self, limit: int) -> pa.Array:
        """Each text's first words, in order."""
        keys, owners = self._tokens
        is_early = np.arange(len(keys)) - owners.searchsorted(owners) < limit
        return self._lists(keys[is_early], owners[is_early])

    @cached_property
    def _tokens(self) -> tuple[Keys, NDArray[np.int64]]:
        """A word is a run of letters and digits. Any other character stands alone."""
        distinct, places = np.unique(self._codes, return_inverse=True)
        joins = np.array([_joins(code) for code in distinct.tolist()], bool)[places]
        goes_on = np.zeros(len(joins), bool)
        goes_on[1:] = joins[1:] & joins[:-1] & (self._owners[1:] == self._owners[:-1])
        starts = np.flatnonzero(~goes_on)
        within = np.arange(len(joins)) - starts[np.cumsum(~goes_on) - 1]
        keys = np.add.reduceat(mix(self._codes + within.astype(np.uint64) * GOLDEN), starts)
        is_word = self._codes[starts] != ord(" ")
        return keys[is_word], self._owners[starts][is_word]

    def _distinct(self, keys: Keys, owners: NDArray[np.int64]) -> pa.Array:
        _, first = np.unique(keys + owners.astype(np.uint64) * GOLDEN, return_index=True)
        first.sort()
        return self._lists(keys[first], owners[first])

    def _lists(self, keys: Keys, owners: NDArray[np.int64]) -> pa.Array:
        offsets = owners.searchsorted(np.arange(self._rows + 1))
        return pa.LargeListArray.from_arrays(offsets, as_ids(keys))


def _joins(code: int) -> bool:
    is_unspaced = any(start <= code < stop for start, stop in _UNSPACED)
    return unicodedata.category(chr(code))[0] in "LMN" and not is_unspaced
