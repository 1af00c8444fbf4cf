"""Studies, conversion and batch scoring, with everything on S3."""

import io
import json
import os
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from testbed import BUCKET, DASHBOARD
from workload import DATA

from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.storage.outputs import publish
from crossfuse.pipeline.tracking.store import connect

SHORT = ["train.epochs=1", f"checkpoint.path=s3://{BUCKET}/runs", "name=studied"]


def submitted(workload, *arguments, env=None):
    job = workload.crossfuse("submit", "--address", DASHBOARD, "--", *arguments, "--json", env=env)
    assert job.wait() == 0, job.log
    return job


def test_compare_ships_a_user_s_own_package(workload, tmp_path):
    page = (Path(__file__).parents[2] / "docs/own-model.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    own, env = (
        re.search(r"model.type=(\S+:\w+)", page)[1],
        os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    compare = ["compare", workload.config, *SHORT, "--models", f"lr,{own}", "--seeds", "1"]
    result = submitted(workload, *compare, env=env).result
    assert ({entry["model"] for entry in result["entries"]}, result["failures"]) == (
        {"lr", own},
        {},
    )
    assert min(entry["metrics"]["auc"]["value"] for entry in result["entries"]) > 0.7
    assert "comparison.png" in Folder(connect().get_run(result["run_id"]).info.artifact_uri).names()


def test_tune_leaves_its_config_in_the_run(workload):
    result = submitted(workload, "tune", workload.config, *SHORT, "--trials", "2").result
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 2
    best = Folder(connect().get_run(result["run_id"]).info.artifact_uri).read("best.yaml")
    assert f"{result['best']['score']:.6g}".encode() in best


def test_convert_and_predict_from_and_to_a_bucket(workload, undisturbed):
    rows, uri = workload.test_rows.to_pylist(), undisturbed.result["model_uri"]
    for part in range(2):
        lines = (
            json.dumps(row | {"n": n}) + "\n" for n, row in enumerate(rows) if n // 250 == part
        )
        Folder(f"{DATA}/raw").write(f"{part}.jsonl", "".join(lines).encode())
        target = f"{DATA}/converted/part={part}"
        converted = workload.crossfuse("convert", f"{DATA}/raw/{part}.jsonl", target)
        assert converted.wait() == 0, converted.log
    output = ["-o", f"{DATA}/scores.parquet", "--keep", "n", "--workers", "2"]
    assert submitted(workload, "predict", uri, f"{DATA}/converted", *output).result["rows"] == 500
    here = workload.crossfuse("predict", uri, f"{DATA}/raw", "-o", "here.parquet")
    assert here.wait() == 0, here.log
    spread = pq.read_table(io.BytesIO(Folder(DATA).read("scores.parquet")))
    assert spread["n"].to_pylist() == [*range(500)]
    expected = pq.read_table(workload.folder / "here.parquet")["score"].to_pylist()
    assert spread["score"].to_pylist() == pytest.approx(expected, abs=1e-6)


def test_an_output_in_a_bucket_outlives_a_replacement_that_fails(workload, tmp_path):
    output = Folder(f"{DATA}/replaced/output")
    output.write("part-0", b"old"), output.write("part-1", b"old")
    (made := tmp_path / "made").mkdir()
    (made / "part-0").write_bytes(b"new")
    # It looks like a file, and fails when it is read.
    (made / "_SUCCESS").symlink_to("/proc/self/mem")
    with pytest.raises(OSError):
        publish(made, str(output))
    assert [output.read(name) for name in output.names()] == [b"old", b"old"]

    (made / "_SUCCESS").unlink()
    publish(made, str(output))
    assert [*Folder(f"{DATA}/replaced").files()] == ["output/part-0"]
    assert output.read("part-0") == b"new"


def test_the_workers_write_a_folder_s_parts(workload, undisturbed):
    output = ["-o", f"{DATA}/parts/", "--keep", "price", "--workers", "2"]
    submitted(workload, "predict", undisturbed.result["model_uri"], f"{DATA}/test.parquet", *output)
    assert Folder(f"{DATA}/parts").names() == ["_SUCCESS", "part-000000.parquet"]
    written = pq.read_table(io.BytesIO(Folder(f"{DATA}/parts").read("part-000000.parquet")))
    assert written["price"].equals(workload.test_rows["price"])
