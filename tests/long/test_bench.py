"""That the benchmark runs and counts rightly. What it finds is not tested."""

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import crossfuse
from crossfuse.pipeline.bench.clicks import CARDINALITIES, write_clicks
from crossfuse.pipeline.bench.setting import Setting
from crossfuse.pipeline.bench.suites import contests_of
from crossfuse.pipeline.bench.timing import Contender, time_in_turns
from crossfuse.pipeline.bench.workload import write_workload


def test_the_clicks_are_seeded_skewed_and_have_a_signal(tmp_path):
    for name in "ab":
        write_clicks(tmp_path / name, 20_000)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    rows = pq.read_table(tmp_path / "a").to_pandas()
    assert rows.shape == (20_000, 40)
    assert all(rows[column].nunique() <= ids for column, ids in CARDINALITIES.items())
    assert rows["C3"].nunique() > 5000 and rows["C3"].value_counts().iloc[0] > 1000
    assert roc_auc_score(rows["click"], rows.filter(like="I").rank().mean(axis=1)) > 0.58


def test_a_race_gives_each_contender_s_laps_and_counts_its_arithmetic(tmp_path):
    setting = Setting(str(tmp_path), 16, "cpu", 1)
    write_workload(setting)
    steps = [("ours", "step"), ("plain", "eager_torchrec")]
    results = time_in_turns(
        [Contender(step[1], *step, ("dcn",)) for step in steps], setting, repeats=2
    )
    mlp = 2 * 3 * (39 * 16 * 1024 + 1024 * 1024)
    for laps in results:
        assert len(laps.rates) == 2 and min(laps.rates) > 0 and laps.peak_bytes > 1e8
        assert laps.operations_per_row == pytest.approx(mlp, rel=0.01)
    with pytest.raises(
        crossfuse.RunError, match=r"(?s)peer failed.*No module named 'deepctr_torch'"
    ):
        time_in_turns([Contender("peer", "peers", "deepctr", ("dcn",))], setting, repeats=1)


def test_the_folded_cin_counts_far_less_arithmetic_than_the_textbook_s(tmp_path):
    contenders = contests_of("towers", None, has_fuxictr=False)["cin"]
    folded, textbook = time_in_turns(contenders, Setting(str(tmp_path), 32, "cpu", 1), repeats=1)
    assert textbook.operations_per_row == pytest.approx(6 * 16 * 200 * 39 * 439, rel=0.02)
    assert folded.operations_per_row < textbook.operations_per_row / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suites": ["steps"]}, "Did you mean 'step'"),
        ({"repeats": 0}, "at least 1"),
        ({"device": "tpu"}, "this machine has"),
        ({"fuxictr": "."}, "--peers must be"),
        ({"fuxictr": ".", "peers": "sh"}, "a checkout of FuxiCTR"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(crossfuse.InputError, match=message):
        crossfuse.bench(**options)
