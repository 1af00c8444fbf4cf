"""Every model shards, resumes, registers, serves and exports."""

import os
from dataclasses import fields
from threading import Thread
from unittest.mock import patch

import mlflow.pyfunc
import onnxruntime
import pyarrow.parquet as pq
import pytest
import requests
import uvicorn
from mlflow.pyfunc import scoring_server
from samples import catalog_config, make_setup, request_config
from servers import free_port, wait_until
from training import train

import crossfuse
from crossfuse.models.catalog import CATALOG
from crossfuse.pipeline.driver import train_and_register
from crossfuse.pipeline.tracking.registry import local_copy
from crossfuse.pipeline.train.run_record import StoredRun

SHORT = ["train.epochs=2", "train.batch_size=60", "checkpoint.every_steps=7"]
SHORT += ["checkpoint.background=false"]
LABELS = "[{label: bought, given: click}, {label: spend, loss: tweedie}]"
MIXED = ["features.site.sharding=data_parallel", "features.review.sharding=row_wise"]
MIXED += ["features.tags.sharding=column_wise"]


@pytest.fixture(autouse=True, scope="module")
def own_home(tmp_path_factory):
    """One store for them all."""
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv("CROSSFUSE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


def over_http(model, records):
    """MLflow's own server, in a thread: a process for each model would take minutes."""
    with patch.dict(os.environ):
        config = uvicorn.Config(scoring_server.init(model), port=free_port(), log_level="error")
        server, url = uvicorn.Server(config), f"http://127.0.0.1:{config.port}/invocations"
        (thread := Thread(target=server.run)).start()
        try:
            wait_until(lambda: server.started)
            answer = requests.post(url, json={"dataframe_records": records}, timeout=60)
        finally:
            server.should_exit = True
            thread.join()
    return [row["score"] for row in answer.json()["predictions"]]


def without_noise(model):
    keys = {field.name for field in fields(CATALOG[model])}
    return [f"model.{k}={v}" for k, v in {"dropout": 0, "batch_norm": False}.items() if k in keys]


@pytest.mark.parametrize("model", CATALOG)
def test_a_sharded_and_resumed_run_serves_one_worker_s_scores(tmp_path, model):
    config, options = catalog_config(tmp_path, model), [*SHORT, *without_noise(model)]
    assert_the_same_everywhere(tmp_path, config, options, MIXED, least_auc=0.7)


@pytest.mark.parametrize(
    "changes",
    [
        ["features.item.sharding=row_wise", "features.visits.transformer=true", "model.type=drim"],
        ["features.item.sharding=column_wise", "model.type=ple", f"data.other_labels={LABELS}"],
    ],
    ids=["transformer", "several-labels"],
)
def test_so_does_one_with_a_sequence(tmp_path, changes):
    options = [*SHORT, *without_noise("dcn"), *changes]
    assert_the_same_everywhere(tmp_path, request_config(tmp_path, 75), options, [], least_auc=0.55)


def assert_the_same_everywhere(tmp_path, config, options, shardings, least_auc):
    alone, job = train(make_setup(config, *options)), make_setup(config, *options, *shardings)
    train(job, 2, stop_before=9)
    resumed = train(job, 2)
    assert (resumed.started.step, resumed.outcome.rows_trained) == (7, 1200)
    assert alone.outcome.metrics["test_auc"] > least_auc
    assert resumed.scores == pytest.approx(alone.scores, abs=1e-4)

    stored = StoredRun.open(str(job.folder.root))
    stored.record.started, stored.record.outcome = resumed.started, resumed.outcome
    uri, rows = (
        train_and_register(stored, None, 0, is_new=False).model_uri,
        pq.read_table(tmp_path / "test"),
    )
    with local_copy(uri) as registered:
        records = rows.select(crossfuse.load(registered).columns).to_pylist()
        served = over_http(mlflow.pyfunc.load_model(str(registered)), records)
    crossfuse.predict(uri, tmp_path / "test", tmp_path / "scores.parquet")
    graph = onnxruntime.InferenceSession(crossfuse.export(uri, tmp_path / "export").onnx)
    for scores in (
        served,
        pq.read_table(tmp_path / "scores.parquet")["score"].to_numpy(),
        graph.run(["score"], crossfuse.load(tmp_path / "export").encode(rows))[0],
    ):
        assert scores == pytest.approx(resumed.scores, abs=1e-5)
    model = crossfuse.load(tmp_path / "export")
    for name, scores in model.predict(rows).to_pydict().items():
        if name.startswith("score_"):
            assert graph.run([name], model.encode(rows))[0] == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("sharding", ["table_wise", "column_wise"])
def test_sequences_in_every_other_sharding(tmp_path, sharding):
    config, options = catalog_config(tmp_path, "textcnn", 121), [*SHORT, "model.dropout=0"]
    alone = train(make_setup(config, *options))
    sharded = train(make_setup(config, *options, f"cluster.sharding={sharding}"), 3)
    assert sharded.stored_scores() == pytest.approx(alone.scores, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_dcn_s_own_width_for_each_field(tmp_path, optimizer):
    options = [*SHORT, *without_noise("dcn"), f"train.table_optimizer={optimizer}"]
    options += ["model.field_widths=paper", "model.embedding_dim=null"]
    config = catalog_config(tmp_path, "dcn")
    alone = train(make_setup(config, *options))
    copied = train(make_setup(config, *options, "cluster.sharding=data_parallel"), 2)
    # 6·500^¼ is 28.4, and 6·22^¼ is 13.0. Then come the linear term and the padding.
    widths = {shard.column: shard.width for shard in alone.started.plan}
    assert (widths["user_id"], widths["site"]) == (32, 16)
    assert copied.stored_scores() == pytest.approx(alone.scores, abs=1e-4)


def test_fnn_trains_its_fm_first_and_never_keeps_it(tmp_path):
    config = catalog_config(tmp_path, "fnn")
    options = ["train.batch_size=60", "train.max_epochs=6", "model.pretrain_epochs=3"]
    trained = train(make_setup(config, *options, "train.patience=1"))
    epochs = [event for event in trained.outcome.history if hasattr(event, "is_best")]
    assert [epoch.is_best for epoch in epochs[:4]] == [False, False, False, True]
    assert epochs[2].valid["auc"] > 0.8
