"""Each model against its paper's formula, written as loops over one row."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

from crossfuse.models.catalog import CATALOG
from crossfuse.models.inputs import Inputs
from crossfuse.models.network import Network
from crossfuse.models.options import RowShape
from crossfuse.models.sequence import GROUP_ROWS

FIELDS, WIDTH = 3, 2
PAIRS = list(combinations(range(FIELDS), 2))
PLAIN = {"hidden_layers": (16, 16), "batch_norm": False}


def array(values):
    return values.detach().numpy()


def relu(x):
    return np.maximum(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def linears(module):
    """Each dense layer in a module, in order, as a function."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return [
        lambda x, f=layer: array(f.weight) @ x + (0 if f.bias is None else array(f.bias))
        for layer in layers
    ]


def mlp(layers, x):
    for layer in layers:
        x = relu(layer(x))
    return x


def deep(module, x):
    *hidden, output = linears(module)
    return output(mlp(hidden, x.flatten()))[0]


def pair_sum(e):
    return sum(e[i] @ e[j] for i, j in PAIRS)


def cin(module, e):
    below, logit = e, 0
    for weight, bias, output in zip(module.weights, module.biases, module.outputs, strict=True):
        w = array(weight)
        below = [
            array(bias)[h] + sum(w[h, i, j] * below[i] * e[j] for i, j in np.ndindex(w.shape[1:]))
            for h in range(len(w))
        ]
        logit += array(output) @ np.sum(below, axis=1)
    return logit


def pnn(towers, e):
    inner = [e[i] @ e[j] for i, j in PAIRS]
    outer = sum(np.outer(first, second) for first in e for second in e).flatten()
    products = {"inner": inner, "outer": outer, "both": [*inner, *outer]}[towers.product]
    return deep(towers.deep, np.array([*e.flatten(), *products]))


def ffm(towers, e):
    v = e.reshape(FIELDS, FIELDS, -1)
    return towers.bias.item() + sum(v[i, j] @ v[j, i] for i, j in PAIRS)


def deep_crossing(towers, e):
    x = e.flatten()
    for first, second in map(linears, towers.branches):
        x = relu(x + second(relu(first(x))))
    return deep(towers.output, x)


def dcn(towers, e):
    x = x0 = e.flatten()
    for w, b in zip(array(towers.cross.weights), array(towers.cross.biases), strict=True):
        x = np.outer(x0, x) @ w + b + x
    return x @ array(towers.cross.output) + deep(towers.deep, x0)


def dcn_v2(towers, e):
    x = x0 = e.flatten()
    for f in towers.maps:
        if hasattr(f, "gate"):
            shares, rank = np.exp(array(f.gate.weight) @ x), f.within.shape[1]
            mapped = array(f.up.bias).copy()
            for expert, share in enumerate(shares / shares.sum()):
                own = slice(expert * rank, (expert + 1) * rank)
                low = np.tanh(array(f.within)[expert] @ np.tanh(array(f.down.weight)[own] @ x))
                mapped += share * array(f.up.weight)[:, own] @ low
        else:
            mapped = x
            for layer in linears(f):
                mapped = layer(mapped)
        x = x0 * mapped + x
    if towers.cross_output is None:
        return deep(towers.deep, x)
    return deep(towers.cross_output, x) + deep(towers.deep, x0)


def final_mlp(towers, e):
    streams = []
    for stream in (towers.first, towers.second):
        hidden, output = linears(stream.gate)
        gate = 2 * sigmoid(output(relu(hidden(array(stream.condition)))))
        streams.append(mlp(linears(stream.mlp), gate * e.flatten()))
    heads = zip(
        *(np.split(o, len(towers.bilinear)) for o in streams), array(towers.bilinear), strict=True
    )
    alone = deep(towers.first_output, streams[0]) + deep(towers.second_output, streams[1])
    return alone + sum(first @ w @ second for first, second, w in heads)


def convolved(layer, grid):
    w, reach = array(layer.weight), layer.kernel_size[0] // 2
    result = np.zeros((len(w), 4, 4)) + array(layer.bias)[:, None, None]
    for out, row, column, down, across in np.ndindex(len(w), 4, 4, *w.shape[2:]):
        y, x = row + down - reach, column + across - reach
        if 0 <= y < 4 and 0 <= x < 4:
            result[out, row, column] += w[out, :, down, across] @ grid[:, y, x]
    return result


def drim(towers, e):
    logit = cin(towers.towers["explicit"], e) if "explicit" in towers.towers else 0
    if "implicit" not in towers.towers:
        return logit
    _, stack, output = towers.towers["implicit"]
    x = relu(linears(stack[0])[0](e.flatten()))
    for unit in stack[3:]:
        if dense := linears(unit.branch):
            x = relu(x + dense[1](relu(dense[0](x))))
            continue
        *paths, up = [layer for layer in unit.modules() if isinstance(layer, nn.Conv2d)]
        narrow = [
            relu(convolved(second, relu(convolved(first, x.reshape(-1, 4, 4)))))
            for first, second in zip(paths[::2], paths[1::2], strict=True)
        ]
        x = relu(x + convolved(up, np.concatenate(narrow)).flatten())
    return logit + deep(output, x)


def textcnn(reader, tokens):
    features = []
    for _, layer in reader:
        for w, b in zip(array(layer.weight), array(layer.bias), strict=True):
            windows = [tokens[start : start + w.shape[1]] for start in range(len(tokens))]
            features.append(max(relu(b + np.sum(w.T[: len(x)] * x)) for x in windows))
    return features


def lstm(reader, tokens):
    on_x, on_h, *biases = map(array, reader.lstm.parameters())
    h = c = np.zeros(on_h.shape[1])
    states = []
    for x in tokens:
        entering, kept, new, shown = np.split(on_x @ x + on_h @ h + sum(biases), 4)
        c = sigmoid(kept) * c + sigmoid(entering) * np.tanh(new)
        states.append(h := sigmoid(shown) * np.tanh(c))
    return np.max(states, axis=0)


def dlrm(towers, e):
    vectors = [array(towers.constant), *e]
    return deep(towers.top, np.append(vectors[0], [a @ b for a, b in combinations(vectors, 2)]))


def gated_experts(towers, e):
    """For one label. Each level has its own experts first, and then the shared ones."""
    own = shared = e.ravel()
    for level in towers.levels:
        inputs = [own if owner == 0 else shared for owner in level.owners]
        outputs = [mlp(linears(each), x) for each, x in zip(level.experts, inputs, strict=True)]
        weights = [
            np.exp(gate(x)) for gate, x in zip(linears(level.gates), (own, shared), strict=False)
        ]
        mixed = [w @ np.array(outputs) / w.sum() for w in weights]
        own, shared = mixed[0], mixed[-1]
    return deep(towers.heads[0], own)


TABULAR = [
    ("dlrm", PLAIN, dlrm),
    *((model, PLAIN, gated_experts) for model in ("mmoe", "ple")),
    ("lr", {}, lambda towers, e: towers.bias.item()),
    ("fm", {}, lambda towers, e: towers.bias.item() + pair_sum(e)),
    ("ffm", {}, ffm),
    *(
        (model, PLAIN, lambda towers, e: deep(towers.deep, e))
        for model in ("dnn", "wide_deep", "fnn")
    ),
    *(("pnn", PLAIN | {"product": product}, pnn) for product in ("inner", "outer", "both")),
    ("deepfm", PLAIN, lambda towers, e: pair_sum(e) + deep(towers.deep, e)),
    ("deep_crossing", PLAIN, deep_crossing),
    ("xdeepfm", PLAIN | {"cin_layers": (3, 2, 2)}, lambda t, e: cin(t.cin, e) + deep(t.deep, e)),
    ("dcn", PLAIN, dcn),
    *(
        ("dcn_v2", PLAIN | {"cross_form": form, "structure": structure, "rank": 3}, dcn_v2)
        for form in ("full", "low_rank", "mixture")
        for structure in ("parallel", "stacked")
    ),
    ("final_mlp", PLAIN | {"second_layers": (6,), "heads": 2}, final_mlp),
    *(
        ("drim", PLAIN | {"cin_layers": (3, 2)} | keys, drim)
        for keys in [
            *({"residual_unit": unit} for unit in ("plain", "bottleneck", "inception")),
            *({"towers": towers} for towers in ("explicit", "implicit")),
        ]
    ),
]
SEQUENCES = [("textcnn", {"filters": 2}, textcnn), ("lstm", {"state_dim": 3}, lstm)]


def randomised(model, keys, shape):
    options = CATALOG[model](**keys, **({} if model == "lr" else {"embedding_dim": WIDTH}))
    width = options.lookup_width(0, shape)
    torch.manual_seed(0)
    network = Network(replace(shape, widths=(width,) * shape.lookups), options).double().eval()
    for parameter in network.parameters():
        parameter.detach().normal_(std=0.4)
    return network, torch.randn(4, shape.bags, width + 1).double()


def test_no_model_is_left_out():
    assert {model for model, _, _ in TABULAR + SEQUENCES} == set(CATALOG)


@pytest.mark.parametrize(("model", "keys", "formula"), TABULAR)
def test_a_tabular_model(model, keys, formula):
    network, sums = randomised(model, keys, RowShape(FIELDS, 0, crosses=model == "wide_deep"))
    none = sums.new_zeros(4, 0, 2)
    found = network(Inputs(sums, torch.ones(sums.shape[:2]), none, none))[:, 0]
    wanted = [
        formula(network.towers[0], row[:FIELDS, :-1]) + row[:, -1].sum() for row in array(sums)
    ]
    assert array(found) == pytest.approx(wanted, abs=1e-10)


def test_fnn_while_it_pretrains_is_a_factorization_machine():
    network, sums = randomised("fnn", PLAIN, RowShape(FIELDS, 0))
    network.towers[0].is_pretraining = True
    found = network.towers[0](sums[..., :-1], sums.new_zeros(4, 0, 2))
    assert array(found) == pytest.approx(
        [z[:, 0].sum() + pair_sum(z[:, 1:-1]) for z in array(sums)]
    )


def test_dcn_with_the_paper_s_widths_ignores_the_padding():
    options, shape = CATALOG["dcn"](**PLAIN, field_widths="paper"), RowShape(2, 0, widths=(1, 3))
    towers, e = options.build(shape).double().eval(), torch.randn(1, 2, 3).double()
    stacked = np.array([e[0, 0, 0], *e[0, 1]])
    assert towers(e, e.new_zeros(1, 0, 2)).item() == pytest.approx(dcn(towers, stacked))
    assert options.lookup_width(10_000, shape) == 60


def test_a_list_is_averaged_and_a_text_divided_by_the_root_of_its_length():
    network = Network(RowShape(2, 0, texts=(1,), widths=(0, 0)), CATALOG["lr"]())
    none = torch.zeros(1, 0, 2)
    inputs = Inputs(torch.tensor([[[8.0], [30.0]]]), torch.tensor([[4, 9]]), none, none)
    assert network(inputs).item() == 8 / 4 + 10 * 30 / 3


@pytest.mark.parametrize(("model", "keys", "formula"), SEQUENCES)
def test_a_sequence_model(model, keys, formula):
    network, sums = randomised(model, keys, RowShape(1, 0, sequences=1))
    towers, counts = network.towers[0], torch.tensor([1, 2, 4, 7])
    tokens = (
        torch.randn(4, 1, 7, WIDTH).double() * (torch.arange(7) < counts[:, None])[:, None, :, None]
    )
    lengths = torch.stack([torch.ones(4), counts], 1)
    found = network(Inputs(sums, lengths, sums.new_zeros(4, 0, 2), tokens))[:, 0]
    for row, count in enumerate(counts):
        text = [(x - x.mean()) / np.sqrt(x.var() + 1e-3) for x in array(tokens[row, 0, :count])]
        *embedding, weight = array(sums[row, 0])
        features = np.array([*formula(towers.readers[0], np.array(text)), *embedding])
        assert found[row].item() == pytest.approx(deep(towers.output, features) + weight, abs=1e-10)


@pytest.mark.parametrize(("model", "keys", "_"), SEQUENCES)
def test_reading_texts_by_length_changes_no_value_or_gradient(model, keys, _):
    network, _ = randomised(model, keys | {"dropout": 0}, RowShape(1, 0, sequences=2))
    towers, rows = network.towers[0], 2 * GROUP_ROWS + 5
    counts = torch.randint(1, 12, (rows, 2))
    is_real = (torch.arange(11) < counts[..., None])[..., None]
    tokens = torch.randn(rows, 2, 11, WIDTH).double().requires_grad_()
    fields, weights = torch.randn(rows, 1, WIDTH).double(), torch.randn(rows).double()

    def outcome(is_training):
        logits = towers.train(is_training)(fields, fields[:, :0, :2], tokens * is_real, counts)
        return logits, torch.autograd.grad(
            logits.flatten() @ weights, [tokens, *towers.parameters()]
        )

    torch.testing.assert_close(outcome(True), outcome(False))
