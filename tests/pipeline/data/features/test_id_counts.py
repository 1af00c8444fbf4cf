from collections import Counter

import numpy as np
import pytest

from crossfuse.pipeline.data.features import id_counts
from crossfuse.pipeline.data.features.id_counts import IdCounts, count_sorted
from crossfuse.pipeline.data.features.ids import mix


def test_counting_is_bounded_and_keeps_common_ids_that_come_late():
    tally, held = IdCounts(capacity=1000), 0
    for chunk in range(100):
        keys = np.arange(10_000 * chunk, 10_000 * (chunk + 1), dtype=np.uint64)
        tally.add(keys, np.ones(len(keys), int))
        if chunk >= 50:
            tally.add(np.array([2**60], np.uint64), np.array([5]))
        held = max(held, sum(len(run.keys) for run in tally._runs))
    keys, counts = tally.with_evidence(1)
    assert held < 280_000
    assert (keys[-1], counts[-1]) == (2**60, 250)


@pytest.mark.parametrize("spill_ids", [100, 10**6])
def test_every_id_is_counted_whether_or_not_the_counts_go_to_disk(monkeypatch, spill_ids):
    monkeypatch.setattr(id_counts, "SPILL_IDS", spill_ids)
    draws = mix(np.random.default_rng(0).integers(4000, size=(12, 500)).astype(np.uint64))
    total = IdCounts(None)
    for own in draws:
        task = IdCounts(None)
        task.add(*count_sorted(np.sort(own)))
        total.merge(task)
        total.compact()
    assert bool(total._spilled) == (spill_ids == 100)
    expected = sorted(pair for pair in Counter(draws.ravel().tolist()).items() if pair[1] >= 2)
    keys, counts = total.with_evidence(2)
    assert [*zip(keys.tolist(), counts.tolist(), strict=True)] == expected
