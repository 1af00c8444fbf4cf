import numpy as np
import pyarrow.parquet as pq
import pytest
from samples import clicks, make_setup, reviews, write
from training import train

import crossfuse
from crossfuse.jobs.presets.preset import combined
from crossfuse.pipeline.bench.clicks import write_clicks
from crossfuse.pipeline.config.file import load_config


@pytest.mark.parametrize("paper", ["dcn", "drim"])
def test_a_paper_s_setting_trains_on_the_criteo_layout(tmp_path, paper):
    write_clicks(tmp_path / "rows", 600)
    data = write(
        tmp_path / "rows", pq.read_table(tmp_path / "rows").rename_columns({"click": "label"})
    )
    made = crossfuse.init(data, [], tmp_path / "c.yaml", presets=["criteo", f"{paper}-paper"])
    assert list(made.features.values()) == ["number"] * 13 + ["id"] * 26
    trained = train(make_setup(tmp_path / "c.yaml", "train.epochs=1", f"data.valid={data}"))
    config = trained.setup.config
    assert (config.model.type, config.model.linear, config.train.table_optimizer) == (
        paper,
        False,
        "adam",
    )
    assert config.features["I1"].encoding == {"dcn": "log", "drim": "bins"}[paper]
    assert trained.stored_scores("valid") == pytest.approx(trained.scores, abs=1e-4)


@pytest.mark.parametrize("name", ["avazu", "credit"])
def test_a_layout_fixes_its_label_and_its_ids(tmp_path, name):
    preset, random = combined([name]), np.random.default_rng(0)
    columns = {c: random.integers(5, size=99) for c in (*preset.kinds["id"], *preset.ignore)}
    data = write(tmp_path / "rows", columns | {preset.label: random.integers(2, size=99)})
    made = crossfuse.init(data, [], tmp_path / "c.yaml", presets=[name])
    assert made.features == dict.fromkeys(preset.kinds["id"], "id")
    assert load_config(made.config).data.label == preset.label


def test_days_and_text(tmp_path):
    for day in range(8, 13):
        for hour in (1, 2):
            write(tmp_path / f"rows/date=2026-01-{day:02}/hour={hour}/0", reviews(clicks(50, day)))
    options = {"presets": ["days", "text"], "text": ["review"]}
    made = crossfuse.init(tmp_path / "rows", "click", tmp_path / "c.yaml", **options)
    config = load_config(made.config)
    days = [[path[-2:] for path in getattr(config.data, s)] for s in ("train", "valid", "test")]
    assert days == [["08", "09", "10"], ["11"], ["12"]]
    assert (made.rows, config.model.type, made.features["review"]) == (300, "drim", "text")


@pytest.mark.parametrize(
    ("label", "presets", "message"),
    [
        ("click", ["critoe"], "Did you mean 'criteo'"),
        ("click", ["criteo"], "no column 'I1'"),
        ("click", ["days"], "three or more folders"),
        ("click", ["text"], "--text"),
        ([], ["dcn-paper"], "--label"),
    ],
)
def test_a_preset_that_doesn_t_suit_is_refused(tmp_path, label, presets, message):
    with pytest.raises(crossfuse.InputError, match=message):
        crossfuse.init(write(tmp_path / "rows", clicks(50)), label, tmp_path / "c", presets=presets)
