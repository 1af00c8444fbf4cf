"""No option for speed changes what is learnt, beyond its rounding."""

import gzip
import json
import time
import traceback

import numpy as np
import pytest
import torch
from process_group import on_ranks
from samples import catalog_config, click_config, clicks, make_setup, write
from torch.overrides import TorchFunctionMode
from training import train

from crossfuse.models.catalog import CATALOG
from crossfuse.models.cin import CIN
from crossfuse.models.kernels import pairs, quartic
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.loader.reader import Reader
from crossfuse.pipeline.data.sources import parquet_file
from crossfuse.pipeline.errors import InputError, RunError
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.system.hardware import share_cores
from crossfuse.pipeline.tables.description import check_device_options
from crossfuse.pipeline.train.checkpoint.files import Checkpoint
from crossfuse.pipeline.train.dense_step import DenseStep
from crossfuse.pipeline.train.events import TIME_USES, Incident, Traced
from crossfuse.pipeline.train.fast_paths import paths
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.loop import training_reader

SHORT = ["train.epochs=1", "train.batch_size=80", "model.dropout=0"]
MIXED = ["features.site.sharding=data_parallel", "features.tags.sharding=row_wise"]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return click_config(tmp_path_factory.mktemp("clicks"))


@pytest.fixture(scope="module")
def plain(config):
    return train(make_setup(config, *SHORT, *MIXED, "speed.overlap=false"), 2)


def test_overlap_a_cache_and_a_trace_change_no_bit(config, plain, tmp_path):
    options = ["speed.overlap=true", f"speed.cache={tmp_path}", "speed.profile=true"]
    trained = train(make_setup(config, *SHORT, *MIXED, *options), 2)
    assert trained.scores.tolist() == plain.scores.tolist()
    (traced,) = (event for event in trained.events if isinstance(event, Traced))
    names = [event["name"] for event in json.loads(gzip.decompress(traced.trace))["traceEvents"]]
    assert names.count("aten::_fused_adam_") == 5


class Clock:
    """Moves only when it is told to."""

    now = 0.0

    def taking(self, seconds, function):
        def slowed(*arguments, **keywords):
            self.now += seconds
            return function(*arguments, **keywords)

        return slowed


def with_known_times():
    clock, batches = Clock(), Reader.batches
    time.perf_counter = lambda: clock.now
    Reader.batches = lambda *given: map(clock.taking(1, lambda batch: batch), batches(*given))
    DenseStep.update = clock.taking(10, DenseStep.update)
    torch.distributed.all_to_all_single = clock.taking(100, torch.distributed.all_to_all_single)
    Checkpoint.commit = clock.taking(1000, Checkpoint.commit)


def test_each_second_is_counted_under_its_own_use(tmp_path):
    config = click_config(tmp_path, 400, {"site": "id", "price": "number"})
    options = ["cluster.sharding=table_wise", "checkpoint.background=false"]
    outcome = train(make_setup(config, *SHORT, *options), 2, set_up=with_known_times).outcome
    # Five steps wait for two of their three all-to-alls, and the first only starts. Each of the
    # two evaluations reads one batch, and sends its ids and its rows.
    seconds = {use: getattr(outcome, use) for use in TIME_USES}
    assert [*seconds.values()] == [5, 5 * (10 + 100), 5 * 200, 2 * 201, 1000]
    assert outcome.rows_per_second == 400 / (5 * 311)


def test_bfloat16_collectives_round_and_no_more(config, plain):
    trained = train(make_setup(config, *SHORT, *MIXED, "speed.collectives=bfloat16"), 2)
    assert 1e-6 < np.abs(trained.scores - plain.scores).mean() < 0.003
    assert trained.stored_scores() == pytest.approx(trained.scores, abs=1e-5)


def no_bfloat16_on_the_second():
    paths.multiplies_bfloat16 = lambda device: torch.distributed.get_rank() == 0


def test_bfloat16_resumes_exactly_and_scores_in_float32(config):
    options = [*SHORT[:2], "model.type=drim", "checkpoint.every_steps=10"]
    options += ["checkpoint.background=false"]
    exact = train(
        make_setup(config, *options, "train.precision=auto"), 2, set_up=no_bfloat16_on_the_second
    )
    options.append("train.precision=bfloat16")
    whole, setup = train(make_setup(config, *options), 2), make_setup(config, *options)
    train(setup, 2, stop_before=15)
    resumed = train(setup, 2, set_up=no_bfloat16_on_the_second)
    assert (exact.started.precision, resumed.started.precision) == ("float32", "bfloat16")
    assert any("float32 is far faster" in e.text for e in resumed.events if isinstance(e, Incident))
    assert (resumed.started.step, resumed.scores.tolist()) == (10, whole.scores.tolist())
    assert whole.stored_scores() == pytest.approx(whole.scores, abs=1e-5)
    assert np.abs(whole.scores - exact.scores).mean() > 1e-6
    assert np.corrcoef(whole.scores, exact.scores)[0, 1] > 0.97


@pytest.mark.parametrize("depth", [2, 3, 4])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_the_cin_in_bfloat16_is_close_over_many_tiles(depth, is_expanded, monkeypatch):
    monkeypatch.setattr(pairs, "CPU_TILE_BYTES", 1)
    monkeypatch.setattr(quartic, "is_expansion_cheaper", lambda *_: is_expanded)
    torch.manual_seed(0)
    tower, x = CIN(6, [7] * depth), (0.3 + torch.rand(1001, 6, 7)).requires_grad_()
    rounded, plain = (
        [logits, *torch.autograd.grad(logits.sum(), [x, *tower.parameters()])]
        for logits in (torch.autocast("cpu", torch.bfloat16)(tower)(x), tower.reference(x))
    )
    errors = [(a - b).norm() / b.norm() for a, b in zip(rounded, plain, strict=True)]
    assert 1e-4 < max(errors) < 0.02


class HostReads(TorchFunctionMode):
    """Notes where our own code takes a value from a tensor, which would make a GPU's host wait."""

    WAITING = ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__")

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        caller = traceback.extract_stack(limit=2)[0]
        if function.__name__ in self.WAITING and "site-packages" not in caller.filename:
            self.places.append(f"{caller.filename}:{caller.lineno}")
        return function(*arguments, **keywords or {})


def host_reads(setups):
    places = []
    for setup in setups:
        spec = ModelSpec.read(setup.folder.spec)
        learner = Learner(setup, spec, torch.device("cpu"))
        learner.tables.initialise()
        moved = next(learner.input_pipeline(training_reader(setup, spec.encoders).batches()))
        with HostReads() as reads:
            learner.step(moved, 1, 1.0)[0].item()
        places.append(reads.places)
    return places


def test_a_step_takes_no_value_back_to_the_host(tmp_path):
    setups = [make_setup(catalog_config(tmp_path / model, model)) for model in CATALOG]
    for places in on_ranks(2, host_reads, setups)[0]:
        assert [place.partition(":")[0] for place in places] == [__file__]


def read_all(setup):
    reader = training_reader(setup, ModelSpec.read(setup.folder.spec).encoders)
    return [(b.ids.tolist(), b.numbers.tolist(), b.labels.tolist()) for b in reader.batches()]


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)


def test_a_cache_serves_later_runs_until_anything_changes(tmp_path, monkeypatch, alone):
    config, cache = click_config(tmp_path), f"speed.cache={tmp_path}/cache"
    first, again = make_setup(config, cache), make_setup(config, cache, "model.type=drim")
    assert read_all(first) == (expected := read_all(make_setup(config)))
    with monkeypatch.context() as patch:
        patch.setattr(parquet_file.DataFile, "read", None)
        assert read_all(again) == expected

    torn = next(tmp_path.glob("cache/*/*.arrow"))
    torn.write_bytes(torn.read_bytes()[:-100])
    assert read_all(again) == expected
    for change in ("features.price.bins=3", "data.keep_negatives=0.5", "data.valid=null"):
        assert read_all(make_setup(config, cache, change)) == read_all(make_setup(config, change))
    # Two values change places, which leaves the footer and the encoders as they were.
    for order in ([0, 1], [1, 0]):
        rows = clicks(300)
        prices = rows["price"].take([*order, *range(2, 300)])
        write(
            tmp_path / "train/part-0.parquet", rows.set_column(3, "price", prices), compression=None
        )
        assert read_all(make_setup(config, cache)) == read_all(make_setup(config))


def test_a_cache_that_can_t_be_written_says_so(config, alone):
    with pytest.raises(RunError, match=r"can't be written.*speed.cache"):
        read_all(make_setup(config, f"speed.cache={config}/inside"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["speed.triton=true"], "without a CIN"),
        (["speed.triton=true", "model.type=drim"], "needs GPU workers"),
        (["speed.fused_cin=true"], "without a CIN"),
        (["speed.cuda_graphs=true"], "needs GPU workers"),
        (["train.precision=tf32"], "needs GPU workers"),
        (["speed.cache=s3://bucket/cache"], "own disk"),
    ],
)
def test_an_option_that_can_t_work_is_refused(config, options, message):
    with pytest.raises(InputError, match=message):
        check_device_options(load_config(config, options), use_gpu=False)


def test_torch_and_the_reader_share_a_worker_s_cores():
    on_cpus = [share_cores(n, torch.device("cpu")) for n in (1, 2, 16, 96)]
    assert on_cpus == [(1, 1), (2, 1), (15, 1), (91, 5)]
    assert [share_cores(n, torch.device("cuda")) for n in (1, 4, 24)] == [(1, 1), (1, 3), (1, 23)]
