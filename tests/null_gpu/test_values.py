"""Training on the stand-in, where each operator's CPU twin fills in its result."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import replays
from samples import FEATURES, click_config, make_setup
from training import resharded, train

import crossfuse
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system.versions import installed_versions
from crossfuse.pipeline.train.events import Incident
from crossfuse.pipeline.train.fast_paths import check

RETAIL = Path(__file__).parents[3] / "shared/data/retail/buy_again.py"
WITH_A_LIST = FEATURES | {"user_id": {"kind": "id", "encoding": "hash", "size": 9000}}
SINGLE_IDS = {column: kind for column, kind in WITH_A_LIST.items() if column != "tags"}
# Nine steps. The last has one row, and the rates change at each.
SHORT = ["train.epochs=1", "train.batch_size=40", "train.schedule=cosine", "model.dropout=0"]
SHORT += ["checkpoint.every_steps=4", "checkpoint.background=false", "train.precision=float32"]
FAST = ["speed.cuda_graphs=true", "speed.overlap=true", "speed.triton=false"]
on_cards = partial(train, device="cuda", set_up=replays.switch_on)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return click_config(tmp_path_factory.mktemp("clicks"), 321, SINGLE_IDS)


@pytest.fixture(scope="module")
def on_cpu(config):
    return pytest.approx(train(make_setup(config, *SHORT)).scores, abs=1e-5)


def test_the_wheel_s_kernels_are_found_and_suit_the_card():
    stack = installed_versions()
    assert set(map(str, stack.fbgemm_targets)) == {"sm_80", "sm_90a", "sm_100a"}
    assert stack.cards == (("Null H100", 90),) * 2 and crossfuse.doctor().problems == []


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_graphs_and_every_sharding_give_the_cpu_s_scores(config, on_cpu, sharding):
    trained = on_cards(resharded(make_setup(config, *SHORT, *FAST), sharding), 2)
    assert trained.scores == on_cpu and trained.stored_scores() == on_cpu


@pytest.mark.parametrize("options", [[], ["features.user_id.gpu_cache=0.01"]])
def test_one_card_gives_the_cpu_s_scores(config, on_cpu, options):
    assert on_cards(make_setup(config, *SHORT, *FAST, *options)).scores == on_cpu


@pytest.mark.parametrize("cards", [1, 2])
def test_adam_on_the_tables_resumes_exactly_after_an_evaluation(config, cards):
    options = [*SHORT, *FAST, "train.epochs=2", "train.table_optimizer=adam"]
    whole, setup = on_cards(make_setup(config, *options), cards), make_setup(config, *options)
    on_cards(setup, cards, stop_before=14)
    resumed = on_cards(setup, cards)
    assert (resumed.started.step, resumed.scores.tolist()) == (12, whole.scores.tolist())


def without_a_compiler(folder):
    os.environ.update(CC="no-such-compiler", TRITON_CACHE_DIR=str(folder))
    replays.switch_on()


def test_drim_with_a_list_trains_without_a_compiler(tmp_path):
    config, options = click_config(tmp_path, 321, WITH_A_LIST), [*SHORT, "model.type=drim"]
    setup = make_setup(config, *options, *FAST[:2])
    trained = on_cards(setup, 2, set_up=partial(without_a_compiler, tmp_path))
    assert trained.scores == pytest.approx(train(make_setup(config, *options)).scores, abs=1e-4)


@pytest.mark.parametrize("cards", [1, 2])
def test_a_table_too_wide_for_one_kernel_is_split_by_columns_or_refused(tmp_path, cards):
    config, options = (
        click_config(tmp_path, 81, {"site": "id"}),
        [*SHORT, "model.embedding_dim=4200"],
    )
    trained = on_cards(make_setup(config, *options, *FAST), cards)
    assert max(shard.width for shard in trained.started.plan) <= 2048
    assert trained.scores == pytest.approx(train(make_setup(config, *options)).scores, abs=1e-4)
    with pytest.raises(InputError, match="'site' is 4,204 wide"):
        on_cards(make_setup(config, *options, *FAST, "cluster.sharding=row_wise"), cards)


def checking_with(folder):
    """The check's process runs the folder's sitecustomize.py. Any speed will do."""
    sys.path.insert(0, str(folder))
    check.LEAST_SPEEDUP = 0
    replays.switch_on()


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("replays.switch_on()", "used"),
        ("emulate.switch_on()", "wrong"),
        ("emulate.switch_on(); torch.cuda.CUDAGraph = os.abort", "failed"),
    ],
)
def test_the_check_keeps_graphs_only_if_they_replay_rightly(config, tmp_path, code, outcome):
    (tmp_path / "sitecustomize.py").write_text(f"import emulate, os, replays, torch; {code}")
    options = ["model.type=drim", "train.epochs=1", "train.batch_size=40", "train.precision=auto"]
    # The emulation of values can't draw a dropout mask in the driver's own capture.
    options += ["model.dropout=0"] * (outcome == "wrong")
    setup = make_setup(config, *options, f"checkpoint.path={tmp_path}")
    trained = on_cards(setup, 2, set_up=partial(checking_with, tmp_path))
    expected = dict.fromkeys(["overlap", "tf32", "bfloat16"], "used") | {"cuda_graphs": outcome}
    expected |= dict.fromkeys(["triton", "compile"], "skipped")
    assert {verdict.path: verdict.outcome for verdict in trained.started.verdicts} == expected
    assert sum(isinstance(event, Incident) for event in trained.events) == (outcome != "used")
    assert trained.outcome.rows_trained == 321


@pytest.mark.skipif(not RETAIL.exists(), reason="needs the Online Retail data")
def test_real_rows_score_as_on_a_cpu(tmp_path):
    subprocess.run([sys.executable, RETAIL, tmp_path / "days"], check=True)
    days = tmp_path / "days/date=2011-06-0[1-3]"
    crossfuse.init(f"{days}/*", "bought", tmp_path / "config.yaml", ignore=["order", "spend"])
    options = [*SHORT, "train.batch_size=1024", f"data.test={tmp_path}/days/date=2011-06-05"]
    cpu = train(make_setup(tmp_path / "config.yaml", *options), 2)
    cards = on_cards(make_setup(tmp_path / "config.yaml", *options, *FAST), 2)
    assert cpu.outcome.metrics["test_auc"] > 0.55
    assert cards.scores == pytest.approx(cpu.scores, abs=1e-4)
