"""The loop, on real TorchRec and gloo processes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
from samples import FEATURES, click_config, clicks, make_setup, write, write_config
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder
from training import resharded, train

from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.train.events import Progress, Validated

FIFTY_STEPS = ["train.epochs=1", "train.batch_size=40"]
DETERMINISTIC = [*FIFTY_STEPS, "model.dropout=0", "model.batch_norm=false"]


def table_blocks(trained):
    files = trained.export().glob("tables-*")
    return [block for path in files for block in safetensors.torch.load_file(path).values()]


@pytest.fixture
def config(tmp_path):
    return click_config(tmp_path)


def test_adam_on_tables_gives_the_same_on_two_workers_and_differs_from_adagrad(config):
    def run(workers, optimizer):
        setup = make_setup(config, *DETERMINISTIC, f"train.table_optimizer={optimizer}")
        trained = train(setup, workers)
        assert trained.stored_scores() == pytest.approx(trained.scores, abs=1e-5)
        return trained.scores

    adam = run(1, "adam")
    assert run(2, "adam") == pytest.approx(adam, abs=1e-5)
    assert np.abs(run(1, "adagrad") - adam).max() > 0.01


@pytest.mark.parametrize(
    ("model", "sharding"), [("dcn", "row_wise"), ("drim", "table_wise"), ("dcn", "data_parallel")]
)
def test_every_row_trains_once_an_epoch_and_is_scored_once(tmp_path, model, sharding):
    """Four workers, two row groups, two tables, and a last batch of one row."""
    rows = clicks(65).append_column("number", pa.array(range(1, 66)))
    for name, part in {"a": rows[:0], "b": rows[:1], "c": rows[1:]}.items():
        write(tmp_path / "train" / name, part)
    valid = write(tmp_path / "valid", rows[:3])
    features = {"site": "id", "tags": "ids"}
    config = write_config(tmp_path, features, valid=valid, test=tmp_path / "train", weight="number")
    setup = make_setup(config, "train.epochs=2", "train.batch_size=16", f"model.type={model}")
    trained = train(resharded(setup, sharding), 4)
    weights = [weight for step in trained.step_weights.values() for weight in step]
    assert sorted(weights) == sorted(2 * list(range(1, 66)))
    assert (trained.outcome.rows_trained, trained.outcome.steps) == (130, 10)
    assert [e.rows for e in trained.outcome.evaluations.values()] == [3, 65]
    scores = trained.stored_scores()
    expected = roc_auc_score(rows["click"], scores, sample_weight=rows["number"])
    assert trained.outcome.metrics["test_auc"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model", ["dcn", "drim", "xdeepfm"])
def test_a_third_order_interaction_that_logistic_regression_cannot_learn(tmp_path, model):
    random = np.random.default_rng(0)
    ids = random.integers(6, size=(10_000, 5))
    labels = (ids[:, :3].sum(1) % 2) ^ (random.random(10_000) < 0.02)
    rows = pa.table({f"f{n}": ids[:, n] for n in range(5)} | {"click": labels})
    write(tmp_path / "train/0", rows[:8000])
    features = {f"f{n}": "id" for n in range(5)}
    config = write_config(tmp_path, features, test=write(tmp_path / "test", rows[8000:]))
    defaults = ["model.hidden_layers=null", "model.embedding_dim=null"]
    setup = make_setup(config, f"model.type={model}", "train.max_epochs=4", *defaults)

    one_hot = OneHotEncoder().fit_transform(ids)
    linear = LogisticRegression().fit(one_hot[:8000], labels[:8000])
    assert roc_auc_score(labels[8000:], linear.decision_function(one_hot[8000:])) < 0.55
    assert train(setup).outcome.metrics["test_auc"] > 0.95


def test_early_stopping_keeps_the_best_weights_and_lowers_the_rate(tmp_path):
    config = click_config(tmp_path, rows=300)
    setup = make_setup(config, "train.patience=2", "train.learning_rate=0.01", "model.dropout=0")
    trained = train(setup, 2)
    losses = [e.valid["logloss"] for e in trained.events if isinstance(e, Validated)]
    assert len(losses) == np.argmin(losses) + 3 == trained.outcome.best_epoch + 2
    rates = [e.learning_rate for e in trained.events if isinstance(e, Progress)]
    assert rates[0] == 0.01
    assert rates[-1] <= 0.003 + 1e-9

    labels = pq.read_table(setup.config.data.valid[0])["click"].to_numpy()
    scores = trained.stored_scores("valid")
    assert -np.log(np.where(labels, scores, 1 - scores)).mean() == pytest.approx(min(losses))
    assert trained.stored_scores() == pytest.approx(trained.scores, abs=1e-5)


def test_l2_shrinks_the_tables(config):
    def table_norm(l2):
        blocks = table_blocks(train(make_setup(config, *FIFTY_STEPS, f"train.table_l2={l2}")))
        return sum(rows[:, :6].square().sum() for rows in blocks).sqrt()

    assert table_norm(1) < 0.5 * table_norm(0)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_the_schedule_reaches_the_tables_from_the_first_step(config, optimizer):
    """Either optimizer's first step moves a weight by the learning rate."""
    one_step = ["train.epochs=1", "train.batch_size=2000", f"train.table_optimizer={optimizer}"]
    setup = make_setup(config, *one_step, "train.table_learning_rate=0.5", "train.warmup_steps=4")
    moved = max(rows.abs().max().item() for rows in table_blocks(train(setup)))
    assert moved == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("option", ["train.clip_norm=1e-9", "train.optimizer=adagrad"])
def test_clipping_and_adagrad_slow_the_towers(tmp_path, option):
    config = click_config(tmp_path, features={"age": FEATURES["age"], "views": FEATURES["views"]})
    usual, slowed = (
        train(make_setup(config, *DETERMINISTIC, *extra), 2).outcome.metrics["valid_logloss"]
        for extra in ([], [option])
    )
    assert slowed > usual + 0.005


def test_weights_decide_what_is_learnt(tmp_path):
    rows = {"x": ["a", "b"] * 500, "click": [1, 1, 0, 0] * 250, "w": [9, 1, 1, 9] * 250}
    path = write(tmp_path / "train/0", rows)
    config = write_config(tmp_path, {"x": "id"}, valid=path, weight="w")
    trained = train(
        make_setup(config, "train.epochs=4", "train.learning_rate=0.01", "model.dropout=0")
    )
    assert trained.scores[:2] == pytest.approx([0.9, 0.1], abs=0.05)


def test_a_diverging_run_stops_with_advice(config):
    setup = make_setup(config, "train.learning_rate=1e30", "train.table_learning_rate=1e30")
    with pytest.raises(RunError, match=r"diverged.*by step 10\. Lower train.learning_rate"):
        train(setup, 2)
