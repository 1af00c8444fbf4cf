"""`crossfuse train` on Ray with every default, and a run that resumes."""

import json
import subprocess
import sys

import pytest
from card import DEVICE, RESULTS, WORKERS, seconds_left
from samples import click_config, make_setup
from training import train

import crossfuse
from crossfuse.pipeline.bench.clicks import write_clicks
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.events import Incident


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    rows = {"train": 1_000_000 if DEVICE == "cuda" else 50_000, "test": 10_000}
    for seed, split in enumerate(rows):
        write_clicks(folder / split, rows[split], seed)
    crossfuse.init(folder / "train", "click", folder / "config.yaml")
    return folder / "config.yaml"


@pytest.mark.parametrize("model", ["dcn", "drim"])
def test_a_whole_job_registers_the_model_that_it_trained(config, model):
    test = config.with_name("test")
    command = [sys.executable, "-m", "crossfuse", "train", "--json", config, f"model.type={model}"]
    command += ["train.epochs=2", f"data.test={test}"]
    command += [f"cluster.device={DEVICE}", f"cluster.workers={WORKERS}"]
    with (RESULTS / f"train-{model}.txt").open("w+") as log:
        printed = subprocess.check_output(command, stderr=log, timeout=seconds_left(), text=True)
        log.write(printed)
        log.seek(0)
        assert "goes on without" not in log.read()
    result = json.loads(printed)
    assert connect().get_run(result["run_id"]).data.params["device"] == DEVICE
    auc = crossfuse.evaluate(result["model_uri"], test).metrics["auc"]
    assert auc == pytest.approx(result["metrics"]["test_auc"], abs=1e-3) and auc > 0.6


def test_a_resumed_run_takes_the_same_paths_to_the_same_model(tmp_path):
    options = ["model.type=drim", "train.precision=auto", "train.epochs=1", "train.batch_size=40"]
    options += ["checkpoint.every_steps=20", "checkpoint.background=false"]
    config = click_config(tmp_path)
    whole, job = train(make_setup(config, *options), WORKERS, DEVICE), make_setup(config, *options)
    train(job, WORKERS, DEVICE, stop_before=30)
    resumed = train(job, WORKERS, DEVICE)
    assert [event for event in whole.events if isinstance(event, Incident)] == []
    assert (resumed.started.step, resumed.started.fast_paths) == (20, whole.started.fast_paths)
    assert resumed.scores == pytest.approx(whole.scores, abs=1e-3)
    assert resumed.stored_scores() == pytest.approx(resumed.scores, abs=1e-5)
