"""Counts ids by their keys, in bounded memory."""

import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import Keys
from crossfuse.pipeline.storage.mapped_files import scratch_array

# Without a capacity, more ids than this go to disk, and come back in so many ranges of keys.
SPILL_IDS, SPILL_RANGES = 1 << 21, 256


class _Run(NamedTuple):
    """Ascending keys, each with its lookups and its evidence. Without groups those are the same."""

    keys: Keys
    counts: NDArray[np.int64]
    evidence: NDArray[np.int64] | None

    @property
    def all_evidence(self) -> NDArray[np.int64]:
        return self.counts if self.evidence is None else self.evidence


class IdCounts:
    """Forgets the rarest ids whenever it has more than `capacity`. With None, it keeps them all."""

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity
        self._runs = [_Run(np.empty(0, np.uint64), np.empty(0, np.int64), None)]
        self._unmerged = 0
        self._spilled: list[tuple[int, NDArray[np.int64]]] = []

    def add(self, keys: Keys, counts: np.ndarray, evidence: np.ndarray | None = None) -> None:
        """`keys` are distinct and ascending."""
        self._runs.append(_Run(keys, counts, evidence))
        self._unmerged += len(keys)
        # Merging only when the backlog outgrows the total keeps the sorting near n log n.
        if self._unmerged > max(len(self._runs[0].keys), 1 << 18):
            self.compact()

    def compact(self) -> None:
        run = _merged(self._runs)
        if self._capacity is not None:
            kept = most_common(run.counts, self._capacity)
            run = _Run(*(None if values is None else values[kept] for values in run))  # type: ignore[arg-type]
        self._runs, self._unmerged = [run], 0

    def merge(self, other: "IdCounts") -> None:
        for run in other._runs:
            self.add(*run)
        if self._capacity is None and len(self._runs[0].keys) + self._unmerged > SPILL_IDS:
            self._spill()

    def with_evidence(self, least: int) -> tuple[Keys, NDArray[np.floating]]:
        """The ids that have so much, with their lookups. It can be asked once."""
        self.compact()
        if not self._spilled:
            is_kept = (run := self._runs[0]).all_evidence >= least
            return run.keys[is_kept], run.counts[is_kept].astype(float)
        self._spill()
        most, size = sum(int(ends[-1]) for _, ends in self._spilled), 0
        keys, counts = scratch_array(most, np.uint64), scratch_array(most, np.float32)
        with self._file:
            for run in self._ranges():
                is_kept = run.all_evidence >= least
                start, size = size, size + int(is_kept.sum())
                keys[start:size], counts[start:size] = run.keys[is_kept], run.counts[is_kept]
        return keys[:size], counts[:size]

    def _spill(self) -> None:
        run = _merged(self._runs)
        if not self._spilled:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        edges = np.arange(SPILL_RANGES, dtype=np.uint64) * np.uint64(2**64 // SPILL_RANGES)
        ends = np.append(run.keys.searchsorted(edges), len(run.keys))
        self._spilled.append((self._file.tell(), ends))
        self._file.write(np.stack([run.keys.view(np.int64), run.counts, run.all_evidence], 1).data)
        self._runs, self._unmerged = [_Run(run.keys[:0].copy(), run.counts[:0].copy(), None)], 0

    def _ranges(self) -> Iterator[_Run]:
        for number in range(SPILL_RANGES):
            runs = []
            for offset, ends in self._spilled:
                self._file.seek(offset + 24 * int(ends[number]))
                contents = self._file.read(24 * int(ends[number + 1] - ends[number]))
                keys, counts, evidence = np.frombuffer(contents, np.int64).reshape(-1, 3).T
                runs.append(_Run(keys.view(np.uint64), counts, evidence))
            yield _merged(runs)


def count_sorted(keys: Keys) -> tuple[Keys, NDArray[np.int64]]:
    starts = _run_starts(keys)
    return keys[starts], np.diff(starts, append=len(keys))


def most_common(counts: np.ndarray, limit: int) -> NDArray[np.bool_] | slice:
    """Selects the `limit` largest counts. Of equal ones, it takes the first."""
    if len(counts) <= limit:
        return slice(None)
    least = np.partition(counts, -limit)[-limit]
    is_kept: NDArray[np.bool_] = counts > least
    is_kept[np.flatnonzero(counts == least)[: limit - is_kept.sum()]] = True
    return is_kept


def _run_starts(keys: Keys) -> NDArray[np.int64]:
    return np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))


def _merged(runs: list[_Run]) -> _Run:
    if len(runs := [run for run in runs if len(run.keys)] or runs[:1]) == 1:
        return runs[0]
    keys = np.concatenate([run.keys for run in runs])
    # The stable sort merges what is already in order.
    keys = keys[order := keys.argsort(kind="stable")]
    lasts = np.append(_run_starts(keys)[1:], len(keys)) - 1

    def summed(pieces: list[NDArray[np.int64]]) -> NDArray[np.int64]:
        return np.diff(np.concatenate(pieces)[order].cumsum()[lasts], prepend=0)

    has_evidence = any(run.evidence is not None for run in runs)
    evidence = summed([run.all_evidence for run in runs]) if has_evidence else None
    return _Run(keys[lasts], summed([run.counts for run in runs]), evidence)
