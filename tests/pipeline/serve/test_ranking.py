"""A context that is given once scores as if every candidate repeated it."""

import random

import pandas as pd
import pyarrow as pa
import pytest
from samples import FEATURES, catalog_config, clicks, request_config, requests, reviews
from untrained import untrained

import crossfuse
from crossfuse.pipeline.serve import predictor


@pytest.fixture(scope="module", params=["sequence", "wide_deep", "textcnn"])
def model_and_rows(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    if request.param == "sequence":
        config, rows = request_config(folder, label="click"), requests(12, 5)
    else:
        config, rows = catalog_config(folder, request.param), reviews(clicks(96, 5))
    model = crossfuse.load(untrained(config))
    return model, rows.select(model.columns).to_pylist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return crossfuse.load(untrained(catalog_config(tmp_path_factory.mktemp("dcn"), "dcn")))


def scores(answers):
    return [answer["score"] for answer in answers]


def test_any_columns_may_be_the_context(model_and_rows, monkeypatch):
    (model, rows), draws = model_and_rows, random.Random(0)
    monkeypatch.setattr(predictor, "BATCH_ROWS", 40)
    for trial in range(60):
        shared = draws.sample(model.columns, draws.randrange(len(model.columns)))
        context = {column: draws.choice(rows)[column] if trial % 7 else None for column in shared}
        chosen = draws.sample(rows, draws.choice([1, 2, 41, 96]))
        candidates = [{c: row[c] for c in row if c not in shared} for row in chosen]
        expected = scores(model.predict([context | candidate for candidate in candidates]))
        assert scores(model.rank(context, candidates)) == pytest.approx(expected, abs=1e-6)


def test_the_context_is_looked_up_once(model, monkeypatch):
    sizes, stored = [], model._predictor.tables[[*FEATURES].index("tags")]
    find = stored.rows
    monkeypatch.setattr(stored, "rows", lambda ids: sizes.append(len(ids)) or find(ids))
    model.rank({"tags": [1, 2, 3]}, reviews(clicks(50)).drop_columns("tags"))
    assert sizes == [3]


def test_top_k_gives_the_best_first_with_their_places(model):
    frame = reviews(clicks(50)).drop_columns("site").to_pandas().set_axis(range(100, 150))
    every = model.rank({"site": "site-1"}, frame)
    best = model.rank(pd.Series({"site": "site-1"}), frame, top_k=3)
    pd.testing.assert_frame_equal(best.drop(columns="index"), every.nlargest(3, "score"))
    assert [*best["index"] + 100] == [*best.index]
    assert len(model.rank({"site": "site-1"}, pa.table(frame), top_k=99)) == 50
    assert model.rank({"site": "site-1"}, [], top_k=3) == []


ROW = reviews(clicks(1)).to_pylist()[0]


@pytest.mark.parametrize(
    ("context", "candidates", "top_k", "message"),
    [
        ({"site": "a"}, [ROW], None, "'site' is in the context and in the candidates"),
        ({"site": "a"}, [{"price": 1}], None, "candidates have 'user_id', 'tags'"),
        ({"Site": "a"}, [{"price": 1}], None, "Did you mean 'Site'"),
        (ROW, [{}], None, "The context has every column"),
        ([ROW], [ROW], None, "`context` must map"),
        *(({}, [ROW], top_k, "`top_k` must be") for top_k in (0, -1, 1.5, "3", True)),
    ],
)
def test_a_request_that_is_unclear_is_refused(model, context, candidates, top_k, message):
    with pytest.raises(crossfuse.InputError, match=message):
        model.rank(context, candidates, top_k)
