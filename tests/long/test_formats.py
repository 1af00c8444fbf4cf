"""What was stored in each format version opens whole. tests/stored_formats.py made the archives."""

import json
import tarfile

import mlflow.pyfunc
import pyarrow.parquet as pq
import pytest
import yaml
from archives import ARCHIVES, project
from nights import day, learnt_days

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.serve import model_spec
from crossfuse.pipeline.storage import checksummed


@pytest.fixture(scope="module", params=range(1, max(model_spec.FORMAT, checksummed.FORMAT) + 1))
def own_home(request):
    with (
        project(request.param) as root,
        tarfile.open(ARCHIVES / f"{request.param}.tar.xz") as archive,
    ):
        archive.extractall(root, filter="data")
        yield root


@pytest.fixture(autouse=True)
def expected(own_home):
    return json.loads((own_home / "expected.json").read_text())


def scores(model, rows):
    return crossfuse.load(model).predict(rows)["score"].to_numpy()


def without_later_keys(read, stored):
    if not isinstance(stored, dict):
        return read
    return {key: without_later_keys(read[key], stored[key]) for key in stored}


def test_a_config_with_every_key_keeps_its_values(own_home):
    stored = yaml.safe_load((own_home / "nightly.yaml").read_text())
    read = load_config("nightly.yaml").resolved()
    # The same value, as it is spelled now.
    assert stored["speed"].pop("overlap") in (None, "auto") and read["speed"]["overlap"] == "auto"
    assert without_later_keys(read, stored) == stored


def test_each_type_of_model_gives_the_same_scores(expected):
    rows = pq.read_table("catalog/rows.parquet")[:20]
    for model, before in expected["catalog"].items():
        assert scores(f"catalog/{model}", rows) == pytest.approx(before, abs=1e-5), model


def test_registered_and_exported_models_give_the_same_scores(expected):
    rows = pq.read_table("rows.parquet")
    for model, before in expected["models"].items():
        assert scores(model, rows) == pytest.approx(before, abs=1e-5), model
    by_its_own_code = mlflow.pyfunc.load_model("export").predict(rows.to_pandas())["score"]
    assert list(by_its_own_code) == pytest.approx(expected["models"]["export"], abs=1e-5)


def test_an_interrupted_run_ends_as_it_would_have(expected):
    result = crossfuse.train(resume=expected["run"]["folder"])
    assert (result.resumed_from, result.rows_trained) == ([7], 600)
    found = scores(result.model_uri, pq.read_table("run/test"))
    assert found == pytest.approx(expected["run"]["scores"], abs=1e-3)


def test_the_nights_go_on_from_their_champion_and_decisions():
    assert crossfuse.nightly("nightly.yaml", date=day(2)).status == "up_to_date"
    last = crossfuse.nightly("nightly.yaml", date=day(4)).nights[-1]
    assert (last.status, last.start) == ("promoted", "warm")
    assert learnt_days("ads") == [[1], [2], [4]]
