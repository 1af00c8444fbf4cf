"""Starting from an earlier model, and dropping negatives."""

from dataclasses import replace
from datetime import date

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from samples import FEATURES, click_config, clicks, make_setup, write, write_config
from training import train

from crossfuse.jobs.demos.clicks import drifting_clicks
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.features.encoders import UNSEEN_ROW
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.metrics.mergeable import sigmoid
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.train.checkpoint.files import Checkpoint
from crossfuse.pipeline.train.checkpoint.warm_start import WarmStart, stage_model
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun

PLAIN = ["model.dropout=0", "model.batch_norm=false", "train.epochs=1", "train.batch_size=100"]
STILL = ["train.learning_rate=1e-30", "train.table_learning_rate=1e-30"]


@pytest.fixture(scope="module", params=["dcn", "drim"])
def parent(tmp_path_factory, request):
    config = click_config(tmp_path_factory.mktemp("parent"))
    return train(
        make_setup(config, *PLAIN, f"model.type={request.param}", "cluster.sharding=row_wise"), 2
    )


def start_of(parent):
    folder, outcome = parent.setup.folder, parent.outcome
    checksums = StoredRun.open(str(folder.root)).record.blueprint
    checkpoint = Checkpoint(folder.checkpoints / outcome.checkpoint)
    return WarmStart(folder.spec, checksums, checkpoint, outcome.steps, True)


def child(parent, folder, *overrides, start=None, features=FEATURES, workers=1):
    """Its rows have ten more sites, other prices and two more columns."""
    rows = clicks(1500, 5, sites=30)
    rows = rows.set_column(3, "price", [np.random.default_rng(0).random(1500)])
    rows = rows.append_column("shop", rows["site"]).append_column("years", rows["age"])
    path = write(folder / "train/part-0.parquet", rows, row_group_size=300)
    settings = [*PLAIN, f"model.type={parent.setup.config.model.type}", f"checkpoint.path={folder}"]
    config = load_config(write_config(folder, features, valid=path), [*settings, *overrides])
    data = replace(check_data(config), warm_start=start or start_of(parent))
    return train(fitted_setup(StoredRun.create(data, False), data), workers), rows.to_batches()[0]


def scores(trained, rows):
    return sigmoid(Predictor(trained.export()).logits(rows))


def stored_state(trained):
    checkpoint = start_of(trained).checkpoint
    return safetensors.numpy.load(checkpoint.folder.read("towers-optimizer.safetensors"))


def test_new_ids_a_larger_table_and_new_columns_change_no_score_at_first(parent, tmp_path):
    added = {"shop": "id", "years": {"kind": "number", "encoding": "standard"}}
    features = added | dict(reversed(FEATURES.items()))
    changes = [*STILL, "features.user_id.size=998", "cluster.sharding=row_wise"]
    grown, rows = child(parent, tmp_path, *changes, features=features, workers=3)
    assert scores(grown, rows) == pytest.approx(scores(parent, rows), abs=2e-4)

    old, new = ({e.column: e for e in Predictor(t.export()).encoders.all} for t in (parent, grown))
    assert (old["site"].table_rows, new["site"].table_rows) == (22, 32)
    assert UNSEEN_ROW not in new["site"].lookup(rows["site"])
    assert new["user_id"].table_rows == 998
    assert np.array_equal(new["price"].edges, old["price"].edges)
    assert new["age"].mean == old["age"].mean


def test_a_dropped_column_leaves_the_rest_as_it_was(parent, tmp_path):
    fewer, rows = child(parent, tmp_path, *STILL, "features.tags=null", "features.views=null")
    assert np.corrcoef(scores(fewer, rows), scores(parent, rows))[0, 1] > 0.75


def test_the_optimizers_go_on_whatever_the_workers(parent, tmp_path):
    one, rows = child(parent, tmp_path / "one")
    two, _ = child(parent, tmp_path / "two", "cluster.sharding=column_wise", workers=2)
    assert scores(two, rows) == pytest.approx(scores(one, rows), abs=1e-5)
    assert stored_state(one)["0.step"] == parent.outcome.steps + one.outcome.steps

    forgetful, _ = child(parent, tmp_path / "f", start=replace(start_of(parent), table_steps=0))
    assert np.abs(scores(forgetful, rows) - scores(one, rows)).max() > 1e-2


def test_a_registered_model_is_enough_to_start_from(parent, tmp_path):
    start = stage_model(parent.export(), Folder(str(tmp_path / "staged")))
    same, rows = child(parent, tmp_path, *STILL, start=start)
    assert scores(same, rows) == pytest.approx(scores(parent, rows), abs=1e-6)


def test_with_nine_in_ten_negatives_dropped_the_scores_stay_calibrated(tmp_path):
    day = date(2026, 1, 1)
    rows = drifting_clicks(day, day, 400_000)
    write(tmp_path / "train/part-0.parquet", rows.slice(0, 200_000), row_group_size=20_000)
    test = write(tmp_path / "test.parquet", rows.slice(200_000))
    features = dict.fromkeys(["user_id", "item_id", "site"], "id") | {"price": "number"}
    config = write_config(tmp_path, features, test=test, keep_negatives=0.1)
    trained = train(make_setup(config))
    clicked, kept = rows["click"].to_numpy()[:200_000].mean(), trained.setup.train.rows / 180_000
    assert kept == pytest.approx(clicked + (1 - clicked) / 10, rel=0.02)
    ratio = trained.stored_scores().mean() / pq.read_table(test)["click"].to_numpy().mean()
    print(f"mean score / click rate: {ratio:.4f}")
    assert ratio == pytest.approx(1, abs=0.03)
