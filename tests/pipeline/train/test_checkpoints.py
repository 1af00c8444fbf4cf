"""Saving and resuming, on real TorchRec and gloo processes."""

import resource
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest
import torch.distributed as dist
from samples import clicks, make_setup, write, write_config
from training import resharded, train

from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.train.checkpoint.run_folder import TakenOverError
from crossfuse.pipeline.train.events import Incident, Progress, Saved, Validated

ROWS = 800
# 20 steps an epoch. Streamed, so that a save has ended before the step at which a test stops.
SHORT = ["train.epochs=2", "train.batch_size=40", "checkpoint.every_steps=7"]
STREAMED = [*SHORT, "checkpoint.background=false"]
DETERMINISTIC = [*STREAMED, "model.dropout=0", "model.batch_norm=false"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Each row has a weight of its own, by which the tests know it."""
    folder = tmp_path_factory.mktemp("clicks")
    rows = clicks(ROWS).append_column("number", pa.array(range(ROWS, 2 * ROWS)))
    write(folder / "train/0", rows, row_group_size=150)
    held_out = write(folder / "valid", clicks(300, 1).append_column("number", pa.array([1] * 300)))
    return write_config(folder, valid=held_out, test=held_out, weight="number")


@pytest.fixture(scope="module")
def undisturbed(config):
    return train(make_setup(config, *DETERMINISTIC))


def checkpoints(setup):
    return sorted(Path(str(setup.folder.checkpoints)).iterdir())


def steps_kept(setup):
    return [int(path.name.split("-")[1]) for path in checkpoints(setup)]


def model_bytes(trained):
    return {path.name: path.read_bytes() for path in trained.export().iterdir()}


def curves(trained):
    history = trained.outcome.history
    return [replace(e, rows_per_second=0) if isinstance(e, Progress) else e for e in history]


MIXED = ["features.site.sharding=data_parallel", "features.tags.sharding=row_wise"]


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (3, ["model.type=drim", "model.norm=batch", *MIXED]),
        (2, ["train.table_optimizer=adam", "train.schedule=cosine"]),
        (1, ["train.table_optimizer=rowwise_adagrad", "train.optimizer=adagrad"]),
    ],
)
def test_a_resumed_run_is_bit_identical_with_dropout_and_either_norm(config, workers, options):
    whole = train(make_setup(config, *SHORT, "checkpoint.background=true", *options), workers)
    setup = make_setup(config, *STREAMED, *options)
    train(setup, workers, stop_before=17)
    assert train(setup, workers, stop_before=21).started.step == 14
    resumed = train(setup, workers)
    assert resumed.started.step == 20
    assert model_bytes(resumed) == model_bytes(whole)
    assert curves(resumed) == curves(whole)
    assert resumed.outcome.rows_trained == 2 * ROWS


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "column_wise"), (3, "row_wise")),
        ((3, "data_parallel"), (1, "table_wise")),
        ((1, "table_wise"), (2, "data_parallel")),
    ],
)
def test_resuming_on_other_workers_and_another_plan(config, undisturbed, before, after):
    setup = make_setup(config, *DETERMINISTIC)
    first = train(resharded(setup, before[1]), before[0], stop_before=31)
    second = train(resharded(setup, after[1]), after[0])
    assert second.started.step == 28
    assert second.scores == pytest.approx(undisturbed.scores, abs=1e-4)
    steps = first.step_weights | second.step_weights
    for epoch in (range(1, 21), range(21, 41)):
        assert sorted(w for step in epoch for w in steps[step]) == [*range(ROWS, 2 * ROWS)]


def test_early_stopping_and_the_best_epoch_survive_a_restart(config):
    options = ["train.batch_size=200", "train.learning_rate=0.03", "model.dropout=0"]
    options += ["checkpoint.every_steps=3", "checkpoint.background=false"]
    whole = train(make_setup(config, *options))
    assert whole.outcome.epochs == whole.outcome.best_epoch + 3
    setup = make_setup(config, *options)
    train(setup, stop_before=whole.outcome.steps)
    assert steps_kept(setup)[1] == 4 * whole.outcome.best_epoch
    assert len(steps_kept(setup)) == 4
    resumed = train(setup)
    assert [event.is_best for event in resumed.events if isinstance(event, Validated)] == [False]
    assert (curves(resumed), model_bytes(resumed)) == (curves(whole), model_bytes(whole))
    assert resumed.outcome.metrics == whole.outcome.metrics


def test_saving_by_the_clock(config):
    setup = make_setup(config, *SHORT[:2], "checkpoint.every_minutes=1e-9", "checkpoint.keep=3")
    saved = [event.step for event in train(setup, 2).events if isinstance(event, Saved)]
    assert saved == [1, 10, 20, 30, 40]
    assert steps_kept(setup) == [20, 30, 40]


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


@pytest.fixture(scope="module")
def stopped(config):
    setup = make_setup(config, *DETERMINISTIC)
    train(setup, 2, stop_before=37)
    assert steps_kept(setup) == [20, 28, 35]
    return setup


@pytest.fixture
def setup(stopped, tmp_path):
    """A copy of the stopped run."""
    copy = shutil.copytree(str(stopped.folder.root), tmp_path / "run")
    root = replace(stopped.folder.root, location=str(copy))
    return replace(stopped, folder=replace(stopped.folder, root=root))


@pytest.mark.parametrize(
    ("place", "file", "damage", "step"),
    [
        (-1, "optimizer-00001-00000.safetensors", flip_a_bit, 28),
        (-1, "towers.safetensors", Path.unlink, 28),
        (-1, "checkpoint.json", flip_a_bit, 28),
        (0, "tables-00001-00000.safetensors", flip_a_bit, 0),
    ],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning(
    setup, undisturbed, place, file, damage, step
):
    """The last case is the best epoch's, on which the later checkpoints depend."""
    damage(checkpoints(setup)[place] / file)
    resumed = train(setup, 2)
    assert isinstance(resumed.events[0], Incident)
    assert file in resumed.events[0].text
    assert resumed.started.step == step
    assert resumed.scores == pytest.approx(undisturbed.scores, abs=1e-4)


def test_damage_to_the_best_epoch_falls_back_to_the_former_best(config):
    options = [*DETERMINISTIC[1:], "train.epochs=3"]
    whole, setup = train(make_setup(config, *options)), make_setup(config, *options)
    train(setup, stop_before=57)
    assert steps_kept(setup) == [20, 40, 49, 56]
    flip_a_bit(checkpoints(setup)[1] / "towers.safetensors")
    resumed = train(setup)
    assert resumed.started.step == 20
    assert model_bytes(resumed) == model_bytes(whole)


def test_half_a_checkpoint_is_passed_over_and_cleared_away(setup):
    half = checkpoints(setup)[-1]
    (half / "checkpoint.json").unlink()
    assert train(setup).events[0].step == 28
    assert not half.exists()


def test_a_checkpoint_of_another_run_is_refused(setup, config):
    other = make_setup(config, *DETERMINISTIC, "train.seed=1")
    shutil.copytree(str(setup.folder.checkpoints), str(other.folder.checkpoints))
    with pytest.raises(InputError, match="other data or another model"):
        train(other, 2)


def test_workers_whose_run_was_taken_over_commit_nothing(setup):
    replace(setup.folder, owner="a later driver").claim()
    before = checkpoints(setup)
    with pytest.raises(TakenOverError):
        train(setup, 2)
    assert checkpoints(setup) == before


def limit_the_second_worker_s_files():
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def test_a_write_that_fails_on_one_worker_leaves_the_last_checkpoint_whole(setup):
    before = checkpoints(setup)
    with pytest.raises(RunError, match=r"00001-.*can't be written: File too large"):
        train(resharded(setup, "row_wise"), 2, set_up=limit_the_second_worker_s_files)
    assert checkpoints(setup) == before
    assert train(setup).events[0].step == 35
