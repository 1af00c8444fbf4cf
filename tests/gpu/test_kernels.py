"""Triton's kernels and a CUDA graph's replay, each against its plain reference."""

from importlib import import_module

import pytest
from card import WORKERS, needs_a_card
from samples import FEATURES, click_config, make_setup
from training import train

pytestmark = needs_a_card


@pytest.mark.parametrize("check", ["values", "bfloat16"])
def test_the_triton_cin_equals_the_textbook_s(check):
    getattr(import_module("triton_checks"), check)()


def test_graphs_and_streams_train_the_plain_step_s_model(tmp_path):
    """With dropout, a changing rate and a short last batch."""
    config = click_config(tmp_path, 1001, {c: kind for c, kind in FEATURES.items() if c != "tags"})
    options = ["model.type=drim", "train.epochs=2", "train.batch_size=80", "train.schedule=cosine"]
    # Padded rows would shift the dropout masks.
    options += ["model.dropout=0"] * (WORKERS > 1)
    plain, fast = (
        train(
            make_setup(config, *options, f"speed.cuda_graphs={on}", f"speed.overlap={on}"),
            WORKERS,
            "cuda",
        )
        for on in ("false", "true")
    )
    assert fast.scores == pytest.approx(plain.scores, abs=2e-3)
