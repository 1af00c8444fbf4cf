"""Jobs on one shared Ray and a real MLflow store, and what they register."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import requests
from samples import FEATURES, click_config, clicks, make_setup, write
from servers import free_port, serving
from training import train as train_without_ray

import crossfuse
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.tracking.store import connect, tracking_uri

OVERRIDES = ["model.type=drim", "train.epochs=2", "cluster.workers=2", "cluster.device=cpu"]
OVERRIDES += ["cluster.sharding=table_wise"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a job's #1")
    config = click_config(folder)
    with pytest.MonkeyPatch.context() as patch, ray_session(2):
        patch.setenv("CROSSFUSE_HOME", str(folder / "home"))
        result = crossfuse.train(config, OVERRIDES)
        client = connect()
        artifacts = client.download_artifacts(result.run_id, "", str(folder))
        yield SimpleNamespace(
            folder=folder,
            config=config,
            result=result,
            client=client,
            artifacts=Path(artifacts),
            test=folder / "test.parquet",
            trainer_scores=train_without_ray(make_setup(config, *OVERRIDES), 2).scores,
        )


@pytest.fixture(autouse=True)
def own_home(job):
    """These tests share the job's."""


def predict(model, data, folder):
    crossfuse.predict(model, data, folder / "scores.parquet")
    return pq.read_table(folder / "scores.parquet")["score"].to_numpy()


def test_the_run_records_the_job(job):
    result, run = job.result, job.client.get_run(job.result.run_id)
    assert (result.model_uri, result.rows_trained) == ("models:/clicks/1", 4000)
    assert run.info.status == "FINISHED"
    assert run.data.metrics.items() >= result.metrics.items()
    assert run.data.metrics["rows_per_second"] > 0
    assert run.data.params.items() >= {"model.type": "drim", "train.batch_size": "32"}.items()
    assert len({run.data.params[f"fingerprint.{name}"] for name in ("train", "valid", "test")}) == 3
    assert {"version.torchrec", "version.ray", "version.crossfuse"} <= run.data.tags.keys()
    curve = job.client.get_metric_history(result.run_id, "epoch_valid_auc")
    assert [point.step for point in curve] == [1, 2]
    assert len(job.client.get_metric_history(result.run_id, "train_loss")) > 10
    plan = json.loads((job.artifacts / "sharding_plan.json").read_text())["shards"]
    assert {(shard["worker"], shard["kernel"]) for shard in plan} == {(0, "fused"), (1, "fused")}
    for plot in ("roc.png", "calibration.png"):
        assert (job.artifacts / plot).read_bytes().startswith(b"\x89PNG")
    assert make_setup(job.artifacts / "config.yaml").config.model.type == "drim"
    kept = [path.name for path in (job.folder / "home/runs/clicks").glob("*/*")]
    assert sorted(kept) == ["fast_paths.json", "owner", "run.json"]


def test_evaluate_agrees_with_the_trainer(job):
    evaluated = crossfuse.evaluate(job.result.model_uri, job.test)
    assert evaluated.rows == 500
    for name, value in evaluated.metrics.items():
        assert value == pytest.approx(job.result.metrics[f"test_{name}"], abs=1e-5)


def test_predict_equals_the_trainer_in_input_order_however_the_rows_are_stored(job, tmp_path):
    rows = pq.read_table(job.test)
    other = rows.select(list(reversed(FEATURES))).append_column("extra", rows["site"])
    other = other.cast(other.schema.set(4, pa.field("user_id", pa.string())))
    for name, part in {"a": rows[:0], "b": rows[:1], "c": other[1:]}.items():
        write(tmp_path / "new" / name, part, row_group_size=77)
    scores = predict(job.result.model_uri, tmp_path / "new", tmp_path)
    assert scores == pytest.approx(job.trainer_scores, abs=1e-5)


def test_ids_that_are_spelt_another_way_get_a_warning(job, tmp_path, caplog):
    rows = pq.read_table(job.test)
    predict(job.result.model_uri, job.test, tmp_path)
    assert "new to the model" not in caplog.text
    shouted = write(tmp_path / "new", rows.set_column(0, "site", pc.utf8_upper(rows["site"])))
    predict(job.result.model_uri, shouted, tmp_path)
    assert "of the ids in 'site' are new to the model" in caplog.text


def test_every_way_to_name_the_model(job, tmp_path):
    job.client.set_registered_model_alias("clicks", "champion", "1")
    for model in [
        "models:/clicks@champion",
        f"runs:/{job.result.run_id}/model",
        job.artifacts / "model",
    ]:
        assert predict(model, job.test, tmp_path) == pytest.approx(job.trainer_scores, abs=1e-5)
    for model in [
        "models:/click/1",
        "models:/clicks/99",
        "models:/clicks@nobody",
        "models:/clicks",
        "models:/",
        "runs:/0/model",
    ]:
        with pytest.raises(crossfuse.InputError, match=model):
            crossfuse.evaluate(model, job.test)


PYFUNC_CLIENT = """
import json, sys
sys.modules.update(ray=None, torchrec=None, fbgemm_gpu=None, crossfuse=None)
import mlflow, pandas as pd
from pathlib import Path
before = set(sys.path)
model = mlflow.pyfunc.load_model(sys.argv[1])
frame = pd.read_parquet(sys.argv[2]).iloc[:, ::-1]
print(json.dumps({
    "scores": model.predict(frame)["score"].tolist(),
    "all_null": model.predict(pd.DataFrame([dict.fromkeys(frame.columns)]))["score"].tolist(),
    "inputs": model.metadata.get_input_schema().input_names(),
    "hides_ours": any(Path(folder, "crossfuse").is_dir() for folder in set(sys.path) - before),
}))
"""


def test_pyfunc_needs_neither_ray_nor_torchrec_nor_an_installed_crossfuse(job, tmp_path):
    command = [sys.executable, "-c", PYFUNC_CLIENT, job.result.model_uri, job.test]
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri()}
    answer = json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))
    assert answer["scores"] == pytest.approx(job.trainer_scores, abs=1e-5)
    nulls = write(tmp_path / "nulls", {column: [None] for column in FEATURES})
    assert answer["all_null"] == pytest.approx(predict(job.result.model_uri, nulls, tmp_path))
    assert sorted(answer["inputs"]) == sorted(FEATURES)
    assert not answer["hides_ours"]


def test_mlflow_serves_it_over_http(job):
    port = free_port()
    command = ["mlflow", "models", "serve", "-m", job.artifacts / "model", "-p", port]
    with serving([*command, "--env-manager", "local"], f"http://127.0.0.1:{port}/ping"):
        records = pq.read_table(job.test).to_pylist()
        url = f"http://127.0.0.1:{port}/invocations"
        answer = requests.post(url, json={"dataframe_records": records}, timeout=60).json()
    scores = [row["score"] for row in answer["predictions"]]
    assert scores == pytest.approx(job.trainer_scores, abs=1e-5)


def test_the_ui_shows_the_run_and_works_as_a_tracking_server(job, tmp_path, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}"
    with serving(["crossfuse", "ui", "--port", urlparse(url).port], f"{url}/health"):
        asked = {"run_id": job.result.run_id, "path": "roc.png"}
        assert requests.get(f"{url}/get-artifact", asked, timeout=60).content.startswith(b"\x89PNG")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        monkeypatch.setenv("CROSSFUSE_HOME", str(tmp_path))
        remote = crossfuse.train(job.config, [*OVERRIDES, "name=remote"])
        assert predict(remote.model_uri, job.test, tmp_path) == pytest.approx(
            job.trainer_scores, abs=1e-5
        )
    assert not (tmp_path / "mlflow.db").exists()


def test_a_failed_prediction_leaves_the_old_output(job, tmp_path):
    rows = clicks(100)
    write(tmp_path / "new/a", rows)
    write(tmp_path / "new/b", rows.set_column(1, "user_id", pa.array(np.full(100, 0.5))))
    (tmp_path / "scores.parquet").write_text("yesterday's")
    with pytest.raises(crossfuse.InputError, match=r"new/b: column 'user_id' holds 0\.5"):
        predict(job.result.model_uri, tmp_path / "new", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "scores.parquet"]
    assert (tmp_path / "scores.parquet").read_text() == "yesterday's"


@pytest.mark.parametrize("lost", ["tables-00001-00000.safetensors", "towers.safetensors"])
def test_a_partly_copied_model_is_refused(job, tmp_path, lost):
    copy = shutil.copytree(job.artifacts / "model/data/model", tmp_path / "copy")
    (copy / lost).unlink()
    with pytest.raises(crossfuse.InputError, match="Copy it again"):
        crossfuse.evaluate(copy, job.test)


def assert_failed_and_unregistered(client, name):
    (run,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert run.info.status == "FAILED"
    assert client.search_registered_models(f"name = '{name}'") == []


def test_a_diverged_run_is_marked_failed_and_registers_nothing(job):
    with pytest.raises(crossfuse.RunError, match=r"^Training diverged"):
        crossfuse.train(job.config, [*OVERRIDES, "name=diverged", "train.learning_rate=1e30"])
    assert_failed_and_unregistered(job.client, "diverged")


def test_damage_that_only_one_worker_reads_is_reported_as_bad_input(job, tmp_path):
    write(tmp_path / "valid/a", clicks(300))
    damaged = write(tmp_path / "valid/b", clicks(100))
    with damaged.open("r+b") as file:
        file.seek(pq.read_metadata(damaged).row_group(0).column(0).data_page_offset)
        file.write(b"\xff" * 40)
    with pytest.raises(crossfuse.InputError, match=r"valid/b: column 'site' can't .* is damaged"):
        crossfuse.train(job.config, [*OVERRIDES, "name=damaged", f"data.valid={damaged.parent}"])
    assert_failed_and_unregistered(job.client, "damaged")
