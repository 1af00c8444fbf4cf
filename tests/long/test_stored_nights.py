"""An earlier release's own model, and its interrupted nights. tests/stored_nights.py made them."""

import json
import sys
import tarfile

import pyarrow.parquet as pq
import pytest
from archives import ARCHIVES, project
from stored_nights import DAYS, MODELS, overrides

import crossfuse
from crossfuse.pipeline.tracking.aliases import Registry


@pytest.fixture(scope="module", params=sorted(ARCHIVES.glob("*-nights.tar.xz")))
def own_home(request):
    name = request.param.name.removesuffix(".tar.xz")
    with project(name) as root, tarfile.open(request.param) as archive:
        archive.extractall(root, filter="data")
        yield root


def test_the_champions_score_as_they_did_without_the_user_s_package(own_home, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_towers", None)
    rows = pq.read_table(f"days/date={DAYS[1]}/0")[:20]
    expected = json.loads((own_home / "expected.json").read_text())
    assert len(expected) == len(MODELS)
    for uri, scores in expected.items():
        assert crossfuse.load(uri).predict(rows)["score"].to_pylist() == pytest.approx(
            scores, abs=1e-5
        )


@pytest.mark.parametrize("name", MODELS)
def test_the_interrupted_night_ends_with_the_candidate_that_it_had_trained(
    name, own_home, monkeypatch
):
    monkeypatch.syspath_prepend(own_home / "code")
    assert Registry(name).version("2").tags["verdict"] == "pending"
    result = crossfuse.nightly("nightly.yaml", overrides(name), date=DAYS[1])
    assert result.model_uri == f"models:/{name}/2"
    verdicts = [version.tags["verdict"] for version in Registry(name).versions()]
    assert verdicts == [result.status, "promoted"]
