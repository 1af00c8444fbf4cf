"""Defaults that grow with the data and the workers."""

from contextlib import chdir

import pytest
from samples import click_config, clicks, write

from crossfuse.jobs.submit import _with_config_in
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.train import loop, scaling
from crossfuse.pipeline.train.prepare import check_data
from crossfuse.pipeline.train.run_record import StoredRun


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return click_config(tmp_path_factory.mktemp("clicks"))


def scaled(config, rows, workers, *overrides, use_gpu=True):
    loaded = load_config(config, overrides)
    batch_size = loaded.train.batch_size or scaling.USUAL_BATCH
    unset = scaling.unset_keys(loaded)
    return scaling.scaled_values(loaded, unset, batch_size, rows, workers, use_gpu)


@pytest.mark.parametrize(
    ("rows", "cards", "batch_size"),
    [(10**6, 8, None), (10**9, 1, 8192), (10**8, 8, 32_768), (4 * 10**9, 64, 262_144)],
)
def test_the_batch_fills_the_cards_as_far_as_the_data_allows(config, rows, cards, batch_size):
    assert scaled(config, rows, cards).get("train.batch_size") == batch_size


def test_a_larger_batch_brings_a_higher_rate_and_a_warm_up(config):
    values, usual = scaled(config, 10**9, 2), load_config(config).train.learning_rate
    assert (values["train.learning_rate"], values["train.warmup_steps"]) == (2 * usual, 200)


def test_what_the_user_has_set_stays(config):
    assert scaled(config, 10**9, 64, "train.batch_size=4096", "data.lanes=16") == {}
    assert "train.learning_rate" not in scaled(config, 10**9, 8, "train.learning_rate=0.001")


def test_cpu_workers_get_only_more_lanes(config):
    assert scaled(config, 10**9, 8, use_gpu=False) == {}
    assert scaled(config, 10**9, 64, use_gpu=False) == {"data.lanes": 128}


def test_a_resume_on_other_workers_keeps_the_first_ones_values(config, monkeypatch):
    monkeypatch.setattr(scaling, "ROWS_PER_ROOT", 1000)
    data = check_data(load_config(config, [f"checkpoint.path={config.parent}/runs"]))
    first = fitted_setup(StoredRun.create(data, uses_mlflow_server=False), data, 16, use_gpu=True)
    assert (first.batch_size, first.config.data.lanes) == (32_768, 32)
    again = fitted_setup(StoredRun.open(str(first.folder.root)), data, 1, use_gpu=False)
    assert (again.batch_size, again.config) == (32_768, first.config)

    stored = StoredRun.open(str(first.folder.root))
    logged = Config.model_validate(stored.record.scaled_config)
    assert logged.train.model_dump() == first.config.train.model_dump()
    assert logged.train.table_l2_rows == 4096
    stored.check_same_model(logged)


def test_a_submitted_config_leaves_open_what_the_user_left_out(config, tmp_path):
    _with_config_in(tmp_path, ["train", str(config), "train.warmup_steps=7", "data.lanes=3"])
    shipped = load_config(tmp_path / "config.yaml")
    assert set(scaling.SCALED_KEYS) - set(scaling.unset_keys(shipped)) == {
        "train.warmup_steps",
        "data.lanes",
    }
    assert (shipped.train.warmup_steps, shipped.data.lanes) == (7, 3)
    assert shipped.model.has_default_norm


@pytest.mark.parametrize("defaults", [1, 2])
def test_a_submitted_config_can_take_a_champion_s_defaults(config, tmp_path, defaults):
    overrides = ["features.site.pretrained=vectors.parquet", "features.age=null"]
    _with_config_in(tmp_path, ["nightly", str(config), *overrides])
    expected = load_config(config, overrides, defaults=defaults).resolved()
    with chdir(tmp_path):
        assert load_config("config.yaml", defaults=defaults).resolved() == expected


def test_the_shuffle_buffer_waits_for_a_bounded_number_of_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SHUFFLE_GROUPS", 4)
    config = click_config(tmp_path)
    write(tmp_path / "tiny", clicks(2000), row_group_size=100)
    paths = [f"data.{split}={tmp_path}/tiny" for split in ("train", "valid")]
    for defaults, rows in {1: 524_288, 2: 400}.items():
        data = check_data(load_config(config, [*paths, f"defaults={defaults}"]))
        assert loop.shuffled_rows(data.config, data.fit().encoders, data.splits["train"]) == rows
