import numpy as np
import pytest
from sklearn import metrics as reference

from crossfuse.pipeline.metrics.mergeable import MAX_LEVELS, BinaryMetrics, sigmoid


def scored(logits, labels, weights=None, workers=1):
    weights = np.ones(len(logits)) if weights is None else weights
    parts = [BinaryMetrics() for _ in range(workers)]
    for place, rows in enumerate(np.array_split(np.arange(len(logits)), 13)):
        parts[place % workers].update(logits[rows], labels[rows], weights[rows])
    for part in parts[1:]:
        parts[0].merge(part)
    return parts[0]


def sample(rows, rate, seed=0):
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < rate).astype(np.float32)
    return (random.normal(size=rows) + labels).astype(np.float32), labels


@pytest.mark.parametrize("weighted", [False, True])
def test_every_metric_equals_scikit_learns(weighted):
    logits, labels = sample(5000, 0.3)
    logits = (logits - 0.5).round(1)
    weights = np.random.default_rng(1).integers(4, size=5000) if weighted else np.ones(5000)
    scores, kwargs = sigmoid(logits), {"sample_weight": weights}
    rate = np.average(labels, weights=weights)
    loss = reference.log_loss(labels, scores, **kwargs)
    assert scored(logits, labels, weights, workers=3).metrics() == pytest.approx(
        {
            "auc": reference.roc_auc_score(labels, scores, **kwargs),
            "logloss": loss,
            "pr_auc": reference.average_precision_score(labels, scores, **kwargs),
            "calibration": np.average(scores, weights=weights) / rate,
            "normalized_entropy": loss / reference.log_loss(labels, [rate] * 5000, **kwargs),
            "precision": reference.precision_score(labels, logits >= 0, **kwargs),
            "recall": reference.recall_score(labels, logits >= 0, **kwargs),
            "f1": reference.f1_score(labels, logits >= 0, **kwargs),
            "threshold": 0.5,
        }
    )


@pytest.mark.parametrize(("scale", "shift"), [(1, -7), (1e-3, -7), (1e-6, 0), (30, 0)])
def test_auc_at_a_click_rate_of_a_thousandth_in_bounded_memory(scale, shift):
    logits, labels = sample(1_000_000, 0.001)
    logits = logits * np.float32(scale) + np.float32(shift)
    scores = scored(logits, labels, workers=4)
    assert len(scores.totals()[0]) <= MAX_LEVELS
    found = scores.metrics()
    assert found["auc"] == pytest.approx(reference.roc_auc_score(labels, logits), abs=1e-5)
    expected = reference.average_precision_score(labels, logits)
    assert found["pr_auc"] == pytest.approx(expected, abs=1e-5)


def test_the_auc_is_the_same_for_any_number_of_workers():
    logits, labels = sample(600_000, 0.1)
    assert len({scored(logits, labels, workers=n).metrics()["auc"] for n in (1, 2, 20)}) == 1


def test_one_class_has_a_loss_but_no_auc():
    scores = scored(np.zeros(20, np.float32), np.zeros(20))
    found = scores.metrics()
    assert found["logloss"] == pytest.approx(np.log(2))
    assert found["auc"] is found["pr_auc"] is found["normalized_entropy"] is None
    assert scores.roc_curve() == ([], [])


def test_curves_of_calibrated_scores():
    random = np.random.default_rng(0)
    logits = random.normal(size=100_000).astype(np.float32)
    scores = scored(logits, (random.random(100_000) < sigmoid(logits)).astype(float))
    predicted, observed = scores.calibration_curve()
    assert len(predicted) == 10
    assert observed == pytest.approx(predicted, abs=0.02)
    false, true = scores.roc_curve()
    assert np.trapezoid(true, false) == pytest.approx(scores.metrics()["auc"], abs=1e-3)
