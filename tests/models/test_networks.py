"""Every model's towers keep the rules that the trainer relies on."""

from dataclasses import replace

import pytest
import torch

from crossfuse.models.catalog import CATALOG
from crossfuse.models.field_axes import FieldAxes, FieldChange
from crossfuse.models.frozen import freeze
from crossfuse.models.inputs import Inputs
from crossfuse.models.network import Network
from crossfuse.models.options import RowShape, SequenceOptions

VARIANTS = {
    "drim": [
        {"residual_unit": "plain", "hidden_layers": (10, 7), "cin_layers": (3,), "linear": False},
        # Wide, since a branch of one channel can start with a dead ReLU.
        {"residual_unit": "inception", "hidden_layers": (512, 256), "batch_norm": False},
        {"towers": "explicit"},
        {"towers": "implicit"},
    ],
    "pnn": [{"product": "outer"}, {"product": "both"}],
    "dcn_v2": [{"cross_form": "low_rank", "structure": "stacked"}, {"cross_form": "mixture"}],
}
EVERY_MODEL = [CATALOG[m](**keys) for m in CATALOG for keys in [{}, *VARIANTS.get(m, [])]]


def network_and_inputs(options, lookups, numbers, rows=64):
    shape = RowShape(lookups, numbers, sequences=2 * isinstance(options, SequenceOptions), labels=2)
    width = options.lookup_width(0, shape)
    torch.manual_seed(0)
    network = Network(replace(shape, widths=(width,) * lookups), options)
    lengths = torch.randint(1, 7, (rows, lookups + shape.sequences))
    is_real = torch.arange(6) < lengths[:, lookups:, None]
    tokens = torch.randn(rows, shape.sequences, 6, width) * is_real[..., None]
    sums = torch.randn(rows, lookups, width * bool(lookups) + network.linear_columns)
    return network, Inputs(sums, lengths, torch.randn(rows, numbers, 2), tokens)


@pytest.mark.parametrize("options", EVERY_MODEL, ids=lambda options: options.type)
@pytest.mark.parametrize("sizes", [(3, 2), (2, 0), (0, 2)])
def test_every_parameter_learns_and_rows_score_independently(options, sizes):
    network, inputs = network_and_inputs(options, *sizes)
    (network(inputs) - 1).square().sum().backward()
    assert [name for name, p in network.trainable().items() if not p.grad.any()] == []
    network.eval()
    alone = network(Inputs(*(values[:1] for values in inputs)))
    torch.testing.assert_close(alone, network(inputs)[:1], rtol=1e-4, atol=1e-4)
    # A worker may have no rows in a step.
    network.train()(Inputs(*(values[:0] for values in inputs))).sum().backward()


@pytest.mark.parametrize("options", EVERY_MODEL, ids=lambda options: options.type)
def test_bfloat16_rounds_the_outputs_and_no_more(options):
    if hasattr(options, "dropout"):
        options = replace(options, dropout=0.0)
    network, inputs = network_and_inputs(options, 3, 1, rows=16)
    exact, network.trains_in_bfloat16 = network(inputs), True
    rounded = network(inputs)
    rounded.sum().backward()
    assert rounded.dtype == torch.float32 and (rounded - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    "options", [o for o in EVERY_MODEL if o.can_change_fields()], ids=lambda options: options.type
)
def test_a_model_that_follows_its_fields_scores_the_same_in_another_order(options):
    network, inputs = network_and_inputs(options, 3, 2)
    for parameter in network.parameters():
        parameter.detach().add_(0.02 * torch.randn_like(parameter))
    before, weights = network.eval()(inputs), network.state_dict()
    lookups, numbers = [2, 0, 1], [1, 0]
    axes = FieldAxes(options, FieldChange(network.shape, lookups, numbers))
    network.load_state_dict({name: axes.carry(name, w, w) for name, w in weights.items()})
    sums, lengths = inputs.sums[:, lookups], inputs.lengths[:, lookups]
    after = network(Inputs(sums, lengths, inputs.numbers[:, numbers], inputs.tokens))
    torch.testing.assert_close(after, before, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("unit", ["plain", "bottleneck", "inception"])
@pytest.mark.parametrize("norm", ["layer", "batch", "none"])
def test_freezing_changes_no_output(unit, norm):
    torch.manual_seed(0)
    options = CATALOG["drim"](
        embedding_dim=3, hidden_layers=(32, 48, 1024), residual_unit=unit, norm=norm
    )
    towers = options.build(RowShape(4, 1, widths=(3,) * 4)).double()
    inputs = torch.randn(9, 4, 3).double(), torch.randn(9, 1, 2).double()
    for values in towers.parameters():
        values.detach().add_(0.1 * torch.randn_like(values))
    towers(*inputs)
    expected, modules = towers.eval()(*inputs), len([*towers.modules()])
    torch.testing.assert_close(freeze(towers)(*inputs), expected, rtol=1e-9, atol=1e-9)
    assert len([*towers.modules()]) < modules or (unit == "plain" and norm != "batch")
