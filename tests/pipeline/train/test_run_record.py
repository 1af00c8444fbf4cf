"""What a second driver may change, and what it sends to MLflow."""

import json
import re
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
from samples import click_config, clicks, request_config, write
from training import train

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.metrics.scorecard import Scorecard
from crossfuse.pipeline.tracking.run import TrackedRun, folder_of_run
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.events import Progress
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun


@pytest.fixture
def config(tmp_path):
    return click_config(tmp_path, rows=300)


@pytest.fixture
def stored(config):
    return StoredRun.create(check_data(load_config(config)), uses_mlflow_server=False)


def resume(stored, *overrides):
    crossfuse.train(None, overrides, resume=str(stored.folder.root))


@pytest.mark.parametrize(
    "override",
    ["model.embedding_dim=8", "train.seed=1", "features.user_id.size=501", "data.lanes=4"],
)
def test_another_model_is_refused(stored, override):
    key, value = override.split("=")
    with pytest.raises(crossfuse.InputError, match=f"started with {key}=.* resume with {value}"):
        resume(stored, override)
    stored.folder.check_owner()


def test_a_loss_that_was_set_cannot_be_left_out(tmp_path):
    config, spend = request_config(tmp_path, 30), ["data.label=spend"]
    data = check_data(load_config(config, [*spend, "data.loss=log"]))
    stored = StoredRun.create(data, uses_mlflow_server=False)
    with pytest.raises(crossfuse.InputError, match=r'started with data\.loss="log"'):
        stored.check_same_model(load_config(config, spend))


@pytest.mark.parametrize(
    ("split", "file"),
    [("train", "train/part-0.parquet"), ("train", "train/more"), ("valid", "valid.parquet")],
)
def test_other_data_is_refused(stored, tmp_path, split, file):
    rows = 300 if split == "train" else 400
    write(tmp_path / file, clicks(rows, seed=7), row_group_size=300)
    with pytest.raises(crossfuse.InputError, match=re.escape(f"data.{split} is not the data")):
        resume(stored)


def test_corrected_labels_are_other_data_even_under_the_same_footer(stored, config, tmp_path):
    before, rows = check_data(load_config(config)), clicks(300)
    flipped = rows.set_column(6, "click", pc.subtract(1, rows["click"]))
    write(tmp_path / "train/part-0.parquet", flipped, row_group_size=300)
    after = check_data(load_config(config))
    assert after.datasets["train"].fingerprint == before.datasets["train"].fingerprint
    with pytest.raises(crossfuse.InputError, match=re.escape("data.train is not the data")):
        resume(stored)


def test_a_key_that_a_later_release_adds_takes_its_default(stored, config):
    del stored.record.config["train"]["warmup_steps"]
    stored.check_same_model(load_config(config))
    with pytest.raises(crossfuse.InputError, match="warmup_steps=0"):
        stored.check_same_model(load_config(config, ["train.warmup_steps=1"]))


def test_a_resume_that_is_refused_late_deletes_nothing(stored, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://not-a-head")
    with pytest.raises(crossfuse.InputError, match="RAY_ADDRESS"):
        resume(stored)
    assert "run.json" in stored.folder.root.names()


def test_a_model_that_is_damaged_before_it_is_registered_can_be_trained_again(stored, config):
    trained = train(fitted_setup(stored, check_data(load_config(config))))
    stored.record.started, stored.record.outcome = trained.started, trained.outcome
    stored.save()
    (stored.folder.checkpoints / trained.outcome.checkpoint).write("towers.safetensors", b"torn")
    with pytest.raises(crossfuse.RunError, match=r"damaged in storage: .*towers\.safetensors"):
        resume(stored)
    assert StoredRun.open(str(stored.folder.root)).record.outcome is None
    assert connect().search_registered_models() == []


def test_moved_data_other_test_rows_and_another_cluster_are_the_same_run(stored, config, tmp_path):
    identity = fitted_setup(stored, check_data(load_config(config))).identity
    moved = shutil.copytree(tmp_path / "train", tmp_path / "moved")
    changes = [f"data.train={moved}", f"data.test={moved}", "cluster.workers=3"]
    changes += ["features.site.sharding=row_wise", "checkpoint.every_steps=5"]
    data, again = check_data(load_config(config, changes)), StoredRun.open(str(stored.folder.root))
    again.check_same_model(data.config)
    again.adopt(data)
    assert fitted_setup(again, data).identity == identity


def test_a_record_from_a_later_release_says_to_upgrade(stored, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("crossfuse.pipeline.storage.checksummed.FORMAT", 2)
        stored.save()
    assert json.loads(stored.folder.root.read("run.json"))["format"] == 2
    with pytest.raises(crossfuse.InputError, match="Upgrade crossfuse"):
        resume(stored)


def test_replayed_steps_reach_mlflow_once_in_one_run(stored):
    for steps in ([10, 20, 30, 20, 30, 40], [30, 40, 50]):
        driver = TrackedRun(stored)
        for step in steps:
            driver.log(Progress(step, 1 / step, 100.0, 0.1))
        driver.flush(0)
    (run,) = driver.client.search_runs([driver.info.experiment_id])
    curve = driver.client.get_metric_history(run.info.run_id, "train_loss")
    assert sorted(point.step for point in curve) == [10, 20, 30, 40, 50]
    assert folder_of_run(run.info.run_id) == str(stored.folder.root)


def test_names_fit_mlflow_s_limits_and_stay_apart(stored):
    labels = ["paid $", "paid €", "x" * 300, "x" * 301]
    card = Scorecard(dict.fromkeys(["y", *labels], "regression"))
    card.update(np.ones((2, 5)), np.arange(5.0) * np.ones((2, 1)), np.ones(2), np.zeros(2))
    stored.record.parent = "study", "model.hidden_layers=" + "[256]," * 60
    run = TrackedRun(stored)
    for name, value in card.metrics([0] * 5).items():
        run.client.log_metric(run.info.run_id, f"epoch_valid_{name}", value or 0)
    logged = run.client.get_run(run.info.run_id).data.metrics
    assert sorted(logged[name] for name in logged if name.endswith("mae")) == [0, 1, 1, 2, 3]
    assert len(run.info.run_name) == 250


def test_a_model_past_the_registry_s_first_page_is_suggested():
    client = connect()
    for name in [*(f"a{number}" for number in range(100)), "purchases"]:
        client.create_registered_model(name)
    with pytest.raises(crossfuse.InputError, match="Did you mean 'purchases'"):
        crossfuse.status("purchase")
