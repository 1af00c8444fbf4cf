from pathlib import Path

import pytest
import torch
from samples import click_config, make_setup
from training import train

import crossfuse
from crossfuse.jobs.cli.summaries import of_plan
from crossfuse.pipeline.cluster.capacity import Workers
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.system.hardware import Hardware
from crossfuse.pipeline.tables.description import describe_tables
from crossfuse.pipeline.tables.sharding import move_to_devices, plan_tables

CRITEO = Path(__file__).parents[2] / "docs/examples/criteo-1tb.yaml"
ROWS = {c: f.size for c, f in load_config(CRITEO).features.items() if f.kind == "id"}
# 128 for the embedding and 1 for the linear term, rounded up to a multiple of 4.
WIDTH = 132


def plan_criteo(workers, *overrides, **cluster):
    overrides = [f"cluster.workers={workers}", *overrides]
    return crossfuse.plan(CRITEO, overrides, read_data=False, **cluster)


def test_it_is_the_plan_that_training_uses(tmp_path):
    config = click_config(tmp_path)
    overrides = ["cluster.workers=2", "cluster.device=cpu", "features.user_id.size=50000"]
    planned = crossfuse.plan(config, overrides)
    assert not (tmp_path / "home").exists()
    used = train(make_setup(config, *overrides), 2, stop_before=1).started.plan
    assert {shard for worker in planned.workers for shard in worker.shards} == set(used)
    assert "2 cpu workers on 1 host\n\nworker 0: " in of_plan(planned)


@pytest.mark.parametrize(("workers", "hosts"), [(8, 1), (64, 8)])
@pytest.mark.parametrize(
    ("optimizer", "floats"), [("adagrad", 2 * WIDTH), ("rowwise_adagrad", 133)]
)
def test_a_described_cluster_holds_every_row_once(workers, hosts, optimizer, floats, caplog):
    options = [f"train.table_optimizer={optimizer}", "cluster.sharding=row_wise"]
    planned = plan_criteo(workers, *options, hosts=hosts, host_gb=1000, gpu_gb=80)
    assert (planned.device, planned.hosts, len(planned.workers)) == ("cuda", hosts, workers)
    shards = [shard for worker in planned.workers for shard in worker.shards]
    assert {c: sum(s.rows for s in shards if s.column == c) for c in ROWS} == ROWS
    each = 4 * floats * sum(ROWS.values()) / workers
    assert [w.gpu_bytes for w in planned.workers] == pytest.approx([each] * workers, rel=1e-3)
    assert caplog.text == ""


def test_a_table_larger_than_the_card_is_cached_from_host_memory():
    (worker,) = plan_criteo(1, host_gb=500, gpu_gb=40).workers
    cached = {shard.column for shard in worker.shards if shard.kernel == "fused_uvm_caching"}
    assert cached >= {column for column, rows in ROWS.items() if rows == 40_000_000}
    assert 0 < worker.gpu_bytes < worker.gpu_capacity
    assert 200e9 < worker.host_bytes < worker.host_capacity


def test_the_advice_when_nothing_fits_works():
    with pytest.raises(crossfuse.InputError, match=r"need 215\.6 GB") as refusal:
        plan_criteo(3, hosts=3, host_gb=64)
    assert "use 5 such workers" in str(refusal.value)
    assert "table_optimizer=rowwise_adagrad (108.6 GB)" in str(refusal.value)
    for workers, options in [(5, []), (3, ["train.table_optimizer=rowwise_adagrad"])]:
        planned = plan_criteo(workers, *options, hosts=workers, host_gb=64)
        assert all(worker.host_bytes < 64e9 for worker in planned.workers)


def test_a_table_that_is_held_to_one_worker_is_named():
    with pytest.raises(crossfuse.InputError, match="let the planner split 'C10'"):
        plan_criteo(16, "features.C10.sharding=table_wise", hosts=16, host_gb=32)


def test_shards_go_to_each_worker_s_own_card_when_the_hosts_differ():
    config = load_config(CRITEO, ["cluster.sharding=row_wise"])
    hardware = Hardware(6, 2, 100 << 30, 80 << 30, workers_per_host=1)
    plan = plan_tables(describe_tables(config, ROWS), config.train, 4096, hardware)
    cards = [torch.device("cuda", index) for index in (0, 1, 2, 3, 0, 1)]
    move_to_devices(plan, cards)
    for choice in plan.get_plan_for_module("bags").values():
        assert [shard.placement.device() for shard in choice.sharding_spec.shards] == cards


def test_a_gpu_worker_leaves_the_other_cards_their_cores():
    nodes = [{"CPU": 4}, {"CPU": 96, "GPU": 8}]
    assert Workers(1, True, 1).sized_for(nodes).cpus_each == 12
    assert Workers(4, False, 1).sized_for(nodes).cpus_each == 24
