"""Features and splits read times with one parser."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from crossfuse.pipeline.data.features.times import as_timestamps, time_order
from crossfuse.pipeline.errors import InputError

NOON = datetime(2026, 1, 31, 12, 0, 0, 250_000, UTC)
TEXTS = ["2026-01-31 12:00:00.25", "2026-01-31T13:00:00.250000999+01:00", "", None]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(TEXTS),
        pa.array(TEXTS).dictionary_encode(),
        pa.array([NOON, NOON, None, None], pa.timestamp("ns", "Asia/Tokyo")),
    ],
)
def test_a_split_takes_whatever_a_feature_does(values):
    assert as_timestamps("t", values).to_pylist() == [NOON.replace(tzinfo=None)] * 2 + [None] * 2
    np.testing.assert_equal(time_order("t", values), [NOON.timestamp() * 1e6] * 2 + [np.nan] * 2)


@pytest.mark.parametrize("values", [[3, 20260131, None], ["3", "20260131", ""]])
def test_numbers_only_have_to_sort(values):
    np.testing.assert_equal(time_order("t", pa.array(values)), [3, 20260131, np.nan])


@pytest.mark.parametrize("read", [as_timestamps, time_order])
def test_both_refuse_the_same_text(read):
    with pytest.raises(InputError, match="'01/02/2026', and needs times such as"):
        read("t", pa.array(["01/02/2026"]))
