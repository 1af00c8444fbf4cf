"""Submitting to a real cluster."""

import json
import os
import re
import subprocess
import sys

import boto3
import pyarrow.parquet as pq
import pytest
import requests
from samples import click_config, write
from sklearn.metrics import roc_auc_score
from testbed import ADDRESSES, BUCKET, DASHBOARD, MLFLOW
from workload import DATA, EPOCHS, ROWS, SETTINGS, Command, assert_same_run

import crossfuse
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.tracking.store import connect

CLIENT = """
import json, sys
sys.modules.update(ray=None, torchrec=None)
import mlflow, pandas as pd
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.read_parquet(sys.argv[2]))["score"].tolist()))
"""


def test_a_job_trains_across_both_hosts_and_a_client_outside_scores_with_it(workload, undisturbed):
    result = undisturbed.result
    assert (result["rows_trained"], result["resumed_from"]) == (EPOCHS * ROWS, [])
    assert "drim in float32 with 2 cpu workers on 2 hosts" in undisturbed.log
    assert re.search(r"Submitted job crossfuse-\w+", undisturbed.log)
    assert f"{MLFLOW}/#/experiments/" in undisturbed.log

    rows = write(workload.folder / "rows.parquet", workload.test_rows)
    command = [sys.executable, "-c", CLIENT, result["model_uri"], rows]
    scores = json.loads(subprocess.check_output(command, cwd=workload.folder))
    auc = roc_auc_score(workload.test_rows["click"], scores)
    assert auc == pytest.approx(result["metrics"]["test_auc"], abs=1e-4)
    assert auc > 0.8
    data = f"s3://{BUCKET}/data/test.parquet"
    predict = workload.crossfuse("predict", result["model_uri"], data, "-o", "scores.parquet")
    assert predict.wait() == 0, predict.log
    predicted = pq.read_table(workload.folder / "scores.parquet")["score"].to_pylist()
    assert predicted == pytest.approx(scores, abs=1e-6)


def test_secrets_are_in_no_log_file_metadata_or_run(testbed, undisturbed, tmp_path):
    headers = {"Authorization": f"Bearer {testbed.token}"}
    pages = ["api/jobs/", "api/v0/actors?detail=1", "api/v0/runtime_envs?detail=1"]
    pages += ["api/v0/tasks?detail=1"]
    shown = [requests.get(f"{DASHBOARD}/{page}", headers=headers, timeout=60) for page in pages]
    assert [(page.url, page.text) for page in shown if not page.ok] == []
    assert "crossfuse.jobs.remote" in shown[0].text
    run = connect().get_run(undisturbed.result["run_id"])
    texts = [page.text for page in shown] + [undisturbed.log, str(run.to_dictionary())]
    assert not any(testbed.secret in text for text in texts)

    Folder(run.info.artifact_uri).download(tmp_path / "artifacts")
    Folder(f"s3://{BUCKET}/runs").download(tmp_path / "runs")
    disks = [testbed.folder / host for host in ADDRESSES]
    search = ["grep", "-rlF", "-D", "skip", "-e", testbed.secret, tmp_path, *disks]
    assert subprocess.run(search, capture_output=True).stdout == b""


@pytest.mark.parametrize("token", [{}, {"RAY_AUTH_TOKEN": "0" * 64}])
def test_without_the_token_a_job_is_refused(workload, token):
    env = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    job = workload.crossfuse("submit", "--address", DASHBOARD, "--", "doctor", env=env | token)
    assert job.wait() == 2
    assert "token is missing or wrong" in job.log


def test_a_path_that_only_the_client_has_is_refused_even_when_detaching(testbed, workload):
    rows = write(testbed.scratch / "mine.parquet", workload.test_rows)
    job = workload.submit(f"data.test={rows}", options=["--detach"])
    assert job.wait() == 2
    assert f"{rows}: the cluster has no such file" in job.log
    assert "Starting workers" not in job.log


def test_checkpoints_on_one_node_s_disk_are_refused(workload):
    job = workload.submit("name=local", "checkpoint.path=null")
    assert job.wait() == 2
    assert re.search(r"checkpoint.path is local to the driver's node: host-. can't see", job.log)
    assert "Fitting" not in job.log


def test_a_wrong_key_is_bad_input(workload):
    env = os.environ | {"AWS_SECRET_ACCESS_KEY": "not-the-key"}
    job = workload.crossfuse("train", workload.config, env=env)
    assert job.wait() == 2
    assert "was refused" in job.log


def test_artifacts_go_where_mlflow_s_variables_say_and_are_checked_first(workload, monkeypatch):
    config = click_config(workload.folder / "elsewhere")
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])
    store = boto3.client("s3", region_name="us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    refused = workload.crossfuse("train", config, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "no"})
    assert refused.wait() == 2
    assert "could not be registered" in refused.log and "Starting workers" not in refused.log

    monkeypatch.setenv("MLFLOW_S3_UPLOAD_EXTRA_ARGS", '{"Metadata": {"team": "ads"}}')
    job = workload.crossfuse("train", config, "train.epochs=1", "--json")
    assert job.wait() == 0, job.log
    folder = connect().get_run(job.result["run_id"]).info.artifact_uri.split("/", 3)[3]
    stored = store.head_object(Bucket=BUCKET, Key=f"{folder}/model/MLmodel")
    assert {key.lower(): value for key, value in stored["Metadata"].items()} == {"team": "ads"}
    assert len(crossfuse.load(job.result["model_uri"]).predict(workload.test_rows)) == 500


def test_plan_sees_the_real_hosts(workload):
    plan = ["plan", workload.config, *SETTINGS, "--json"]
    job = workload.crossfuse("submit", "--address", DASHBOARD, "--", *plan)
    assert job.wait() == 0, job.log
    assert (job.result["hosts"], len(job.result["workers"])) == (2, 2)


def test_detach_status_stop_and_resume_by_a_plain_ray_job(testbed, workload, undisturbed):
    def job_command(action):
        return workload.crossfuse("job", action, job_id, "--address", DASHBOARD, "--json")

    detached = workload.submit("name=stopped", options=["--detach", "--json"])
    assert detached.wait() == 0, detached.log
    job_id = detached.result["job_id"]
    follower, status = job_command("follow"), job_command("status")
    assert status.wait() == 0
    assert (status.result["status"], status.result["exit_status"]) == ("RUNNING", None)
    assert status.result["mlflow_url"].endswith(detached.run_id)
    follower.reaches(25)
    assert job_command("stop").wait() == 0
    assert follower.wait() == 130
    assert connect().get_run(detached.run_id).info.status == "KILLED"

    ray = ["ray", "job", "submit", "--address", DASHBOARD]
    ray += ["--runtime-env-json", json.dumps({"env_vars": testbed.services})]
    plain = Command(
        [*ray, "--", "crossfuse", "train", "--resume", detached.run_id], workload.folder
    )
    assert plain.wait() == 0, plain.output
    assert "Resumed at step" in plain.output
    # A finished run gives its result again, without a cluster.
    again = workload.crossfuse("train", "--resume", detached.run_id, "--json")
    assert_same_run(again, undisturbed)
    assert again.result["model_uri"] == "models:/stopped/1"


def test_a_scheduler_s_sigterm_can_stop_the_job_too(workload):
    job = workload.submit("name=overdue", options=["--stop-on-interrupt"])
    job_id = job.says(r"Submitted job ([\w-]+)")[1]
    job.says("Checkpoints: ")
    job.process.terminate()
    assert job.wait() == 130, job.log
    status = workload.crossfuse("job", "status", job_id, "--address", DASHBOARD, "--json")
    assert (status.wait(), status.result["status"]) == (0, "STOPPED")


def test_a_damaged_file_on_s3_is_bad_input_and_no_outage(workload):
    contents = bytearray(Folder(DATA).read("test.parquet"))
    contents[4:44] = b"\xff" * 40
    Folder(DATA).write("damaged.parquet", bytes(contents))
    job = workload.crossfuse("init", f"{DATA}/damaged.parquet", "--label", "click", "-o", "c.yaml")
    assert job.wait() == 2
    assert "column 'site' can't be read: it is damaged" in job.log


def test_without_an_mlflow_server_the_model_stays_on_s3_to_be_registered(workload, undisturbed):
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    job = workload.submit("name=untracked", env=env)
    assert job.wait() == 0, job.log
    folder = job.says(r"so (\S+) is kept")[1]
    registered = workload.crossfuse("train", "--resume", folder, "--json")
    assert_same_run(registered, undisturbed)
    assert sorted(Folder(folder).files()) == ["fast_paths.json", "owner", "run.json"]
