"""Training on a ranking log: groups, histories, several labels, and starting from something."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from samples import make_setup, request_config, requests, write
from training import train

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.train.checkpoint.warm_start import stage_model
from crossfuse.pipeline.train.events import Validated
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun
from crossfuse.pipeline.train.schedule import LEAST_GAIN

SHORT = ["train.batch_size=128", "train.epochs=4", "train.learning_rate=0.005"]
UNTRAINED = ["train.epochs=1", "train.learning_rate=1e-12", "train.table_learning_rate=1e-12"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return request_config(tmp_path_factory.mktemp("log"), 1200)


@pytest.fixture(scope="module")
def trained(config):
    return train(make_setup(config, *SHORT))


def test_a_sequence_learns_what_an_averaged_list_cannot(config, trained):
    averaged = "features.visits={kind: ids, table: item, target: item}"
    rival = train(make_setup(config, *SHORT, averaged)).outcome.metrics["test_auc"]
    assert trained.outcome.metrics["test_auc"] > rival + 0.03


@pytest.mark.parametrize("model", ["textcnn", "lstm"])
def test_a_text_model_takes_a_history_too(config, model):
    options = [f"model={{type: {model}, embedding_dim: 6}}", "features.user=text", *SHORT]
    trained = train(make_setup(config, *options, "train.epochs=1"))
    assert trained.stored_scores() == pytest.approx(trained.scores, abs=1e-5)


def test_evaluate_gives_the_trainer_s_group_metrics(config, trained):
    found = crossfuse.evaluate(trained.export(), config.parent / "test").metrics
    for name in ("group_auc", "ndcg"):
        assert 0.7 < found[name] == pytest.approx(trained.outcome.metrics[f"test_{name}"])


def test_values_are_counted_in_groups(tmp_path):
    def table_rows(*overrides):
        config = load_config(request_config(tmp_path, 30), overrides)
        table = requests(30, size=25)
        number = np.arange(30).repeat(25)
        write(
            tmp_path / "train",
            table.set_column(2, "user", [number]).set_column(5, "price", [number]),
        )
        user, _, price, *_ = check_data(config).fit().encoders.lookups
        return len(user.keys), len(price.common)

    # Each value has 25 rows, all of one request.
    assert table_rows() == (0, 0)
    assert table_rows("data.group=null") == (30, 30)


def test_a_run_that_validates_within_epochs_stops_and_resumes_there(tmp_path):
    options = ["train.batch_size=32", "train.validations_per_epoch=3", "train.patience=2"]
    options += [
        "train.monitor=group_auc",
        "checkpoint.every_steps=7",
        "checkpoint.background=false",
    ]
    config = request_config(tmp_path, 100)
    whole, setup = train(make_setup(config, *options), 2), make_setup(config, *options)
    train(setup, 2, stop_before=16)
    resumed = train(setup, 2)
    seen = [event for event in whole.outcome.history if isinstance(event, Validated)]
    assert [(e.step, e.epoch, e.part) for e in seen[:3]] == [(9, 1, 1), (17, 1, 2), (25, 1, 3)]
    # It ends two validations after its last gain. A smaller rise is still the best.
    *_, gained, next_to_last, last = scores = [event.valid["group_auc"] for event in seen]
    assert gained == max(scores[:-2])
    assert max(next_to_last, last) < gained * (1 + LEAST_GAIN)
    assert whole.outcome.evaluations["valid"].metrics == seen[np.argmax(scores)].valid
    assert resumed.started.step == 14
    assert resumed.scores.tolist() == whole.scores.tolist()
    assert whole.stored_scores() == pytest.approx(whole.scores, abs=1e-6)


def test_a_last_pass_learns_each_validation_row_once_and_resumes(tmp_path):
    config = request_config(tmp_path, 100)
    options = ["train.batch_size=32", "train.patience=1", "checkpoint.background=false"]
    plain = train(make_setup(config, *options), 2)
    options += ["data.learn_valid=true", "checkpoint.every_steps=4"]
    whole, setup = train(make_setup(config, *options), 2), make_setup(config, *options)
    last = [weights for step, weights in whole.step_weights.items() if step > plain.outcome.steps]
    assert sum(map(sum, last)) == whole.outcome.rows_trained - plain.outcome.rows_trained == 480
    assert whole.outcome.evaluations["valid"] == plain.outcome.evaluations["valid"]
    assert whole.outcome.epochs == plain.outcome.epochs
    assert whole.stored_scores() == pytest.approx(whole.scores, abs=1e-6)
    assert whole.scores != pytest.approx(plain.scores, abs=1e-3)

    train(setup, 2, stop_before=plain.outcome.steps + 10)
    for resumed in (train(setup, 2), train(setup, 2)):
        assert resumed.started.step > plain.outcome.steps
        assert resumed.scores.tolist() == whole.scores.tolist()
        assert resumed.outcome.rows_trained == whole.outcome.rows_trained


@pytest.mark.parametrize(
    ("bought", "loss", "keep"), [("", "tweedie", 1), (", given: click", "log", 0.5)]
)
def test_further_labels(config, bought, loss, keep):
    labels = f"data.other_labels=[{{label: bought{bought}}}, {{label: spend, loss: {loss}}}]"
    trained = train(make_setup(config, *SHORT, labels, f"data.keep_negatives={keep}"))
    rows = requests(1000, 9)
    scores, rows = crossfuse.load(trained.export()).predict(rows).to_pandas(), rows.to_pandas()
    assert scores["score"].mean() == pytest.approx(rows["click"].mean(), rel=0.15)
    assert scores["score_spend"].min() >= 0
    if bought:
        # Over all rows, and never likelier than the click.
        assert (scores["score_bought"] <= scores["score"] + 1e-6).all()
        assert scores["score_bought"].mean() == pytest.approx(
            rows["bought"].eq(True).mean(), rel=0.15
        )
        logs = np.log1p(scores["score_spend"]).mean(), np.log1p(rows["spend"]).mean()
        assert logs[0] == pytest.approx(logs[1], rel=0.2)
    else:
        known = scores["score_bought"][rows["click"]]
        assert known.mean() == pytest.approx(rows["bought"].dropna().mean(), rel=0.15)
        assert scores["score_spend"].mean() == pytest.approx(rows["spend"].mean(), rel=0.2)
    # The test split has too few clicks for a steady figure.
    more = write(config.parent / "more", requests(1000, 9))
    assert crossfuse.evaluate(trained.export(), more).metrics["bought_auc"] > 0.65


def test_fine_tuning_starts_from_the_model_s_scores(config, trained):
    start, before = f"train.start_from={trained.export()}", trained.outcome.metrics["test_auc"]
    with pytest.raises(crossfuse.InputError, match=r"start_from.*model\.embedding_dim has changed"):
        crossfuse.train(config, [start, "model.embedding_dim=4"])
    # Two steps, after which a new model would know nothing.
    result = crossfuse.train(config, [start, "train.epochs=1", "train.batch_size=5000"])
    assert 0.7 < result.metrics["test_auc"] == pytest.approx(before, abs=0.02)


def test_a_warm_start_keeps_each_field_s_own_weights_among_new_fields(config, trained, tmp_path):
    features = "features={user: id, spend: number, item: id, price: number, visits: "
    features += "{kind: sequence, target: item, length: 6}}"
    data = check_data(load_config(config, [*UNTRAINED, features, f"checkpoint.path={tmp_path}"]))
    data = replace(data, warm_start=stage_model(trained.export(), Folder(str(tmp_path / "start"))))
    again = train(fitted_setup(StoredRun.create(data, uses_mlflow_server=False), data))
    assert again.scores == pytest.approx(trained.scores, abs=0.01)


def test_written_embeddings_start_another_model_s_table(config, trained, tmp_path):
    rows = write(tmp_path / "items.parquet", {"item": ["i3", "new", None, "i3", "i1"]})
    first = crossfuse.embeddings(trained.export(), rows, tmp_path / "first", column="item")
    assert (first.ids, first.unseen, first.width) == (3, 1, 6)
    written = pq.read_table(first.output).to_pydict()
    assert (written["id"], written["known"]) == (["i3", "new", "i1"], [True, False, True])

    options = [f"features.item.pretrained={first.output}", "features.item.sharding=row_wise"]
    model = train(make_setup(config, *UNTRAINED, *options), 2).export()
    second = pq.read_table(
        crossfuse.embeddings(model, rows, tmp_path / "second", column="item").output
    )
    assert second["known"].to_pylist() == [True] * 3
    assert np.array(second["vector"].to_pylist()) == pytest.approx(np.array(written["vector"]))
    with pytest.raises(crossfuse.InputError, match=r"list of 6 numbers.*embedding_dim"):
        make_setup(config, *options, "model.embedding_dim=4")
    with pytest.raises(crossfuse.InputError, match="no feature of ids called 'price'"):
        crossfuse.embeddings(model, rows, tmp_path / "third", column="price")
