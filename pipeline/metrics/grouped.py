"""Exact metrics within groups, in bounded memory, wherever a group's rows were scored.

Rows go to a scratch file, sorted into partitions by their group's key. Each worker then measures
its own partitions, one at a time.
"""

import tempfile
from collections.abc import Callable

import numpy as np

from crossfuse.pipeline.metrics.catalog import GROUP_METRICS
from crossfuse.pipeline.metrics.intervals import LabelledRows

PARTITION_ROWS = 1 << 20
ROW = np.dtype([("group", "u8"), ("logit", "f4"), ("weight", "f4"), ("label", "?")])

# Sends each worker its array, and gives what they all sent to this one.
Exchange = Callable[[list[np.ndarray]], np.ndarray]


class GroupMetrics:
    """`rows` is about how many all the workers score together."""

    def __init__(self, rows: int, workers: int = 1) -> None:
        self._workers = workers
        self._partitions = workers * max(-(-rows // (workers * PARTITION_ROWS)), 1)
        self._file = tempfile.SpooledTemporaryFile(PARTITION_ROWS * ROW.itemsize)  # noqa: SIM115
        self._pending: list[np.ndarray] = []
        self._pending_rows = 0
        # For each write, where in the file each partition's rows start, and where the last ends.
        self._offsets: list[np.ndarray] = []
        self._lone_positives = 0

    def update(
        self, groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        rows = np.empty(len(groups), ROW)
        rows["group"], rows["logit"], rows["weight"], rows["label"] = (
            groups,
            logits,
            weights,
            labels,
        )
        # A row with a null key is a group by itself: it has no AUC, and nothing outranks it.
        self._lone_positives += int(rows["label"][groups == 0].sum())
        self._pending.append(rows[groups != 0])
        self._pending_rows += len(rows)
        if self._pending_rows >= PARTITION_ROWS:
            self._write()

    def totals(self, exchange: Exchange = np.concatenate) -> np.ndarray:
        """[metrics, 2]: each one's sum over this worker's groups, and their count."""
        self._write()
        totals = np.zeros((len(GROUP_METRICS), 2))
        totals[GROUP_METRICS.index("ndcg")] += self._lone_positives
        with self._file:
            for first in range(0, self._partitions, self._workers):
                own = exchange([self._read(first + rank) for rank in range(self._workers)])
                groups = np.unique(own["group"], return_inverse=True)[1]
                rows = LabelledRows(own["label"], own["weight"].astype(float), groups)
                for total, metric in zip(totals, GROUP_METRICS, strict=True):
                    values = rows.by_group(metric, own["logit"])
                    total += np.nansum(values), np.count_nonzero(~np.isnan(values))
        return totals

    def _write(self) -> None:
        rows = np.concatenate([np.empty(0, ROW), *self._pending])
        partitions = (rows["group"] % np.uint64(self._partitions)).astype(np.int64)
        ends = np.bincount(partitions, minlength=self._partitions).cumsum()
        self._offsets.append(self._file.tell() + np.append(0, ends) * ROW.itemsize)
        self._file.write(rows[partitions.argsort(kind="stable")].tobytes())
        self._pending, self._pending_rows = [], 0

    def _read(self, partition: int) -> np.ndarray:
        pieces = []
        for start, end in (
            offsets[partition : partition + 2].tolist() for offsets in self._offsets
        ):
            self._file.seek(start)
            pieces.append(self._file.read(end - start))
        return np.frombuffer(bytearray().join(pieces), ROW)


def group_means(totals: np.ndarray) -> dict[str, float | None]:
    """The metrics, from the sum of all the workers' totals."""
    means = (total / count if count else None for total, count in totals.tolist())
    return dict(zip(GROUP_METRICS, means, strict=True))
