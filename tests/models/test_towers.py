import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crossfuse.models.cin import CIN
from crossfuse.models.cross import CrossTower
from crossfuse.models.kernels import pairs, quartic
from crossfuse.models.layers import Dropout
from crossfuse.models.residual import ResidualUnit

seeds = st.integers(0, 2**31)


def assert_fast_equals_plain(tower, shape, seed):
    torch.manual_seed(seed)
    tower = tower.double()
    for parameter in tower.parameters():
        parameter.detach().normal_(std=0.4)
    x = (0.7 * torch.randn(shape, dtype=torch.float64)).requires_grad_()
    upstream = torch.randn(shape[0], dtype=torch.float64)
    results = []
    for form in (tower, tower.reference):
        logits = form(x)
        results.append([logits, *torch.autograd.grad(logits, [x, *tower.parameters()], upstream)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


@given(st.integers(1, 9), st.integers(1, 20), st.integers(1, 7), seeds)
def test_collapsed_cross_tower_equals_the_papers(rows, width, layers, seed):
    assert_fast_equals_plain(CrossTower(width, layers), (rows, width), seed)


@given(
    st.tuples(st.integers(1, 6), st.integers(1, 8), st.integers(1, 5)),
    st.lists(st.integers(1, 7), min_size=1, max_size=6),
    seeds,
)
def test_folded_cin_equals_the_textbooks(shape, widths, seed):
    assert_fast_equals_plain(CIN(shape[1], widths), shape, seed)


@pytest.mark.parametrize("depth", [2, 3, 4, 5])
@pytest.mark.parametrize("fields", [1, 4, 12])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_both_cin_kernels_across_uneven_tiles(depth, fields, is_expanded, monkeypatch):
    monkeypatch.setattr(pairs, "CPU_TILE_BYTES", 560)
    monkeypatch.setattr(quartic, "is_expansion_cheaper", lambda *_: is_expanded)
    tower = CIN(fields, [3, 5, 2, 4, 3][:depth])
    with torch.inference_mode():
        assert tower(torch.ones(0, fields, 3)).shape == (0,)
    assert_fast_equals_plain(tower, (11, fields, 3), seed=depth)


def test_cross_tower_matches_a_case_worked_by_hand():
    # x1 = (1, 2)·(1 + 4) + (1, 0) + (1, 2) = (7, 12)
    # x2 = (1, 2)·(14 − 12) + (0, 3) + (7, 12) = (9, 19), and 9·2 − 19·0.5 = 8.5
    tower = CrossTower(2, 2)
    weights = {"weights": [[1.0, 2], [2, -1]], "biases": [[1.0, 0], [0, 3]], "output": [2, -0.5]}
    tower.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    x0 = torch.tensor([[1.0, 2.0]])
    assert tower(x0).item() == tower.reference(x0).item() == 8.5


def test_cin_matches_a_case_worked_by_hand():
    # X1 = 1·2·2 + 2·2·3 + 0·3·2 − 1·3·3 + 1 = 8;  X2 = 1·8·2 + 2·8·3 − 4 = 60;  8·0.5 + 60·2 = 124
    tower = CIN(2, [1, 1])
    weights = {
        "weights.0": [[[1.0, 2], [0, -1]]],
        "weights.1": [[[1.0, 2]]],
        "biases.0": [1.0],
        "biases.1": [-4.0],
        "outputs.0": [0.5],
        "outputs.1": [2.0],
    }
    tower.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    x0 = torch.tensor([[[2.0], [3.0]]])
    assert tower(x0).item() == tower.reference(x0).item() == 124


@pytest.mark.parametrize(
    ("form", "kernels"),
    [("plain", []), ("bottleneck", [1, 3, 1]), ("inception", [1, 1, 1, 3, 1, 5, 1])],
)
def test_residual_units_have_the_papers_forms(form, kernels):
    unit = ResidualUnit(form, 64, 64, "none")
    found = [m.kernel_size[0] for m in unit.modules() if isinstance(m, torch.nn.Conv2d)]
    assert found == kernels
    for parameter in unit.parameters():
        parameter.detach().zero_()
    x = torch.rand(3, 64)
    assert torch.equal(unit(x), x)
    assert ResidualUnit(form, 64, 32, "none")(x).shape == (3, 32)


def test_dropout_drops_its_share_in_every_column_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(50_001, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([0.3] * 4, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert Dropout(0.3).eval()(torch.ones(9)).all()
