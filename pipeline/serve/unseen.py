"""Warns of a column whose ids are mostly new to the model, as when they are spelled differently."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.features.encoders import UNSEEN_ROW, Encoders

# The share of unseen ids must be this far above training's, over at least this many lookups.
MARGIN = 0.5
MIN_LOOKUPS = 50

log = logging.getLogger(__name__)


class UnseenIds:
    def __init__(self, encoders: Encoders) -> None:
        self._encoders = encoders
        self.counts = np.zeros((len(encoders.lookups), 2), np.int64)

    def count(self, encoded: Sequence[pa.Array]) -> None:
        for counts, column in zip(self.counts, encoded, strict=False):
            rows = (column.flatten() if pa.types.is_large_list(column.type) else column).to_numpy()
            counts += int(np.count_nonzero(rows == UNSEEN_ROW)), len(rows)

    def warn(self) -> None:
        for field, (unseen, lookups) in enumerate(self.counts):
            frequencies = self._encoders.tables[self._encoders.table_of_field[field]].frequencies
            usual = frequencies[UNSEEN_ROW] / frequencies.sum()
            if lookups >= MIN_LOOKUPS and unseen / lookups > usual + MARGIN:
                column = self._encoders.lookups[field].column
                log.warning(
                    f"{unseen / lookups:.0%} of the ids in {column!r} are new to the model, "
                    f"against {usual:.0%} in training. Check their spelling."
                )
