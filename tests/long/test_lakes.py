"""A run goes on while its data moves: a lake table that changes, or a file that is repaired."""

import numpy as np
import pytest
from deltalake import DeltaTable, write_deltalake
from lakes import iceberg_catalog
from samples import clicks, write, write_config
from training import train

import crossfuse
from crossfuse.pipeline import driver
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.tracking.store import connect

OPTIONS = ["train.epochs=1", "train.batch_size=50", "checkpoint.every_steps=5"]
OPTIONS += ["checkpoint.background=false"]


def numbered(start, stop):
    """Each row's weight shows where it was trained."""
    return clicks(stop - start, start).append_column("n", [np.arange(start, stop) + 1.0])


@pytest.fixture
def runs(monkeypatch):
    """Trains on plain processes, up to the step in `stops` if there is one."""

    class Runs(list):
        stops = ()

    found = Runs()

    def on_plain_processes(data, stored, run):
        stop, found.stops = next(iter(found.stops), None), found.stops[1:]
        found.append(train(driver.fitted_setup(stored, data), stop_before=stop))
        if stop:
            raise RunError("Killed.")
        for event in found[-1].events:
            driver._record(stored, event)

    monkeypatch.setattr(driver, "_train_on_ray", on_plain_processes)
    return found


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_run_trains_its_version_s_rows_however_the_table_moves_on(tmp_path, runs, caplog, kind):
    if kind == "delta":
        root = tmp_path / "table"
        append, delete = (
            lambda rows: write_deltalake(root, rows, mode="append"),
            lambda where: DeltaTable(root).delete(where),
        )
    else:
        table = iceberg_catalog(tmp_path).create_table("ads.clicks", numbered(0, 50).schema)
        root, append, delete = tmp_path / "ads/clicks", table.append, table.delete
    append(numbered(0, 600)), append(numbered(600, 1200)), delete("n <= 100")
    valid = write(tmp_path / "valid", numbered(0, 300))
    config = write_config(tmp_path, train=root, valid=valid, weight="n", filter="n <= 1100")
    whole = crossfuse.train(config, OPTIONS)
    trained = sorted(weight for step in runs[0].step_weights.values() for weight in step)
    assert trained == [*range(101, 1101)]

    runs.stops = (13,)
    with pytest.raises(RunError, match="Killed"):
        crossfuse.train(config, OPTIONS)
    delete("n <= 700"), append(numbered(0, 200))
    crossfuse.train(config, OPTIONS)
    assert f"--resume {runs[1].setup.folder.root}" in caplog.text
    resumed = crossfuse.train(config, OPTIONS, resume=str(runs[1].setup.folder.root))
    assert (runs[3].started.step, resumed.metrics) == (10, whole.metrics)
    assert runs[3].scores.tolist() == runs[0].scores.tolist() != runs[2].scores.tolist()
    logged = connect().get_run(resumed.run_id).data.params["data.train"]
    assert ("@v2" if kind == "delta" else "/00003-") in logged


@pytest.mark.parametrize("remedy", ["repair", "allowance"])
def test_a_run_that_one_bad_value_stopped_goes_on(tmp_path, runs, remedy):
    rows, options = numbered(0, 2000), [*OPTIONS, "data.fit_rows=500", "data.lanes=1"]
    options += ["data.shuffle_rows=0"]

    def write_with(user, **layout):
        users = rows["user_id"].to_numpy().copy()
        users[-1] = user
        write(tmp_path / "train/part", rows.set_column(1, "user_id", [users]), **layout)

    config = write_config(tmp_path, valid=write(tmp_path / "valid", numbered(0, 300)), weight="n")
    write_with(np.nan, row_group_size=500)
    crossfuse.train(config, options)
    write_with(0.5, row_group_size=500)
    runs.stops = (8,)
    with pytest.raises(RunError, match="Killed"):
        crossfuse.train(config, options)
    folder = str(runs.pop().setup.folder.root)
    with pytest.raises(InputError, match=r"'user_id' holds 0\.5"):
        crossfuse.train(resume=folder)
    if remedy == "repair":
        write(tmp_path / "train/part", rows[:-1])
        with pytest.raises(InputError, match="A repair must keep"):
            crossfuse.train(resume=folder)
        write_with(np.nan, row_group_size=777)
    crossfuse.train(None, ["data.max_unusable=1"] * (remedy == "allowance"), resume=folder)
    assert runs[1].started.step >= 20
    assert runs[1].scores.tolist() == runs[0].scores.tolist()
