"""The C kernels against the textbook CIN, in float32 and bfloat16."""

import platform
import shutil
from contextlib import nullcontext

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crossfuse.models.cin import CIN
from crossfuse.models.kernels import fused
from crossfuse.pipeline.system.hardware import multiplies_bfloat16
from crossfuse.pipeline.train.fast_paths.forward import use_kernels

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")


def worst_error(shape, widths, precision=nullcontext):
    torch.manual_seed(0)
    tower = CIN(shape[1], widths)
    for bias in tower.biases:
        bias.detach().normal_(std=0.3)
    use_kernels(tower, {"fused_cin"})
    x, upstream = (0.3 + torch.rand(shape)).requires_grad_(), torch.linspace(0.5, 2, shape[0])
    with precision():
        logits = tower(x)
    found = [logits, *torch.autograd.grad(logits, [x, *tower.parameters()], upstream)]
    x = x.detach().double().requires_grad_()
    logits = tower.double().reference(x)
    wanted = [logits, *torch.autograd.grad(logits, [x, *tower.parameters()], upstream.double())]
    return max((a - b).norm() / (b.norm() or 1) for a, b in zip(found, wanted, strict=True))


@settings(max_examples=30)
@given(
    st.tuples(st.integers(0, 90), st.integers(1, 15), st.integers(1, 9)),
    st.lists(st.sampled_from([1, 3, 7, 50, 101]), min_size=2, max_size=5),
)
@example((70, 39, 16), [200] * 3)
def test_values_and_gradients_on_odd_shapes(shape, widths):
    assert worst_error(shape, widths) < 1e-4


@pytest.mark.skipif(not multiplies_bfloat16(torch.device("cpu")), reason="needs bfloat16")
@pytest.mark.parametrize("widths", [[5, 3], [200] * 3, [33] * 4])
def test_bfloat16_rounds_and_no_more(widths):
    assert 1e-4 < worst_error((71, 13, 9), widths, lambda: torch.autocast("cpu")) < 0.03


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors_give_the_same(flag, monkeypatch):
    monkeypatch.setattr(fused, "FLAGS", (*fused.FLAGS, flag))
    built = fused.library.__wrapped__(torch.float32)
    monkeypatch.setattr(fused, "library", lambda dtype: built)
    assert max(worst_error((71, 13, 9), widths) for widths in ([5, 3], [200] * 3)) < 1e-4
