"""The gate alone, on scores whose true quality is known."""

from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from crossfuse.pipeline.config.nightly import GateConfig
from crossfuse.pipeline.metrics.intervals import LabelledRows
from crossfuse.pipeline.metrics.mergeable import sigmoid
from crossfuse.pipeline.nightly.gate import judge

TRIALS = 200


def world(seed, rows=10_000, rate=-3.0):
    """The rows, and the logits of a good model and a poor one."""
    random = np.random.default_rng(seed)
    truth = rate + random.normal(size=rows)
    labels = random.random(rows) < sigmoid(truth)
    good, poor = (truth + random.normal(0, noise, rows) for noise in (0.2, 0.7))
    return LabelledRows(labels, np.ones(rows)), good, poor


def verdict(rows, candidate, champion, slices=None, **settings):
    return judge(rows, candidate, champion, slices or {}, GateConfig(**settings))


def test_over_many_trials_the_right_model_wins_and_the_intervals_cover():
    population, *models = world(TRIALS, rows=2_000_000)
    labels = population.labels
    measures = {
        "logloss": lambda logits: log_loss(labels, sigmoid(logits)),
        "auc": lambda logits: roc_auc_score(labels, logits),
        "calibration": lambda logits: sigmoid(logits).sum() / labels.sum(),
    }
    truth = {name: measure(models[0]) - measure(models[1]) for name, measure in measures.items()}
    counts = Counter()
    for seed in range(TRIALS):
        rows, good, poor = world(seed)
        slices = {str(part): np.arange(part, len(good), 4) for part in range(4)}
        better = verdict(rows, good, poor, slices)
        counts.update(better=better.passed, worse=verdict(rows, poor, good, slices).passed)
        for name, value in truth.items():
            interval = better.overall.metrics[name].difference
            counts[name] += interval.low <= value <= interval.high
    print({name: count / TRIALS for name, count in counts.items()})
    assert counts["worse"] == 0
    assert counts["better"] >= 0.95 * TRIALS
    assert all(0.92 <= counts[name] / TRIALS <= 0.98 for name in truth), counts


def test_the_estimates_are_scikit_learn_s_with_weights_ties_and_groups():
    rows, logits, _ = world(0, 3000, -1)
    random, logits = np.random.default_rng(1), logits.round(1)
    rows = LabelledRows(rows.labels, random.random(3000), random.integers(400, size=3000))
    weighted = {"sample_weight": rows.weights}
    assert rows.auc(logits).value == pytest.approx(roc_auc_score(rows.labels, logits, **weighted))
    expected = log_loss(rows.labels, sigmoid(logits), **weighted)
    assert rows.logloss(logits).value == pytest.approx(expected)
    groups = [at for g in range(400) if len(set(rows.labels[at := rows.groups == g])) == 2]
    aucs = [roc_auc_score(rows.labels[g], logits[g], sample_weight=rows.weights[g]) for g in groups]
    assert rows.group_auc(logits).value == pytest.approx(np.mean(aucs))


def test_repeated_rows_of_a_group_are_no_more_evidence():
    rows, logits, _ = world(0, 2000)
    twice = LabelledRows(np.tile(rows.labels, 2), np.ones(4000), np.tile(np.arange(2000), 2))
    assert twice.auc(np.tile(logits, 2)).interval().low == pytest.approx(
        rows.auc(logits).interval().low
    )


def test_harm_to_one_slice_outweighs_a_gain_overall():
    rows, good, poor = world(0, 100_000)
    tablets = np.arange(4000)
    good[tablets] = -2.6
    assert verdict(rows, good, poor).passed
    found = verdict(rows, good, poor, {"device = 'tablet'": tablets, "rare": np.arange(50)})
    assert not found.passed
    assert "for device = 'tablet' is worse" in found.reason
    assert found.slices["rare"].metrics == {}


def test_an_equal_candidate_passes_unless_a_gain_is_demanded():
    rows, good, poor = world(0)
    assert verdict(rows, good, good).passed
    assert not verdict(rows, good, good, require_gain=True).passed
    assert verdict(rows, good, poor, require_gain=True).passed


@pytest.mark.parametrize(
    "floor", [{"min_auc": 0.9}, {"max_logloss": 0.1}, {"max_calibration_error": 0.1}]
)
def test_a_floor_holds_with_or_without_a_champion(floor):
    rows, good, poor = world(0)
    for champion in (None, poor):
        assert verdict(rows, good + 0.15, champion).passed
        found = verdict(rows, good + 0.15, champion, **floor)
        assert not found.passed
        assert f"gate.{next(iter(floor))}" in found.reason


def test_a_first_model_must_be_finite_and_no_worse_than_a_constant():
    rows, good, _ = world(0)
    assert "the same score" in verdict(rows, -6 - good, None).reason
    good[7] = np.nan
    assert "diverged" in verdict(rows, good, None).reason


def orders(seed, count, size=60):
    """Rows in groups, and two equal models that each misjudge whole groups."""
    random, groups = np.random.default_rng(seed), np.arange(count).repeat(size)
    truth = -2 + random.normal(size=len(groups)) + random.normal(0, 0.7, count)[groups]
    rows = LabelledRows(random.random(len(groups)) < sigmoid(truth), np.ones(len(groups)), groups)
    return rows, *(truth + random.normal(0, 0.5, count)[groups] for _ in range(2))


@pytest.mark.parametrize("count", [1, 3, 10, 100])
def test_equal_models_are_seldom_told_apart_on_any_number_of_groups(count):
    found = [verdict(*orders(seed, count)) for seed in range(TRIALS)]
    assert np.mean([not each.passed for each in found]) <= 0.05
    for metrics in (each.overall.metrics for each in found if each.passed):
        assert metrics["auc"].candidate.high <= 1 and metrics["logloss"].candidate.low >= 0
    assert {each.overall.groups for each in found if each.passed} == {count}


@pytest.mark.parametrize(("mixed", "is_harm"), [(2, False), (29, False), (30, True)])
def test_harm_to_the_ranking_needs_enough_groups_that_have_both_classes(mixed, is_harm):
    labels = np.array([True, False] * mixed + [True, True, False, False] * 50)
    rows = LabelledRows(labels, np.ones(len(labels)), np.arange(len(labels)) // 2)
    champion = np.where(labels, 0.001, -0.001)
    metrics = verdict(rows, -champion, champion).overall.metrics
    assert (metrics["group_auc"].is_harm, metrics["ndcg"].is_harm) == (is_harm, is_harm)


@pytest.mark.parametrize("sign", [1, -1])
def test_where_both_mean_scores_are_off_only_a_large_further_shift_is_harm(sign):
    rows, good, _ = world(0, 100_000)
    for shift, is_harm in ((0.01, False), (0.2, True)):
        found = verdict(rows, good + sign * (0.3 + shift), good + sign * 0.3)
        assert found.overall.metrics["calibration"].is_harm == is_harm


def test_harm_within_the_margin_passes_until_it_adds_up():
    rows, good, _ = world(0, 400_000)
    noise = np.random.default_rng(1).normal(size=len(good))
    first, second, third = (good + np.sqrt(0.011 * n) * noise for n in (0, 1, 2))
    for candidate, champion in ((second, first), (third, second)):
        found = verdict(rows, candidate, champion)
        assert found.passed and found.overall.loss[1].difference.low > 0
        assert not found.is_clear_gain
        assert not verdict(rows, candidate, champion, margin=0).passed
    found = judge(rows, third, second, {}, GateConfig(), baseline=first)
    assert not found.passed and "Small harms have added up" in found.reason
    assert judge(rows, first, second, {}, GateConfig(), baseline=third).is_clear_gain
    recovering = judge(rows, third, good + 0.4 * noise, {}, GateConfig(), baseline=first)
    assert recovering.passed and not recovering.is_clear_gain


def test_harm_must_be_beyond_the_margin_over_its_whole_interval():
    rows, good, poor = world(0)
    loss = verdict(rows, poor, good).overall.loss[1]
    least, likeliest = loss.difference.low / loss.champion, loss.difference.value / loss.champion
    for margin, is_harm in ((0.99 * least, True), ((least + likeliest) / 2, False)):
        assert verdict(rows, poor, good, margin=margin).overall.loss[1].is_harm == is_harm


def test_too_few_positives_are_said_plainly():
    rows, good, poor = world(0, 150)
    assert verdict(rows, good, poor).caution.startswith(
        f"Too few positives to judge: {rows.labels.sum()} in 150 rows."
    )
    assert "can't be told from" in verdict(rows, good, good + 5).reason
    assert not verdict(LabelledRows(np.zeros(150, bool), np.ones(150)), good, poor).passed
