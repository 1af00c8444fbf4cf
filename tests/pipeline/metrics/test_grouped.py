import numpy as np
import pytest
import torch
import torch.distributed as dist
from process_group import on_ranks
from sklearn.metrics import ndcg_score, roc_auc_score

from crossfuse.pipeline.metrics import grouped
from crossfuse.pipeline.system.hardware import exchanged, gathered

ROWS = 1500


def scored_rows():
    """Scattered groups of many sizes, with tied scores. Key 0 is null."""
    random = np.random.default_rng(0)
    groups = (random.random(ROWS) ** 2 * 120).astype(np.uint64)
    logits = random.normal(size=ROWS).round(1).astype(np.float32)
    return groups, logits, random.logistic(size=ROWS) < logits - 1, np.ones(ROWS, np.float32)


def measured():
    grouped.PARTITION_ROWS, rank, workers = 100, dist.get_rank(), dist.get_world_size()
    metrics = grouped.GroupMetrics(ROWS, workers)
    for batch in np.array_split(np.arange(ROWS), 20)[rank::workers]:
        metrics.update(*(column[batch] for column in scored_rows()))
    own = metrics.totals(lambda pieces: exchanged(pieces, torch.device("cpu")))
    return grouped.group_means(np.sum(gathered(own), axis=0))


@pytest.mark.parametrize("workers", [1, 3])
def test_they_are_scikit_learn_s_however_the_rows_are_spread(workers):
    groups, logits, labels, _ = scored_rows()
    each = [(labels[groups == key], logits[groups == key]) for key in set(groups) - {0}]
    aucs = [roc_auc_score(own, scores) for own, scores in each if 0 < own.mean() < 1]
    ndcgs = [ndcg_score([y], [z], k=10) if len(y) > 1 else 1 for y, z in each if y.any()]
    ndcgs += [1] * labels[groups == 0].sum()
    expected = {"group_auc": np.mean(aucs), "ndcg": np.mean(ndcgs)}
    assert on_ranks(workers, measured) == [pytest.approx(expected, abs=1e-12)] * workers


def test_without_groups_to_measure_they_are_none():
    assert grouped.group_means(grouped.GroupMetrics(0).totals()) == {
        "group_auc": None,
        "ndcg": None,
    }
