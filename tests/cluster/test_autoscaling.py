"""Ray's own autoscaler, starting from no worker nodes. Its test provider adds them on this host."""

import json
import os
import signal
import tempfile
from contextlib import suppress

import psutil
import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from samples import click_config
from servers import start, wait_until
from testbed import CLIENT
from workload import Command

CORES, NODES = 3, 2
CLUSTER = {
    "cluster_name": "test",
    "max_workers": NODES,
    "provider": {
        # Under its own type it needs a file of defaults, which Ray's wheels lack.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
        "gcs_address": f"{CLIENT}:6379",
        **dict.fromkeys(
            ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True
        ),
    },
    **{f"{part}setup_commands": [] for part in ("", "head_", "worker_")},
    **{f"{part}_commands": [] for part in ("initialization", "head_start_ray", "worker_start_ray")},
    "file_mounts": {},
    "cluster_synced_files": [],
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "cpu": {
            "resources": {"CPU": CORES, "object_store_memory": 100_000_000},
            "node_config": {},
            "max_workers": NODES,
        },
    },
}


@pytest.fixture
def autoscaled(testbed, tmp_path, monkeypatch):
    (config := tmp_path / "cluster.json").write_text(json.dumps(CLUSTER))
    command = ["ray", "start", "--head", "--block", "--num-cpus", 0, "--node-ip-address", CLIENT]
    command += ["--object-store-memory", 100_000_000, "--include-dashboard", "false"]
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    variables |= {"RAY_NODE_TYPE_NAME": "ray.head.default", "RAY_enable_worker_prestart": "0"}
    ids = "RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"
    with tempfile.TemporaryDirectory(dir="/tmp") as short, (tmp_path / "log").open("w") as log:
        with monkeypatch.context() as own:
            for name, value in (variables | dict.fromkeys(ids, FAKE_HEAD_NODE_ID)).items():
                own.setenv(name, value)
            options = ["--autoscaling-config", config, "--temp-dir", short]
            head = start([*command, *options], stdout=log, stderr=log)
        wait_until(lambda: "runtime started" in (tmp_path / "log").read_text() or head.poll())
        assert head.poll() is None, (tmp_path / "log").read_text()
        try:
            yield os.environ | {"RAY_ADDRESS": f"{CLIENT}:6379", "OMP_WAIT_POLICY": "PASSIVE"}
        finally:
            for process in (family := [head, *head.children(recursive=True)]):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            psutil.wait_procs(family, timeout=5)


def test_a_study_from_no_nodes_asks_for_more_than_it_may_have_and_uses_all(autoscaled, tmp_path):
    compare = ["compare", click_config(tmp_path), "name=scaled-study", "train.epochs=1"]
    options = ["--models", "lr", "--seeds", 4 * CORES, "--parallel", 4 * CORES]
    job = Command(["crossfuse", *compare, *options], tmp_path, autoscaled)
    try:
        assert job.says(r"(\d+) at a time")[1] == str(NODES * CORES)
    finally:
        job.process.kill()


def test_a_job_from_no_nodes_uses_every_core_that_the_cluster_may_have(autoscaled, tmp_path):
    settings = ["name=scaled", "train.epochs=1", f"cluster.workers={NODES}", "--json"]
    job = Command(["crossfuse", "train", click_config(tmp_path), *settings], tmp_path, autoscaled)
    assert job.wait() == 0, job.log
    assert f"Starting workers: {NODES}, on {CORES} core(s) each" in job.log
