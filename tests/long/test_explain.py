import json

import numpy as np
import pandas as pd
import pytest
from samples import catalog_config, make_setup, write, write_config
from training import train

import crossfuse

PLANTED = [{"f3", "f11"}, {"f7", "f16"}]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Two pairs that matter only together, beside fields that matter alone or not at all."""
    folder, random = tmp_path_factory.mktemp("planted"), np.random.default_rng(0)
    ids = random.integers(6, size=(12_000, 20))
    signs = 2 * (ids % 2) - 1
    logits = 1.5 * signs[:, 3] * signs[:, 11] + signs[:, 7] * signs[:, 16] + signs[:, :2] @ [2, 1]
    columns = {f"f{n}": ids[:, n] for n in range(20)}
    write(folder / "train/0", columns | {"click": random.logistic(size=len(ids)) < logits})
    return write_config(folder, dict.fromkeys(columns, "id"))


@pytest.mark.parametrize("model", ["dcn", "drim"])
def test_planted_pairs_rank_first_among_twenty_fields(planted, tmp_path, model):
    trained = train(
        make_setup(
            planted, f"model.type={model}", "model.hidden_layers=null", "model.embedding_dim=null"
        )
    )
    found = crossfuse.explain(
        trained.export(), planted.parent / "train", tmp_path / "e.html", rows=300
    )
    assert [{pair.first, pair.second} for pair in found.pairs[:2]] == PLANTED
    assert found.pairs[1].strength > 2 * found.pairs[2].strength
    assert set(list(found.importance)[:6]) == {"f0", "f1"}.union(*PLANTED)
    # The planted variances are 5 alone and 3.25 in pairs.
    assert found.orders["1"] == pytest.approx(0.6, abs=0.1)
    assert found.orders["2"] == pytest.approx(0.4, abs=0.15)
    assert [pair.strength for pair in found.pairs[:2]] == pytest.approx([1.5, 1], rel=0.4)
    assert sum(found.orders.values()) == pytest.approx(1) == sum(found.towers.values())


@pytest.mark.parametrize(
    ("model", "label"),
    [("lr", "click"), ("wide_deep", "spend"), ("textcnn", "bought"), ("fm", "click")],
)
def test_a_row_s_contributions_add_up_to_its_score(tmp_path, model, label):
    config = catalog_config(tmp_path, model)
    exported = train(
        make_setup(config, "train.epochs=2", "data.other_labels=[spend,bought]")
    ).export()
    crossfuse.predict(exported, tmp_path / "train", tmp_path / "scores.parquet")
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    found = crossfuse.explain(
        exported, tmp_path / "train", tmp_path / "e.html", row=377, rows=40, label=label
    )
    row = found.row
    assert row.base + sum(row.contributions.values()) == pytest.approx(
        row.logit, rel=1e-5, abs=1e-5
    )
    assert row.score == pytest.approx(
        scores["score" if label == "click" else f"score_{label}"][377], rel=1e-5
    )
    assert {"review", "age"} <= row.contributions.keys()
    assert ("site×price" in row.contributions) == (model == "wide_deep")
    if model in ("lr", "fm"):
        assert found.orders["2" if model == "lr" else "3 and up"] == pytest.approx(0, abs=1e-4)
    assert json.loads((tmp_path / "e.json").read_text())["row"]["score"] == row.score


def test_users_text_stays_text_on_the_page_and_bad_options_leave_nothing(tmp_path):
    name, value = '"><script>a', "<img src=x>"
    rows = {name: [value, "b"] * 100, "other": ["c", "c", "d", "d"] * 50, "click": [0, 1] * 100}
    data = write(tmp_path / "train/0", rows)
    exported = train(
        make_setup(write_config(tmp_path, {name: "id", "other": "id"}), "train.epochs=1")
    ).export()
    crossfuse.explain(exported, data, tmp_path / "e.html")
    page = (tmp_path / "e.html").read_text()
    assert "&lt;script&gt;" in page and "&lt;img" in page
    assert "<script" not in page and "<img" not in page
    for options, message in [({"row": 200}, "0 to 199"), ({"label": "clik"}, "mean 'click'")]:
        with pytest.raises(crossfuse.InputError, match=message):
            crossfuse.explain(exported, data, tmp_path / "out/e.html", **options)
    assert not list(tmp_path.glob("out/*"))
