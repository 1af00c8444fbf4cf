"""Each of these exits with 2 and one message, before Ray starts and before a run is created."""

import logging
import signal
import sys

import pyarrow as pa
import pytest
import torch
from samples import clicks, write, write_config

from crossfuse.jobs import cli

ROWS = clicks(200)
ADAM_ON_CPUS = "cluster.device=cpu train.table_optimizer=adam"


def changed(column, values):
    return ROWS.set_column(ROWS.column_names.index(column), column, pa.array(values))


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    write(tmp_path / "train/a.parquet", ROWS)
    write_config(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray would have started"))
    # `main` configures the whole process.
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for setting in ("handlers", "propagate", "level"):
        logger = logging.getLogger("crossfuse")
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def refused(command, *words):
        monkeypatch.setattr(sys, "argv", ["crossfuse", *command.split(), "--json"])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        assert (stop.value.code, out, err.count("\n")) == (2, "", 1), err
        assert [word for word in words if word not in err] == [], err
        assert not (tmp_path / "home").exists()

    return refused


COMMANDS = ["train config.yaml", "init train --label click -o new.yaml"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("second_file", "words"),
    [
        (ROWS.drop_columns("site"), ["'site'", "Add it"]),
        (ROWS.drop_columns("click"), ["'click'"]),
        (ROWS.append_column("site", ROWS["site"]), ["2 columns called 'site'"]),
        (changed("price", ["cheap"] * 200), ["'price'", "a.parquet", "one type"]),
        (changed("site", [["a"]] * 200), ["'site'", "a.parquet", "one type"]),
        (changed("click", [0, None] * 100), ["'click'", "null", "remove those rows"]),
        (changed("click", [None] * 200), ["'click'", "null"]),
        (changed("click", [0, float("nan")] * 100), ["'click'", "null"]),
        (changed("click", [0, 2] * 100), ["'click'", "more than two values", "'2'"]),
        (changed("click", [0, 0.5] * 100), ["'click'", "two classes"]),
    ],
)
def test_a_bad_file_among_good_ones(refused, tmp_path, command, second_file, words):
    write(tmp_path / "train/b.parquet", second_file)
    refused(command, "train/b.parquet", *words)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kept", [slice(0), slice(-100), slice(100, None)])
def test_a_truncated_file(refused, tmp_path, command, kept):
    whole = (tmp_path / "train/a.parquet").read_bytes()
    (tmp_path / "train/b.parquet").write_bytes(whole[kept])
    refused(command, "train/b.parquet", "truncated", "Write it again")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("rows", "words"), [(ROWS[:0], ["no rows"]), (changed("click", [0] * 200), ["two classes"])]
)
def test_nothing_to_learn_from(refused, tmp_path, command, rows, words):
    write(tmp_path / "train/a.parquet", rows)
    refused(command, "train", *words)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train nowhere.yaml", ["nowhere.yaml", "crossfuse init"]),
        ("train train/a.parquet", ["a.parquet", "not a YAML config"]),
        ("train config.yaml data.test=nowhere", ["nowhere", "no such file"]),
        ("train config.yaml data.train=train/*.csv", ["*.csv", "no such file"]),
        ("train config.yaml data.label=Click", ["a.parquet", "Did you mean 'click'?"]),
        ("train config.yaml data.positive=7", ["never '7'", "data.positive"]),
        ("train config.yaml data.weight=age", ["a.parquet", "'age' holds null"]),
        ("train config.yaml data.valid_share=0.00001", ["too few rows", "data.valid"]),
        ("train config.yaml features.site=number", ["a.parquet", "'site'", "needs numbers"]),
        ("train config.yaml train.epoch=1", ["Did you mean 'train.epochs'?"]),
        ("init train --label click --ignore Site -o c", ["Did you mean 'site'?"]),
        ("init train --label click -o train/a.parquet --force", ["one of the input files"]),
        ("init train --label click -o train", ["can't be written"]),
        ("init train --label click --weight age -o c", ["a.parquet", "'age' holds null"]),
        ("train", ["Give a CONFIG", "--resume"]),
        ("train --resume 0123", ["0123 can't be found", "holds no runs"]),
        ("train --resume train/", ["holds no run to resume"]),
        ("train config.yaml cluster.device=cpu features.site.gpu_cache=0.1", ["needs GPU"]),
        (f"train config.yaml {ADAM_ON_CPUS} cluster.sharding=row_wise", ["with Adam on CPUs"]),
        ("plan config.yaml --hosts 2", ["--host-gb"]),
        ("plan config.yaml cluster.workers=3 --hosts 2 --host-gb 8", ["divided evenly"]),
        ("predict models:/clicks/1 train -o scores.csv", ["written as Parquet"]),
        ("evaluate nowhere train", ["nowhere", "not a crossfuse model"]),
        ("predict models:/clicks/1 train -o out", ["holds no runs"]),
        ("predict models:/clicks/1 train -o train/a.parquet", ["one of the input files"]),
    ],
)
def test_bad_usage(refused, command, words):
    refused(command, *words)


def test_good_input_would_start_ray(refused):
    """So the fixture would notice a refusal that came too late."""
    with pytest.raises(pytest.fail.Exception, match="Ray would have started"):
        refused("train config.yaml")


def test_a_class_that_only_the_test_rows_have(refused, tmp_path):
    write(tmp_path / "test.parquet", changed("click", [-1, 1] * 100))
    refused("train config.yaml data.test=test.parquet", "test.parquet", "'click' holds '-1'")


def test_more_gpus_than_the_machine_has(refused):
    workers = torch.cuda.device_count() + 1
    refused(
        f"train config.yaml cluster.device=cuda cluster.workers={workers}", "cluster.device=cpu"
    )
