"""Preparation on the cluster's nodes, from a Delta table on S3."""

import pytest
from deltalake import DeltaTable, write_deltalake
from samples import clicks, write_config
from testbed import BUCKET, DASHBOARD

from crossfuse.pipeline.cluster.preparation import LEAST_TASKS, prepared_on_cluster
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.sources.listing import BATCH_FILES
from crossfuse.pipeline.serve.model_spec import ENCODERS_FILE
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.storage.stores import object_store_options
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.prepare import check_data

TABLE, FILES = f"s3://{BUCKET}/lake/clicks", LEAST_TASKS * BATCH_FILES


@pytest.fixture(scope="module")
def config(workload, tmp_path_factory):
    rows, options = clicks(8 * FILES), object_store_options(TABLE)
    rows = rows.append_column("shard", [[n // 8 for n in range(len(rows))]])
    write_deltalake(TABLE, rows, partition_by=["shard"], storage_options=options)
    DeltaTable(TABLE, storage_options=options).delete("shard = 0 and views > 500")
    return write_config(tmp_path_factory.mktemp("lake"), train=TABLE.replace("s3:", "s3a:"))


def test_the_nodes_fit_the_encoders_that_one_process_would(workload, config):
    options = ["train.epochs=1", f"checkpoint.path=s3://{BUCKET}/runs", "name=lake", "--json"]
    job = workload.crossfuse("submit", "--address", DASHBOARD, "--", "train", config, *options)
    assert job.wait() == 0, job.log
    assert "Preparing the data on 2 of the cluster's cores" in job.log
    run = connect().get_run(job.result["run_id"])
    assert run.data.params["data.train"] == f'["{TABLE}@v1"]'

    with prepared_on_cluster(settings := load_config(config)):
        data = check_data(settings)
        fitted = data.fit().files()[ENCODERS_FILE]
    assert job.result["rows_trained"] == data.rows["train"]
    stored = Folder(run.info.artifact_uri)
    assert [stored.read(name) for name in stored.files() if name.endswith(ENCODERS_FILE)] == [
        fitted
    ]
