"""Amounts, several labels and thresholds, from `init` to the scores."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import catalog_config, clicks, make_setup, reviews, write
from sklearn import metrics as reference
from training import train

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.config.nightly import GateConfig
from crossfuse.pipeline.metrics.intervals import labelled_rows
from crossfuse.pipeline.metrics.mergeable import BinaryMetrics
from crossfuse.pipeline.nightly.gate import Scored, judge
from crossfuse.pipeline.serve.flavor import FrameScorer
from crossfuse.pipeline.serve.predictor import Predictor


def predicted(trained, folder):
    crossfuse.predict(trained.export(), trained.setup.config.data.test[0], folder / "out.parquet")
    return pd.read_parquet(folder / "out.parquet"), pd.read_parquet(folder / "test")


def test_an_amount_is_learnt_and_served_in_its_own_units(tmp_path):
    config = catalog_config(tmp_path, "drim", 1500, label="spend")
    trained = train(make_setup(config, "train.max_epochs=8"), 2)
    scores, rows = predicted(trained, tmp_path)
    metrics = trained.outcome.metrics
    assert list(scores) == ["score"]
    # The noise is 100, and the amounts' deviation about 220.
    assert 90 < metrics["test_rmse"] < 125
    for name, measure in {
        "rmse": "root_mean_squared_error",
        "mae": "mean_absolute_error",
        "r2": "r2_score",
    }.items():
        wanted = getattr(reference, measure)(rows["spend"], scores["score"])
        assert metrics[f"test_{name}"] == pytest.approx(wanted, rel=1e-4)
    served = FrameScorer(Predictor(trained.export())).predict(rows)
    pd.testing.assert_frame_equal(served, scores)


def test_several_labels_share_the_tables_and_each_has_its_scores(tmp_path):
    config = catalog_config(tmp_path, "dcn", 1500)
    trained = train(make_setup(config, "data.label=[click,bought,spend]", "train.epochs=8"), 2)
    scores, rows = predicted(trained, tmp_path)
    metrics = trained.outcome.metrics
    assert list(scores) == ["score", "decision", "score_bought", "decision_bought", "score_spend"]
    assert min(metrics["test_auc"], metrics["test_bought_auc"]) > 0.85
    assert metrics["test_spend_rmse"] < 150
    bought = reference.f1_score(rows["bought"] == "yes", scores["decision_bought"])
    assert metrics["test_bought_f1"] == pytest.approx(bought)
    evaluated = crossfuse.evaluate(trained.export(), tmp_path / "test").metrics
    assert {f"test_{k}": v for k, v in evaluated.items()} == pytest.approx(
        {k: v for k, v in metrics.items() if k.startswith("test_")}, rel=1e-4, abs=1e-3
    )
    assert metrics["test_threshold"] == metrics["valid_threshold"] != 0.5
    assert (scores["decision"] == (scores["score"] >= metrics["valid_threshold"])).all()


def test_the_threshold_has_the_best_f1():
    random = np.random.default_rng(0)
    logits, weights = random.normal(-2, 1, 500).round(1), random.random(500)
    labels, scores = random.logistic(size=500) < logits, BinaryMetrics()
    scores.update(logits, labels, weights)
    best = max(reference.f1_score(labels, logits >= t, sample_weight=weights) for t in set(logits))
    assert scores.metrics(scores.best_threshold())["f1"] == pytest.approx(best)


def test_init_tells_an_amount_from_classes(tmp_path):
    rows = reviews(clicks(300)).append_column("stars", pa.array([1, 2, 3] * 100))
    data, path = write(tmp_path / "rows", rows), tmp_path / "c.yaml"
    made = crossfuse.init(data, ["spend", "bought"], path, text=["review"])
    config = load_config(path).data
    assert (made.task, config.task, config.labels[1:]) == ("regression", "regression", ["bought"])
    assert "bought" not in made.features and config.other_labels[0].positive == "yes"
    crossfuse.init(
        data, ["click", "stars"], path, task=["classification", "regression"], force=True
    )
    assert make_setup(path).train.target.others[0].is_regression
    with pytest.raises(crossfuse.InputError, match="--task regression"):
        crossfuse.init(data, "stars", path, force=True)
    assert crossfuse.init(data, "stars", path, task="regression", force=True).positive is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.label=spend", "data.keep_negatives=0.5"], "needs a first label"),
        (["data.label=spend", "train.monitor=auc"], "can't be auc in a regression"),
        (["train.monitor=rmse"], "can't be rmse in a classification"),
        (["data.label=bought", "data.task=regression"], "a regression needs numbers"),
        (["data.label=price", "features.price=null"], "'price' holds null"),
        (["data.label=[click,click]"], "listed twice"),
        (["data.other_labels=[site]"], "also listed under features"),
        (["model.type=lstm", "model.hidden_layers=null", "features.review=null"], "reads text"),
        (["model.type=wide_deep", "model.crosses=[[site,tags]]"], "'tags' is no feature of kind"),
        (["model.type=wide_deep", "model.crosses=[[site]]"], "two or more columns"),
        (["model.field_widths=paper"], "embedding_dim has no effect"),
        (["features.price=text"], "kind text needs strings"),
    ],
)
def test_what_can_t_work_is_refused(tmp_path, overrides, message):
    with pytest.raises(crossfuse.InputError, match=message):
        make_setup(catalog_config(tmp_path, "dcn", 200), *overrides)


def test_a_constant_amount_is_refused(tmp_path):
    config = catalog_config(tmp_path, "dcn", 200, label="spend", task="regression")
    rows = pq.read_table(tmp_path / "train").drop_columns("spend")
    write(tmp_path / "train", rows.append_column("spend", pa.array([0.1] * 200)))
    with pytest.raises(crossfuse.InputError, match="only one value of 'spend'"):
        make_setup(config)


def amounts(seed, rows=2000):
    random = np.random.default_rng(seed)
    truth = 50 + 10 * random.normal(size=rows)
    found = labelled_rows(True, truth + 5 * random.normal(size=rows), np.ones(rows))
    return found, truth + random.normal(size=rows), truth + 3 * random.normal(size=rows)


def test_the_gate_judges_an_amount_and_its_interval_covers_the_truth():
    covered = 0
    for seed in range(100):
        rows, good, poor = amounts(seed)
        verdict = judge(rows, good, poor, {}, GateConfig())
        assert verdict.passed and not judge(rows, poor, good, {}, GateConfig()).passed
        gap = verdict.overall.metrics["rmse"].difference
        covered += gap.low < 26**0.5 - 34**0.5 < gap.high
    assert 90 <= covered < 100
    assert "The RMSE is better than" in verdict.reason
    assert "gate.max_rmse" in judge(rows, good, poor, {}, GateConfig(max_rmse=5)).reason


def test_harm_to_a_further_label_stops_a_candidate():
    rows, good, poor = amounts(0)
    verdict = judge(rows, good, poor, {}, GateConfig(), {"tips": Scored(rows, poor, good)})
    assert not verdict.passed and "RMSE for the label 'tips' is worse" in verdict.reason
