"""Whatever the plan, the same model."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from samples import FEATURES, click_config, make_setup, write, write_config
from sklearn.metrics import roc_auc_score
from training import resharded, train

from crossfuse.pipeline.config.training import TrainConfig
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.system.hardware import Hardware
from crossfuse.pipeline.tables.copied_tables import CopiedTables
from crossfuse.pipeline.tables.description import Table
from crossfuse.pipeline.tables.sharded_tables import ShardedTables
from crossfuse.pipeline.tables.sharding import EPSILON, placements, plan_tables

DETERMINISTIC = ["train.epochs=1", "train.batch_size=40", "model.dropout=0"]
# A list shares a table with an id, and one table spans several runs of initial values.
SHARING = FEATURES | {"tags": {"kind": "ids", "table": "user_id"}}
SHARING["user_id"] = {"kind": "id", "encoding": "hash", "size": 40_000}
# Without a list, the ids take another way to the tables.
SINGLE_IDS = SHARING | {"views": {"kind": "id", "table": "user_id"}}
del SINGLE_IDS["tags"]


@pytest.fixture(scope="module", params=[SHARING, SINGLE_IDS], ids=["a list", "single ids"])
def config(tmp_path_factory, request):
    return click_config(tmp_path_factory.mktemp("clicks"), features=request.param)


def large_files():
    from crossfuse.pipeline.train.checkpoint import files

    files.FILE_BYTES = 200_000


def run(config, workers, *overrides):
    return train(make_setup(config, *DETERMINISTIC, *overrides), workers, set_up=large_files)


@pytest.fixture(scope="module")
def alone(config):
    return run(config, 1).scores


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_every_sharding_gives_one_process_s_predictions(config, alone, sharding):
    trained = run(config, 3, f"cluster.sharding={sharding}")
    plan = trained.started.plan
    assert {shard.sharding for shard in plan} == {sharding}
    assert {shard.column for shard in plan} == {"site", "user_id", "price"}
    assert len({shard.worker for shard in plan}) > 1
    assert any(shard.first_column for shard in plan) == (sharding == "column_wise")
    assert trained.scores == pytest.approx(alone, abs=1e-5)
    assert trained.stored_scores() == pytest.approx(alone, abs=1e-5)


MIXED = ["features.site.sharding=data_parallel", "features.user_id.sharding=row_wise"]


def test_each_table_can_have_its_own(config, alone):
    trained = run(config, 2, *MIXED, "features.price.sharding=column_wise")
    assert {shard.column: shard.sharding for shard in trained.started.plan} == {
        "site": "data_parallel",
        "user_id": "row_wise",
        "price": "column_wise",
    }
    assert trained.scores == pytest.approx(alone, abs=1e-5)


def test_row_wise_adagrad_is_the_same_copied_and_sharded(config, alone):
    optimizer = "train.table_optimizer=rowwise_adagrad"
    scores = run(config, 1, optimizer).scores
    assert run(config, 2, optimizer, *MIXED).scores == pytest.approx(scores, abs=1e-5)
    assert np.abs(scores - alone).max() > 0.01


def as_if_with_lists():
    large_files()
    lookups = ShardedTables.lookups
    ShardedTables.lookups = lambda tables, linear, has_lists: lookups(tables, linear, True)


@pytest.mark.parametrize("workers", [1, 3])
def test_single_ids_give_the_model_that_torchrec_s_collections_give(tmp_path, workers):
    """With fields of unlike widths, and a last batch that leaves two workers no row."""
    config = click_config(tmp_path, 401, SINGLE_IDS)
    options = [*DETERMINISTIC, *MIXED, "model.embedding_dim=null", "model.field_widths=paper"]
    direct, jagged = (
        train(make_setup(config, *options), workers, set_up=set_up).scores
        for set_up in (large_files, as_if_with_lists)
    )
    assert direct == pytest.approx(jagged, abs=1e-5)


def test_adam_on_copied_tables_is_torch_s_adam():
    torch.manual_seed(0)
    ours = torch.randn(24, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    copied, adam = (
        CopiedTables("adam", ours, [(6, 4)]),
        torch.optim.Adam([theirs], 0.1, eps=EPSILON),
    )
    for step in range(1, 6):
        theirs.grad = torch.randn(24)
        ours.grad = theirs.grad.clone()
        copied.step(0.1, step)
        adam.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("encoding", ["vocabulary", "exact", "hash"])
def test_columns_that_share_a_table_agree_on_its_rows(tmp_path, encoding):
    rows = {"item": [1, 2] * 50, "seen": [["2", "3"], ["3"]] * 50, "click": [0, 1] * 50}
    path = write(tmp_path / "train/0", rows)
    features = {"seen": {"kind": "ids", "table": "item"}}
    features["item"] = {"kind": "id", "encoding": encoding}
    setup = make_setup(write_config(tmp_path, features, valid=path))
    encoders = ModelSpec.read(setup.folder.spec).encoders
    (table,) = encoders.tables
    seen, item = encoders.encode({"item": pa.array([2, 3]), "seen": pa.array([["2"], ["3"]])})
    assert seen.flatten() == item
    assert table.frequencies[item.to_numpy()].tolist() == [1, 1]


def test_an_exact_table_gives_every_id_a_row_that_survives_a_restart_and_export(tmp_path):
    """Far more ids than are sampled for fitting, and each seen once."""
    users = np.random.default_rng(0).integers(1 << 62, size=3000)
    path = write(tmp_path / "train/0", {"user": users, "click": users % 2}, row_group_size=100)
    features = {"user": {"kind": "id", "encoding": "exact"}}
    config = write_config(tmp_path, features, valid=path, test=path, fit_rows=100)
    quick = ["train.table_l2=0", "train.table_learning_rate=0.5", "model.batch_norm=false"]
    saving = ["checkpoint.every_steps=30", "checkpoint.background=false"]
    setup = make_setup(config, "train.epochs=2", *saving, *quick)
    train(resharded(setup, "row_wise"), 2, stop_before=70)
    trained = train(setup)
    assert trained.started.step == 60
    (table,) = Predictor(trained.export()).encoders.tables
    assert sorted(table.lookup(pq.read_table(path)["user"].combine_chunks())) == [*range(2, 3002)]
    assert roc_auc_score(users % 2, trained.stored_scores()) > 0.99


def test_tables_that_fit_nowhere_are_refused_on_every_worker(tmp_path):
    features = {"user_id": {"kind": "id", "encoding": "hash", "size": 2_000_000_000}}
    setup = make_setup(click_config(tmp_path, features=features), "model.embedding_dim=4000")
    with pytest.raises(InputError, match="doesn't fit 2 worker"):
        train(setup, 2)


@pytest.mark.parametrize("gpu_bytes", [0, 1 << 28])
def test_many_tables_are_placed_by_size_and_evenly(gpu_bytes):
    sizes = [20_000_000, *range(1000, 100_000, 1000)]
    tables = [
        Table(f"c{n}", (n,), rows, 16, 1, (), "auto", None, 0) for n, rows in enumerate(sizes)
    ]
    hardware = Hardware(8, 1, 2 << 30, gpu_bytes, 8)
    plan = plan_tables(tables, TrainConfig(), 4096, hardware)
    shards = placements(plan, tables, "adagrad", hardware)
    assert {shard.column for shard in shards if shard.sharding == "row_wise"} == {"c0"}
    for worker in range(8):
        own = [shard for shard in shards if shard.worker == worker]
        assert len(own) > 5
        assert sum(shard.gpu_bytes for shard in own) <= gpu_bytes
