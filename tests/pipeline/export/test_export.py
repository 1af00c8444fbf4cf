import json
import math
import struct
from bisect import bisect_right

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from samples import FEATURES, click_config, clicks, write, write_config
from untrained import untrained

import crossfuse
from crossfuse.pipeline.export import int8, onnx_graph

GOLDEN, WORD = 0x9E3779B97F4A7C15, 1 << 64


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def encoded_by_hand(field, arrays, value):
    """As docs/export.md says, with none of our code."""
    if field["kind"] == "ids":
        return [encoded_by_hand(field | {"kind": "id"}, arrays, item) for item in value or [None]]
    if value is None:
        return math.nan if field["type"] == "scaled" else 1
    if field["type"] == "scaled":
        value = math.copysign(math.log1p(abs(value)), value) if field["log"] else value
        return min(max((value - field["mean"]) / field["std"], -10), 10)
    if field["type"] in ("bins", "piecewise"):
        value = struct.unpack("f", struct.pack("f", value))[0] if abs(value) < 2**24 else value
        common, edges = (arrays[field[name]].tolist() for name in ("common", "edges"))
        return 2 + (
            common.index(value) if value in common else len(common) + bisect_right(edges, value)
        )
    text = str(value).encode()
    words = [int.from_bytes(text[n : n + 8], "little") for n in range(0, len(text) or 1, 8)]
    key = mix(
        (len(text) + sum(mix((w + n * GOLDEN) % WORD) for n, w in enumerate(words, 1))) % WORD
    )
    if field["type"] == "hash":
        return 2 + key % (field["size"] - 2)
    keys = arrays[field["keys"]].tolist()
    return 2 + keys.index(key) if key in keys else 0


@pytest.fixture
def model(tmp_path):
    return untrained(click_config(tmp_path, 500), "model.type=drim", "model.cin_layers=[6,5,4]")


@pytest.mark.parametrize("as_int8", [False, True])
def test_a_large_model_s_graph_reads_the_tables_where_they_are(
    model, tmp_path, monkeypatch, as_int8
):
    monkeypatch.setattr(int8, "BLOCK_VALUES", 800)
    inline = crossfuse.export(model, tmp_path / "inline", int8=as_int8)
    monkeypatch.setattr(onnx_graph, "INLINE_BYTES", 0)
    # The export itself compares the graph's scores with the model's.
    crossfuse.export(model, tmp_path / "export", int8=as_int8)
    folder = (tmp_path / "export").rename(tmp_path / "moved")
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    places = [{e.key: e.value for e in tensor.external_data} for tensor in graph.initializer]
    assert sum(int(place.get("length", 0)) for place in places) > 0.95 * inline.table_bytes
    assert not [*folder.glob("*.data")]
    assert onnxruntime.InferenceSession(folder / "model.onnx").get_outputs()[0].name == "score"


def test_int8_and_onnx_by_the_specification_alone(model, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "BLOCK_VALUES", 800)
    test, folder = tmp_path / "test.parquet", tmp_path / "export"
    result = crossfuse.export(model, folder, int8=True, data=test)
    rows = pq.read_table(test)
    exact, rounded = (crossfuse.load(m).predict(rows)["score"].to_numpy() for m in (model, folder))
    assert 0 < np.abs(exact - rounded).max() < 0.01
    assert result.table_bytes < 0.4 * result.original_table_bytes
    aucs = [crossfuse.evaluate(each, test).metrics["auc"] for each in (folder, model)]
    assert result.changes["auc"] == aucs[0] - aucs[1] != 0

    specification = json.loads((folder / "encoders.json").read_text())
    arrays = safetensors.numpy.load_file(folder / specification["arrays"])
    session = onnxruntime.InferenceSession(result.onnx)
    for row, expected in zip(rows.to_pylist()[:100], rounded, strict=False):
        inputs = {}
        for field in specification["fields"]:
            value = encoded_by_hand(field, arrays, row[field["column"]])
            inputs.setdefault(field["input"], []).extend(np.ravel(value))
        for field in (field for field in specification["fields"] if "knots" in field):
            knots, value = arrays[field["knots"]], np.array(row[field["column"]], "f4")
            position = np.interp(value, knots, np.linspace(0, 1, len(knots)))
            assert len(inputs["numbers"]) == field["position_column"]
            inputs["numbers"].append(position)
        inputs = {n: np.array([v], "f4" if n == "numbers" else "i8") for n, v in inputs.items()}
        assert session.run(["score"], inputs)[0] == pytest.approx([expected], abs=1e-5)


def test_it_replaces_only_an_export_and_only_when_told(model, tmp_path):
    crossfuse.export(model, tmp_path / "export", onnx=False, int8=True)
    for output, words in {"export": "--force", "train": "not an export"}.items():
        with pytest.raises(crossfuse.InputError, match=words):
            crossfuse.export(model, tmp_path / output, onnx=False, force=output == "train")
    crossfuse.export(model, tmp_path / "export", onnx=False, force=True)
    assert not list((tmp_path / "export").rglob("*int8*"))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("model", "features"),
    [
        ("dcn", {"site": "id", "price": "number"}),
        ("drim", {"site": "id", "price": "number"}),
        ("deepfm", {name: FEATURES[name] for name in ("age", "views")}),
        ("textcnn", {"site": "text"}),
    ],
)
def test_a_graph_that_lacks_a_kind_of_input(tmp_path, model, features):
    write(tmp_path / "train", rows := clicks(100))
    stored = untrained(write_config(tmp_path, features), f"model={{type: {model}}}")
    graph = onnxruntime.InferenceSession(crossfuse.export(stored, tmp_path / "export").onnx)
    loaded = crossfuse.load(stored)
    expected = loaded.predict(rows)["score"].to_numpy()
    assert graph.run(["score"], loaded.encode(rows))[0] == pytest.approx(expected, abs=1e-5)
