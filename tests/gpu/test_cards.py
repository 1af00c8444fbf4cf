"""NCCL, caching and resuming, with a worker on every visible card."""

import pytest
from card import WORKERS as CARDS
from card import needs_a_card
from samples import FEATURES, click_config, make_setup
from training import resharded, train

pytestmark = needs_a_card

# 50 steps. A GPU adds in another order than a CPU, and not always in the same one.
DETERMINISTIC = ["train.epochs=1", "train.batch_size=40", "model.dropout=0"]
DETERMINISTIC += ["checkpoint.every_steps=20", "checkpoint.background=false"]
DETERMINISTIC += ["speed.cuda_graphs=false", "speed.overlap=false"]
TOLERANCE = 1e-4
CACHED = "features.user_id.gpu_cache=0.01"


@pytest.fixture(scope="module", params=["single ids", "a list"])
def config(tmp_path_factory, request):
    features = FEATURES | {"user_id": {"kind": "id", "encoding": "hash", "size": 100_000}}
    if request.param == "single ids":
        del features["tags"]
    return click_config(tmp_path_factory.mktemp("clicks"), features=features)


@pytest.fixture(scope="module")
def on_cpu(config):
    return pytest.approx(train(make_setup(config, *DETERMINISTIC)).scores, abs=TOLERANCE)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_every_sharding_over_nccl_gives_the_cpu_s_predictions(config, on_cpu, sharding):
    trained = train(resharded(make_setup(config, *DETERMINISTIC), sharding), CARDS, "cuda")
    assert (trained.started.device, trained.started.workers) == ("cuda", CARDS)
    assert trained.scores == on_cpu
    assert trained.stored_scores() == on_cpu


def test_a_table_cached_from_host_memory_trains_and_exports_the_same(config, on_cpu):
    trained = train(make_setup(config, *DETERMINISTIC, CACHED), CARDS, "cuda")
    kernels = {shard.kernel for shard in trained.started.plan if shard.column == "user_id"}
    assert kernels == {"fused_uvm_caching"}
    assert trained.scores == on_cpu
    assert trained.stored_scores() == on_cpu


@pytest.mark.parametrize(
    "options",
    [[], [CACHED], ["train.table_optimizer=adam"], ["train.table_optimizer=rowwise_adagrad"]],
)
def test_resuming(config, options):
    whole = train(make_setup(config, *DETERMINISTIC, *options), CARDS, "cuda")
    setup = make_setup(config, *DETERMINISTIC, *options)
    train(setup, CARDS, "cuda", stop_before=30)
    resumed = train(setup, CARDS, "cuda")
    assert resumed.started.step == 20
    assert resumed.scores == pytest.approx(whole.scores, abs=TOLERANCE)


def test_a_checkpoint_moves_from_the_cards_to_a_cpu(config, on_cpu):
    setup = make_setup(config, *DETERMINISTIC)
    train(setup, CARDS, "cuda", stop_before=30)
    resumed = train(setup)
    assert (resumed.started.step, resumed.scores) == (20, on_cpu)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (["speed.overlap=true", "speed.cuda_graphs=true"], TOLERANCE),
        (["train.precision=tf32"], 0.01),
        (["speed.triton=true"], TOLERANCE),
        (["speed.compile=true"], TOLERANCE),
        (["speed.compile=true", "speed.cuda_graphs=true", "speed.triton=true"], TOLERANCE),
        (["speed.collectives=bfloat16"], 0.03),
        (["train.precision=bfloat16", "speed.triton=true"], 0.03),
    ],
)
def test_each_option_for_speed_trains_the_same_model(config, options, tolerance):
    xdeepfm = [*DETERMINISTIC, "model.type=xdeepfm"]
    plain, fast = (train(make_setup(config, *xdeepfm, *o), CARDS, "cuda") for o in ([], options))
    assert fast.scores == pytest.approx(plain.scores, abs=tolerance)
    assert fast.stored_scores() == pytest.approx(fast.scores, abs=1e-5)
