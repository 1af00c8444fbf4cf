"""What a step asks of the driver, with the default model, single ids and the fast paths."""

import emulate
import pytest
import torch
import torch.distributed as dist
from process_group import on_ranks
from samples import click_config, make_setup
from torch.utils._python_dispatch import _disable_current_modes

from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.train.learner import Learner
from crossfuse.pipeline.train.loop import training_reader

FEATURES = {"site": "id", "user_id": {"kind": "id", "encoding": "hash", "size": 9000}}
FEATURES |= {"price": "number"}
FAST = ["speed.cuda_graphs=true", "speed.overlap=true", "train.precision=bfloat16"]
BUDGETS = {1: {"calls": 40, "syncs": 0, "nccl": 0}, 2: {"calls": 80, "syncs": 1, "nccl": 6}}


def counts():
    calls = sum(map(emulate.count, ("launches", "gemms", "replays")))
    return {"calls": calls, "syncs": emulate.count("syncs"), "nccl": emulate.count("nccl")}


def worst_step(setup):
    torch.cuda.set_device(device := torch.device("cuda", dist.get_rank()))
    emulate.switch_on()
    spec = ModelSpec.read(setup.folder.spec)
    learner = Learner(setup, spec, device)
    learner.tables.initialise()
    batches, steps = learner.input_pipeline(training_reader(setup, spec.encoders).batches()), []
    for number in range(1, 7):
        before = counts()
        # The emulation of values can't draw a dropout mask in a capture, and no step needs them.
        with _disable_current_modes():
            learner.step(next(batches), number, 1.0)
        steps.append({name: count - before[name] for name, count in counts().items()})
    # The first step warms up, and the second captures.
    return {name: max(step[name] for step in steps[2:]) for name in before}


@pytest.mark.parametrize("cards", BUDGETS)
@pytest.mark.parametrize("model", [["model.type=dcn"], ["model.type=drim", "speed.triton=true"]])
def test_a_step_keeps_to_its_budget(tmp_path, model, cards):
    setup = make_setup(click_config(tmp_path, 600, FEATURES), "train.batch_size=64", *model, *FAST)
    for found in on_ranks(cards, worst_step, setup, backend="nccl"):
        print(model[0], cards, found)
        assert found["calls"] and all(found[name] <= most for name, most in BUDGETS[cards].items())
