"""The check at start-up, on the one path that a CPU has to check: the fused CIN."""

import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from samples import click_config, make_setup
from training import train

from crossfuse.models.network import Network
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.train.events import Incident
from crossfuse.pipeline.train.fast_paths import check, choice, paths

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")

SHORT = ["model.type=xdeepfm", "model.cin_layers=[8,8,8]", "train.epochs=1", "train.batch_size=80"]
SHORT += ["checkpoint.every_steps=10", "checkpoint.background=false"]
FAULTS = {
    "wrong": "#include <string.h>\n#define memcpy(to, from, bytes) memset(to, 0, bytes)\n",
    "failed": "#include <stdlib.h>\n#define aligned_alloc(...) (abort(), NULL)\n",
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return click_config(tmp_path_factory.mktemp("clicks"))


@pytest.fixture(scope="module")
def plain(config):
    return train(make_setup(config, *SHORT, "speed.fused_cin=false"), 2).scores.tolist()


def as_a_long_job(compiler="gcc", may_check=True):
    """Any speed will do, since a test must not depend on the clock."""
    os.environ["CC"], choice.WORTH_COMPILING_ROWS["cpu"], check.LEAST_SPEEDUP = compiler, 0, 0
    if not may_check:
        choice.check = None


def outcomes(trained):
    return {verdict.path: verdict.outcome for verdict in trained.started.verdicts}


def warnings(trained):
    return [event.text for event in trained.events if isinstance(event, Incident)]


def test_a_path_that_agrees_is_used_then_cached_and_kept_for_a_resume(config, plain):
    whole = train(make_setup(config, *SHORT), 2, set_up=as_a_long_job)
    assert (outcomes(whole), warnings(whole)) == ({"fused_cin": "used"}, [])
    assert whole.scores.tolist() != plain and whole.scores == pytest.approx(plain, abs=1e-4)

    setup = make_setup(config, *SHORT)
    train(setup, 2, stop_before=15, set_up=partial(as_a_long_job, may_check=False))
    shutil.rmtree(config.parent / "runs" / choice.CACHE_FOLDER)
    # As a short job, which would not take the path by itself.
    resumed = train(setup, 2)
    assert (resumed.started.step, resumed.scores.tolist()) == (10, whole.scores.tolist())

    last_try = train(replace(setup, skips_checked_paths=True), 2)
    assert "fused_cin" not in last_try.started.fast_paths


@pytest.mark.parametrize(("fault", "cause"), [("wrong", "differs by"), ("failed", "SIGABRT")])
def test_a_faulty_path_costs_one_warning_and_not_the_job(config, plain, tmp_path, fault, cause):
    (header := tmp_path / "fault.h").write_text(FAULTS[fault])
    setup = make_setup(config, *SHORT, f"checkpoint.path={tmp_path}")
    trained = train(setup, 2, set_up=partial(as_a_long_job, f"gcc -include {header}"))
    (warning,) = warnings(trained)
    assert "without fused_cin" in warning and cause in warning
    assert (outcomes(trained), trained.scores.tolist()) == ({"fused_cin": fault}, plain)


@pytest.mark.parametrize(
    ("set_up", "reason"),
    [(None, "too short"), (partial(as_a_long_job, "no-such-compiler"), "no C compiler")],
)
def test_nothing_is_compiled_for_a_short_job_or_without_a_compiler(config, plain, set_up, reason):
    trained = train(make_setup(config, *SHORT), 2, set_up=set_up)
    (verdict,) = trained.started.verdicts
    assert (verdict.outcome, warnings(trained), trained.scores.tolist()) == ("skipped", [], plain)
    assert reason in verdict.reason


def test_a_path_that_the_user_asks_for_is_taken_unchecked_or_refused(config):
    setup = make_setup(config, *SHORT, "speed.fused_cin=true")
    started = train(setup, stop_before=2, set_up=partial(as_a_long_job, may_check=False)).started
    assert "fused_cin" in started.fast_paths and started.verdicts == []
    with pytest.raises(InputError, match="fused_cin needs a C compiler"):
        train(setup, set_up=partial(as_a_long_job, "no-such-compiler"))


def test_a_cpu_takes_bfloat16_unchecked_if_it_has_it_and_a_gpu_nothing(config):
    auto = load_config(config, ["train.precision=auto"])
    found = [
        paths.settled_paths(auto, torch.device(device), has_bfloat16)
        for device in ("cpu", "cuda")
        for has_bfloat16 in (True, False)
    ]
    assert found == [{"overlap", "bfloat16"}, {"overlap"}, set(), set()]


def test_a_gpu_checks_only_what_is_left_to_auto_and_suits_the_model(config, monkeypatch):
    monkeypatch.setattr(paths, "multiplies_bfloat16", lambda device: True)

    def checked(workers, *options):
        setup = make_setup(config, *options)
        spec = ModelSpec.read(setup.folder.spec)
        network = Network(spec.shape, spec.options)
        return paths.open_paths(setup.config, network, torch.device("cuda"), workers)

    everything = ["cuda_graphs", "overlap", "tf32", "bfloat16", "compile"]
    assert checked(2, "train.precision=auto") == everything
    assert checked(1, "model.norm=batch", "speed.compile=false") == ["cuda_graphs", "overlap"]
    assert checked(2, "model.norm=batch", "speed.overlap=true") == ["compile"]
