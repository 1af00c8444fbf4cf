import numpy as np
import pyarrow as pa
import pytest
from nights import with_column
from samples import requests, write

import crossfuse
from crossfuse.pipeline.config.file import load_config

IGNORED = ["bought", "spend"]


def configured(folder, table, **options):
    crossfuse.init(
        write(folder / "log", table), "click", folder / "c.yaml", ignore=IGNORED, **options
    )
    return load_config(folder / "c.yaml")


@pytest.mark.parametrize("names", [{}, {"request_id": "r", "time": "seen_at", "visits": "v"}])
def test_the_time_the_group_and_the_history_are_found(tmp_path, names):
    config = configured(tmp_path, requests(400).rename_columns(names))
    group, time, visits = (names.get(name, name) for name in ("request_id", "time", "visits"))
    assert (config.data.time, config.data.group, config.gate.group) == (time, group, group)
    assert (config.features[visits].table, config.features[visits].target) == ("item", "item")
    assert {"user", time} <= config.features.keys()
    sequence = load_config(tmp_path / "c.yaml", [f"features.{visits}.kind=sequence"])
    assert sequence.has_sequences


@pytest.mark.parametrize(("days", "half_life"), [(60, None), (200, 90), (2000, 490)])
def test_a_long_log_s_old_rows_weigh_less(tmp_path, days, half_life):
    table = requests(400)
    seconds = np.linspace(0, days * 86_400, len(table)).astype("timedelta64[s]")
    config = configured(tmp_path, with_column(table, "time", np.datetime64("2020") + seconds))
    assert config.data.half_life_days == half_life


def test_a_table_that_is_no_log_is_left_alone(tmp_path):
    random, table = np.random.default_rng(0), requests(400).drop_columns("request_id")
    table = table.take(random.permutation(len(table))).rename_columns({"time": "signed_up_at"})
    # Sorted by its user, and with small integers that overlap by chance.
    table = with_column(table, "user", np.arange(len(table)).repeat(4)[: len(table)].astype(str))
    table = with_column(table, "item", random.integers(100, size=len(table)))
    table = with_column(
        table, "visits", pa.array(random.integers(100, size=(len(table), 3)).tolist())
    )
    config = configured(tmp_path, table.rename_columns({"item": "item_id"}))
    assert (config.data.time, config.data.group, config.features["visits"].table) == (None,) * 3


def test_the_user_has_the_last_word(tmp_path):
    assert configured(tmp_path, requests(400), keep=["request_id"]).data.group is None
    config = configured(tmp_path, requests(400), group="user", force=True)
    assert config.data.group == "user" and "user" not in config.features


def test_scattered_integers_that_may_be_ids_are_encoded_both_ways(tmp_path):
    random = np.random.default_rng(0)
    codes, popularity = random.choice(300_000, 800, replace=False), 1 / np.arange(1, 801)
    at = random.choice(800, 3200, p=popularity / popularity.sum())
    table = requests(400).append_column("c", [codes[at]])
    table = table.append_column("n", [random.lognormal(8, 1, 3200).astype(int)])
    features = configured(tmp_path, table).features
    assert [(features[c].encoding, features[c].min_count) for c in "cn"] == [
        ("piecewise", 2),
        ("piecewise", 20),
    ]
