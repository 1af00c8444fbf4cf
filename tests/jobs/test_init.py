import datetime as dt
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import clicks, make_setup, write

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.profile import column_profile
from crossfuse.pipeline.data.profile import columns as profile


def test_kinds_and_left_out_columns(tmp_path):
    rows = clicks(1000).to_pydict() | {
        "when": [dt.datetime(2026, 1, 1) + dt.timedelta(hours=n) for n in range(1000)],
        "request": [f"r{n}" for n in range(1000)],
        "constant": [7] * 1000,
        "nothing": [None] * 1000,
        "empty": [[]] * 1000,
        "nested": [{"a": 1, "b": f"b{n % 3}"} for n in range(1000)],
        "counter": np.random.default_rng(0).permutation(1000),
        "paid": [True, False] * 500,
        "secret": range(1000),
        "__index_level_0__": [n // 2 for n in range(1000)],
    }
    write(tmp_path / "ads/day=2026-01-01/part-0", rows)
    result = crossfuse.init(tmp_path / "ads", "click", tmp_path / "c.yaml", ignore=["secret"])
    numbers = dict.fromkeys(["price", "age", "views", "paid"], "number")
    ids = dict.fromkeys(["site", "user_id", "nested.b"], "id")
    assert result.features == {"tags": "ids", "when": "time"} | ids | numbers
    left_out = [
        "request",
        "constant",
        "nothing",
        "empty",
        "nested.a",
        "counter",
        "day",
        "__index_level_0__",
    ]
    assert list(result.left_out) == left_out
    job = make_setup(tmp_path / "c.yaml")
    assert (job.config.name, job.config.data.positive) == ("ads", "1")
    assert job.train.rows + job.valid.rows == 1000
    assert job.valid.rows == pytest.approx(100, abs=30)


def test_a_time_in_the_first_days_of_a_growing_data_set_is_left_out(tmp_path):
    rows = clicks(48).append_column("at", [np.arange(48).astype("datetime64[h]").astype("M8[s]")])
    daily, whole = write(tmp_path / "date=1970-01-01/f", rows), write(tmp_path / "f", rows)
    assert "weekdays" in crossfuse.init(daily, "click", tmp_path / "a").left_out["at"]
    assert "at" in crossfuse.init(daily, "click", tmp_path / "b", keep=["at"]).features
    assert "at" in crossfuse.init(whole, "click", tmp_path / "c").features


def test_what_strings_and_lists_hold(tmp_path):
    random, rows = np.random.default_rng(0), 600
    words = ["the", "room", "was", "clean,", "but", "noisy", "at", "night", "and", "small"]

    def joined(items, separator, least=1):
        return [separator.join(random.choice(items, n)) for n in random.integers(least, 9, rows)]

    seconds = 1_767_225_600 + random.integers(10**6, size=rows)
    columns = {
        "genres": joined(["Action", "Film noir", "Sci-Fi"], "|"),
        "viewed": joined([*map(str, range(5000))], ","),
        "topics": joined([f"t{n}" for n in range(50)], " "),
        "review": joined(words, " ", 5),
        "评论": joined(["房间", "很好", "早餐", "太差", "服务", "不错"], "", 6),
        "city": random.choice([f"Town {n}, ST" for n in range(30)], rows),
        "job": random.choice(["Head of the sales team", "Clerk"], rows),
        "seen": seconds.astype("datetime64[s]").astype(str),
        "event_ts": seconds * 1000,
        "bytes": seconds,
        "log_time": 2026010100 + 100 * (seconds % 25) + seconds % 2,
        "embedding": random.normal(size=(rows, 4)).tolist(),
        "ragged": [[0.5] * n for n in random.integers(5, size=rows)],
        "items": [[float(n)] * n for n in random.integers(5, size=rows)],
    }
    path = write(tmp_path / "f", columns | {"y": random.random(rows) < 0.3})
    assert [*crossfuse.init(path, "y", tmp_path / "c.yaml").left_out] == ["ragged"]
    features = make_setup(tmp_path / "c.yaml").config.features
    assert {c: f.separator or f.length or f.kind for c, f in features.items()} == {
        **{"genres": "|", "viewed": ",", "topics": " ", "review": "text", "评论": "text"},
        **{"city": "id", "job": "id", "seen": "time", "event_ts": "time", "bytes": "number"},
        **{"embedding": 4, "items": "ids", "log_time": "number"},
    }


def test_leaks_are_left_out_with_the_reason_and_strong_features_are_not(tmp_path):
    random = np.random.default_rng(0)
    clicked, noise = random.random(3000) < 0.1, random.normal(size=3000)
    columns = {
        "dwell": np.where(clicked, 5 + random.random(3000), random.random(3000)),
        "outcome": np.where(clicked, "opened", random.choice(["seen", "hidden"], 3000)),
        "clicked_at": pa.array(np.arange(3000).astype("datetime64[s]"), mask=~clicked),
        "basket": pa.array(noise, mask=~(clicked & (noise > 0))),
        "strong": 2.5 * clicked + noise,
        "user": random.integers(2500, size=3000).astype(str),
        "spend": 100 + 10 * noise,
        "spend_in_cents": 10_000 + 1000 * noise,
    }
    arguments = write(tmp_path / "f", columns | {"y": clicked}), "y", tmp_path / "c.yaml"
    result = crossfuse.init(*arguments)
    assert [*result.left_out] == ["dwell", "outcome", "clicked_at", "basket"]
    assert (
        "# basket is left out: a likely leak of the label, since it is filled in only"
        in arguments[2].read_text()
    )
    assert "dwell" in crossfuse.init(*arguments, keep=["dwell"], force=True).features
    assert [*crossfuse.init(arguments[0], "spend", tmp_path / "d.yaml").left_out] == [
        "spend_in_cents"
    ]


def test_constants_and_row_ids_beyond_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 2000)
    rows = {"same": [1] * 50_000, "rare": np.arange(50_000) == 49_999, "y": [0, 1] * 25_000}
    rows["request"] = [f"r{n}" for n in range(50_000)]
    result = crossfuse.init(write(tmp_path / "f", rows, row_group_size=500), "y", tmp_path / "c")
    assert ([*result.features], [*result.left_out]) == (["rare"], ["same", "request"])


def test_unnamed_integers_are_ids_when_they_behave_as_ids(tmp_path):
    random = np.random.default_rng(0)
    even = random.integers(3000, size=20_000)
    columns = {
        "even": even,
        "skewed": random.permutation(5000)[random.zipf(1.2, 20_000) % 5000],
        "minutes": random.integers(3000, size=20_000),
        "amount": random.lognormal(8, 1.5, 20_000).round(),
        "height": random.normal(1700, 100, 20_000).round(),
    }
    logit = 2 * random.normal(size=3000)[even] + columns["minutes"] / 1000 - 1.5
    path = write(tmp_path / "f", columns | {"y": random.logistic(size=20_000) < logit})
    kinds = crossfuse.init(path, "y", tmp_path / "c.yaml").features
    assert [column for column, kind in kinds.items() if kind == "id"] == ["even", "skewed"]


def test_table_sizes_allow_for_the_rows_outside_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "SAMPLE_ROWS", 2000)
    monkeypatch.setattr(column_profile, "MAX_VOCABULARY", 40_000)
    random = np.random.default_rng(0)
    rows = {
        "item_id": random.zipf(1.3, 50_000),
        "device_id": random.integers(2**62, size=200_000)[random.integers(200_000, size=50_000)],
        "y": [0, 1] * 25_000,
    }
    crossfuse.init(write(tmp_path / "f", rows, row_group_size=500), "y", tmp_path / "c.yaml")
    item, device = load_config(tmp_path / "c.yaml").features.values()
    assert (item.encoding, device.encoding) == ("vocabulary", "hash")
    assert item.size > len(set(rows["item_id"]))


awkward = st.text(min_size=1).filter(lambda text: text.strip() and "\0" not in text)
awkward |= st.sampled_from(["null", "~", "no", "a: b", "#x", "1.0e3", "a.b", "x\ny: 1", "<<", "-"])


@given(awkward, awkward, awkward)
def test_any_column_name_or_class_survives_the_config(feature, label, positive):
    label, rows = f"{label}{'_' * (label == feature)}", 6
    with tempfile.TemporaryDirectory() as folder:
        table = {feature: ["a", "b"] * 3, label: [positive, *["other class"] * (rows - 1)]}
        path = write(Path(folder, "a #b: 'c'.parquet"), pa.table(table))
        config = load_config(crossfuse.init(path, label, Path(folder, "c.yaml")).config)
    assert list(config.features) == [feature]
    assert (config.data.label, config.data.positive) == (label, positive)
    assert config.data.train == [str(path)]


def test_an_edited_config_is_not_overwritten(tmp_path):
    arguments = write(tmp_path / "f", clicks(100)), "click", tmp_path / "c.yaml"
    crossfuse.init(*arguments)
    crossfuse.init(*arguments)
    (tmp_path / "c.yaml").write_text("edited")
    with pytest.raises(crossfuse.InputError, match="--force"):
        crossfuse.init(*arguments)
    assert (tmp_path / "c.yaml").read_text() == "edited"
    crossfuse.init(*arguments, force=True)
    assert load_config(tmp_path / "c.yaml").data.label == "click"
