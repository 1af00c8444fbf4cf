"""Every model shards, resumes, registers and serves."""

from dataclasses import fields

import mlflow.pyfunc
import pandas as pd
import pytest
from samples import catalog_config, make_job
from training import train

from crossfuse.jobs.training_run import carry_out
from crossfuse.models.catalog import CATALOG
from crossfuse.pipeline.tracking.registry import local_copy
from crossfuse.pipeline.train.record import StoredRun

SHORT = ["train.epochs=2", "train.batch_size=60", "checkpoint.every_steps=7"]
SHORT += ["checkpoint.background=false"]
MIXED = ["features.site.sharding=data_parallel", "features.review.sharding=row_wise"]
MIXED += ["features.tags.sharding=column_wise"]


@pytest.fixture(autouse=True, scope="module")
def own_home(tmp_path_factory):
    """One store for them all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSFUSE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


def without_noise(model):
    keys = {field.name for field in fields(CATALOG[model])}
    return [f"model.{k}={v}" for k, v in {"dropout": 0, "batch_norm": False}.items() if k in keys]


@pytest.mark.parametrize("model", CATALOG)
def test_a_sharded_and_resumed_run_serves_one_worker_s_scores(tmp_path, model):
    config, options = catalog_config(tmp_path, model), [*SHORT, *without_noise(model)]
    alone, job = train(make_job(config, *options)), make_job(config, *options, *MIXED)
    train(job, 2, stop_before=9)
    resumed = train(job, 2)
    assert (resumed.started.step, resumed.outcome.rows_trained) == (7, 1200)
    assert alone.outcome.metrics["test_auc"] > 0.7
    assert resumed.scores == pytest.approx(alone.scores, abs=1e-4)

    stored = StoredRun.open(str(job.folder.root))
    stored.record.started, stored.record.outcome = resumed.started, resumed.outcome
    with local_copy(carry_out(stored, None, 0, is_new=False).model_uri) as registered:
        served = mlflow.pyfunc.load_model(str(registered)).predict(
            pd.read_parquet(tmp_path / "test")
        )
    assert served["score"].to_numpy() == pytest.approx(resumed.scores, abs=1e-5)


@pytest.mark.parametrize("sharding", ["table_wise", "column_wise"])
def test_sequences_in_every_other_sharding(tmp_path, sharding):
    config, options = catalog_config(tmp_path, "textcnn", 121), [*SHORT, "model.dropout=0"]
    alone = train(make_job(config, *options))
    sharded = train(make_job(config, *options, f"cluster.sharding={sharding}"), 3)
    assert sharded.stored_scores() == pytest.approx(alone.scores, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_dcn_s_own_width_for_each_field(tmp_path, optimizer):
    options = [*SHORT, *without_noise("dcn"), f"train.table_optimizer={optimizer}"]
    options += ["model.field_widths=paper", "model.embedding_dim=null"]
    config = catalog_config(tmp_path, "dcn")
    alone = train(make_job(config, *options))
    copied = train(make_job(config, *options, "cluster.sharding=data_parallel"), 2)
    # 6·500^¼ is 28.4, and 6·22^¼ is 13.0. Then come the linear term and the padding.
    widths = {shard.column: shard.width for shard in alone.started.plan}
    assert (widths["user_id"], widths["site"]) == (32, 16)
    assert copied.stored_scores() == pytest.approx(alone.scores, abs=1e-4)


def test_fnn_trains_its_fm_first_and_never_keeps_it(tmp_path):
    config = catalog_config(tmp_path, "fnn")
    options = ["train.batch_size=60", "train.max_epochs=6", "model.pretrain_epochs=3"]
    trained = train(make_job(config, *options, "train.patience=1"))
    epochs = [event for event in trained.outcome.history if hasattr(event, "is_best")]
    assert [epoch.is_best for epoch in epochs[:4]] == [False, False, False, True]
    assert epochs[2].valid["auc"] > 0.8
