"""`compare` and `tune`, on one shared Ray and a real MLflow store."""

import logging
import shlex
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from samples import click_config, make_setup, request_config
from training import train

import crossfuse
from crossfuse.jobs.cli.study_commands import of_compare, of_tune
from crossfuse.jobs.compare import _plan
from crossfuse.models.catalog import CATALOG
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.config.file import load_config, parse_config
from crossfuse.pipeline.metrics.intervals import labelled_rows
from crossfuse.pipeline.studies.settings import default_space, draws, parse_sweeps
from crossfuse.pipeline.studies.statistics import estimates, over_seeds
from crossfuse.pipeline.studies.trial_run import TrialRun
from crossfuse.pipeline.tracking.store import connect
from crossfuse.pipeline.train.events import Validated

SHORT = ["train.epochs=3", "train.batch_size=200", "checkpoint.background=false"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies")
    with pytest.MonkeyPatch.context() as patch, ray_session(2):
        patch.setenv("CROSSFUSE_HOME", str(folder / "home"))
        yield SimpleNamespace(config=click_config(folder), client=connect())


@pytest.fixture(autouse=True)
def own_home(shared):
    """These tests share one."""


def children(client, parent):
    experiment = client.get_run(parent).info.experiment_id
    return client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{parent}'")


def test_an_interrupted_comparison_goes_on_and_equals_plain_runs(shared, monkeypatch, caplog):
    options = {"models": ["lr", "dcn"], "seeds": 2, "sweep": ["model.cross_layers=1,2"]}
    on_event, epochs = TrialRun.on_event, []

    def interrupting(running, event):
        epochs.extend([event] * isinstance(event, Validated))
        if len(epochs) == 11:
            raise KeyboardInterrupt
        on_event(running, event)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrialRun, "on_event", interrupting)
        crossfuse.compare(shared.config, SHORT, **options)
    with caplog.at_level(logging.INFO, "crossfuse"):
        result = crossfuse.compare(shared.config, SHORT, **options)
    assert "of the 6 runs had already ended" in caplog.text

    entries = {entry.name: entry for entry in result.entries}
    assert entries.keys() == {"lr", "dcn cross_layers=1", "dcn cross_layers=2"}
    runs = children(shared.client, result.run_id)
    assert sorted(run.info.run_id for run in runs) == sorted(
        r for e in entries.values() for r in e.run_ids
    )
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert not shared.client.search_registered_models()

    plain = [
        train(make_setup(shared.config, *SHORT, "model.cross_layers=2", f"train.seed={seed}"))
        for seed in (0, 1)
    ]
    auc, best = entries["dcn cross_layers=2"].metrics["auc"], result.entries[0]
    assert auc.value == pytest.approx(
        np.mean([t.outcome.metrics["test_auc"] for t in plain]), abs=1e-4
    )
    assert auc.low < auc.value - 0.01
    gap = entries["lr"].differences["auc"]
    assert gap.value == pytest.approx(
        entries["lr"].metrics["auc"].value - best.metrics["auc"].value
    )
    assert best.differences["logloss"].high == 0
    # A weight for each row of the tables, two for each scaled number, the ramps and a bias.
    rows = sum(shard.rows for shard in plain[0].started.plan)
    assert entries["lr"].parameters == rows + 4 + 32 + 1
    assert Path(result.plot).read_bytes().startswith(b"\x89PNG")
    _, _, *pasted = shlex.split(of_compare(result, str(shared.config), SHORT).rpartition(": ")[2])
    assert load_config(pasted[0], pasted[1:]).model.type == best.model
    assert entries["lr"].ignored_keys == ["model.embedding_dim", "model.hidden_layers"]
    assert crossfuse.compare(shared.config, SHORT, **options) == result


@pytest.mark.parametrize("loss", ["tweedie", "log"])
def test_trees_take_the_config_s_loss_and_learn_the_validation_rows_last(tmp_path, loss):
    config = request_config(tmp_path, 60, label="spend", loss=loss, task="regression")

    def measured(*overrides):
        (trees,) = crossfuse.compare(config, overrides, models="trees", seeds=1).entries
        metrics = connect().get_run(trees.run_ids[0]).data.metrics
        return metrics["valid_rmse"], metrics["test_rmse"]

    plain, squared, refitted = map(
        measured, ["name=a", "data.loss=squared", "data.learn_valid=true"]
    )
    assert plain[0] == refitted[0] != squared[0] == pytest.approx(plain[0], rel=0.2)
    assert plain[1] != refitted[1]


def test_a_comparison_on_two_workers_without_test_rows(shared):
    overrides = [*SHORT, "cluster.workers=2", "data.test=null", "name=two"]
    result = crossfuse.compare(shared.config, overrides, seeds=1)
    entries = {entry.model: entry for entry in result.entries}
    assert len(entries) == len(children(shared.client, result.run_id)) == 2
    trees, (network,) = entries.pop("trees"), entries.values()
    assert trees.metrics["auc"].value > 0.8
    # Only if both scored the same rows in the same order is their difference the surer figure.
    gap = max(entry.differences["logloss"].reach for entry in result.entries)
    assert 0 < gap < 0.8 * trees.metrics["logloss"].reach
    run = shared.client.get_run(network.run_ids[0])
    assert (result.split, run.data.params["workers"]) == ("valid", "2")
    assert network.metrics["auc"].value == run.data.metrics["valid_auc"]


def test_tuning_outlives_a_failure_stops_weak_trials_and_writes_the_best(shared, tmp_path):
    overrides = [
        "name=tuned",
        "train.epochs=7",
        "train.batch_size=200",
        "train.table_learning_rate=1e-3",
    ]
    sweep = ["train.learning_rate=1e30,1e-7,1e-8,1e-9,0.02"]
    result = crossfuse.tune(
        shared.config, overrides, output=tmp_path / "best.yaml", sweep=sweep, parallel=1
    )
    by_rate = {trial.settings.get("train.learning_rate"): trial for trial in result.trials}
    by_rate = {rate and float(rate.strip('"')): trial for rate, trial in by_rate.items()}
    assert len(by_rate) == 6 and "diverged" in by_rate[1e30].reason
    assert "stopped" in {by_rate[rate].status for rate in (1e-7, 1e-8, 1e-9)}
    assert result.best is by_rate[0.02] and result.best.score < by_rate[None].score
    runs = children(shared.client, result.run_id)
    assert {run.info.status for run in runs} == {"FINISHED", "FAILED", "KILLED"}
    assert not any(key.startswith("test_") for run in runs for key in run.data.metrics)

    repeated = train(make_setup(tmp_path / "best.yaml")).outcome.metrics
    assert repeated["valid_logloss"] == pytest.approx(result.best.score, abs=1e-3)
    assert "test_auc" in repeated and "as it stands" in of_tune(result)

    weak = next(rate for rate in (1e-7, 1e-8, 1e-9) if by_rate[rate].status == "stopped")
    held = [*overrides, f"train.learning_rate={weak}"]
    assert crossfuse.tune(shared.config, held, output=tmp_path / "weak.yaml", trials=1).best.score

    sweep = ["train.learning_rate=1e-7,1e-8,0.5"]
    kept = crossfuse.tune(
        shared.config, overrides, output=tmp_path / "best.yaml", sweep=sweep, minutes=1e-9
    )
    assert (kept.best.settings, len(kept.trials)) == ({}, 3)
    assert load_config(kept.config).resolved() == load_config(shared.config, overrides).resolved()
    with Path(kept.config).open("a") as edited:
        edited.write("# mine")
    with pytest.raises(crossfuse.InputError, match="is not as `tune` wrote it"):
        crossfuse.tune(shared.config, overrides, output=kept.config)


@pytest.mark.parametrize("model", CATALOG)
def test_every_draw_from_a_default_space_is_a_config(model):
    tree = {"name": "x", "data": {"train": "t", "label": "y"}, "model": {"type": model}}
    space = default_space(parse_config(tree, [], ""))
    configs = [parse_config(tree, s.overrides, "") for s in islice(draws(space, 0), 10)]
    assert len({config.train.learning_rate for config in configs}) == 5


def test_a_sweep_s_spellings():
    assert parse_sweeps(["a=1,2", "b=[1,2]", "c=[1],[1,1]", "d=[[1],[1,1]]"]) == {
        **dict.fromkeys("ab", ["1", "2"]),  # noqa: RUF024
        **dict.fromkeys("cd", [["1"], ["1", "1"]]),  # noqa: RUF024
    }


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("compare", {"models": ["dnc"]}, "Did you mean"),
        (
            "compare",
            {"models": ["lr", "dnn"], "sweep": ["model.cross_layers=1,2"]},
            "no effect on lr, dnn",
        ),
        ("compare", {"sweep": ["model.dropuot=0,0.1"]}, "Did you mean 'model.dropout'"),
        ("compare", {"sweep": ["data.valid=a,b"]}, "can't be swept"),
        ("compare", {"sweep": ["train.epochs"]}, "KEY=A,B"),
        ("compare", {"models": ["dcn", "lstm"]}, "reads text"),
        ("compare", {"seeds": 10**9}, "the limit is"),
        ("tune", {"trials": 0}, "--trials"),
        ("tune", {"sweep": ["model.dropout=0.5,2"]}, "below 1"),
        ("tune", {"output": __file__}, "wrote it"),
    ],
)
def test_a_bad_study_is_refused_before_any_run(shared, command, options, message):
    with pytest.raises(crossfuse.InputError, match=message):
        getattr(crossfuse, command)(shared.config, ["name=refused"], **options)
    assert shared.client.get_experiment_by_name("refused") is None


@pytest.mark.parametrize("metric", ["logloss", "auc", "f1"])
def test_the_interval_of_a_difference_between_equal_models_covers_zero(metric):
    covered = 0
    for trial in range(200):
        random = np.random.default_rng(trial)
        truth = 2 * random.normal(size=600)
        rows = labelled_rows(False, random.logistic(size=600) < truth, np.ones(600))
        first, second = (
            over_seeds(
                {
                    seed: estimates(rows, truth + own + random.normal(0, 0.2, 600), 0)[metric]
                    for seed in range(5)
                }
            )
            for own in random.normal(0, 0.7, (2, 600))
        )
        gap = (first - second).interval()
        covered += gap.low < 0 < gap.high
    assert 182 <= covered < 200


def test_a_speed_key_gets_runs_of_its_own_and_a_typo_restarts_nothing(shared):
    study, groups = _plan(shared.config, [], ["dcn"], 1, ["speed.compile=false,true"], False)
    assert len({group.trials[0].folder for group in groups}) == 2
    study.folder.write("kept", b"")
    with pytest.raises(crossfuse.InputError, match="drim"):
        crossfuse.compare(shared.config, models=["dcn", "drmi"], restart=True)
    assert "kept" in study.folder.names()
    with pytest.raises(crossfuse.InputError, match="can't be swept"):
        parse_sweeps(["checkpoint.every_steps=5,6"])
