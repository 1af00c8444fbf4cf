"""`load`, `predict` and MLflow's server, on one model with every kind of feature."""

import datetime as dt
import json
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from samples import FEATURES, clicks, write, write_config
from servers import free_port, serving
from untrained import untrained

import crossfuse
from crossfuse.pipeline.serve import batch_scoring
from crossfuse.pipeline.serve.frames import columns_of
from crossfuse.pipeline.system import limits

MORE = {
    "at": "time",
    "genres": {"kind": "ids", "separator": "|"},
    "vector": {"kind": "vector", "length": 3},
    "device.os": "id",
    "big": "id",
    "session": "id",
    "paid": "number",
}
BIG = 2**60


def events(count, seed=0):
    random, rows = np.random.default_rng(seed), clicks(count, seed)
    picks = random.integers(4, size=count).tolist()
    start = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
    added = {
        "at": [start + dt.timedelta(hours=int(h)) for h in random.integers(500, size=count)],
        "genres": [["a|b", "b", "c|a|b", "d|a"][pick] for pick in picks],
        "vector": random.normal(size=(count, 3)).round(2).tolist(),
        "device": [{"os": f"os{pick}"} for pick in picks],
        "big": [BIG + pick for pick in picks],
        "session": [str(uuid.UUID(int=pick << 100)) for pick in picks],
        "paid": [pick > 1 for pick in picks],
    }
    for name, values in added.items():
        rows = rows.append_column(
            name, pa.array([None if random.random() < 0.05 else v for v in values])
        )
    return rows.append_column("key", pa.array([f"{n:05}" for n in range(count)]))


def replaced(rows, **columns):
    for name, values in columns.items():
        rows = rows.set_column(rows.column_names.index(name), name, values)
    return rows


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    write(folder / "train/part", events(600))
    crossfuse.export(untrained(write_config(folder, FEATURES | MORE)), folder / "model", onnx=False)
    model, rows = crossfuse.load(folder / "model"), events(200, 1)
    scores = model.predict(rows)["score"].to_numpy()
    assert len(set(scores)) == 200
    records = json.loads(json.dumps(rows.to_pylist(), default=dt.datetime.isoformat))
    for record in records:
        record["big"] = record["big"] and str(record["big"])
    return SimpleNamespace(
        path=folder / "model", model=model, rows=rows, scores=scores, records=records
    )


def predicted(scoring, data, **options):
    crossfuse.predict(scoring.path, data, data.parent / "scores.parquet", **options)
    return pq.read_table(data.parent / "scores.parquet")


def test_each_kind_of_table_comes_back_as_itself(scoring):
    frame = scoring.rows.to_pandas(integer_object_nulls=True).set_axis(range(200, 0, -1))
    arrow_backed = scoring.rows.to_pandas(types_mapper=pd.ArrowDtype)
    for rows in (
        frame,
        arrow_backed,
        pl.from_arrow(scoring.rows),
        scoring.rows.to_batches()[0],
        scoring.rows.to_pydict(),
    ):
        answers = scoring.model.predict(rows)
        assert type(answers) is type(rows)
        assert np.asarray(answers["score"]) == pytest.approx(scoring.scores, abs=1e-6)
    assert scoring.model.predict(frame).index.equals(frame.index)
    assert len(scoring.model.predict(frame[:0])) == 0
    with ThreadPoolExecutor(4) as pool:
        alone = pool.map(scoring.model.predict, ([record] for record in scoring.records[:40]))
    assert [row["score"] for (row,) in alone] == pytest.approx(scoring.scores[:40], abs=1e-6)


def test_every_new_kind_moves_the_score_and_only_by_what_it_means(scoring):
    row = scoring.records[0] | {"at": "2026-01-05T10:00:00Z", "genres": "a|b", "vector": [1, 2, 3]}

    def score(**changes):
        return scoring.model.predict([row | changes])[0]["score"]

    for same in (
        "2026-02-02 10:59",
        "2026-01-05T12:30:00.123456789+02:00",
        1767607200,
        1767607200123,
    ):
        assert score(at=same) == score()
    assert score(genres=" b | a||") == pytest.approx(score())
    assert score(genres="") == score(genres=None)
    assert score(device={}) == score(device=None)
    assert score(vector=[]) == score(vector=None) == score(vector=[None] * 3)
    others = [{"at": "2026-01-05T11:00Z"}, {"at": "2026-01-06T10:00Z"}, {"genres": "a"}]
    others += [{"vector": [1, 2, 0]}, {"big": BIG + 7}, {"device": {"os": "new"}}]
    assert score() not in [score(**change) for change in others]


def duckdb_s(rows, path):
    query = "select * replace (session::uuid as session, views::decimal(9, 2) as views) from rows"
    duckdb.connect().sql(query).write_parquet(str(path))


def spark_s(rows, path):
    views = pa.array([None if v is None else Decimal(v) for v in rows["views"].to_pylist()])
    rows = replaced(rows, views=views).replace_schema_metadata()
    pq.write_table(rows, path, flavor="spark", store_schema=False, use_compliant_nested_type=False)


def unusual(rows, path):
    types = {
        "site": pa.string_view(),
        "genres": pa.dictionary(pa.int32(), pa.string()),
        "session": pa.large_binary(),
        "tags": pa.large_list(pa.int16()),
        "vector": pa.list_(pa.float32(), 3),
        "at": pa.timestamp("ms", "Asia/Kolkata"),
        "user_id": pa.float64(),
        "big": pa.uint64(),
    }
    rows = replaced(rows, **{name: rows[name].cast(dtype) for name, dtype in types.items()})
    pq.write_table(rows.select(rows.column_names[::-1]), path)


def json_lines(rows, path):
    lines = (json.dumps(row, default=dt.datetime.isoformat) + "\n" for row in rows.to_pylist())
    path.write_text("".join(lines))


WRITERS = {
    "pandas": lambda rows, path: rows.to_pandas(integer_object_nulls=True).to_parquet(path),
    "Polars": lambda rows, path: pl.from_arrow(rows).write_parquet(path),
    "DuckDB": duckdb_s,
    "Spark's flavor": spark_s,
    "unusual types": unusual,
    "JSON Lines": json_lines,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_whoever_wrote_the_rows_they_score_the_same(scoring, tmp_path, writer):
    WRITERS[writer](scoring.rows, tmp_path / "rows")
    found = predicted(scoring, tmp_path / "rows", keep=["key", "device.os"])
    assert found.column_names == ["key", "device.os", "score", "decision"]
    assert found["key"].to_pylist() == scoring.rows["key"].to_pylist()
    assert found["score"].to_numpy() == pytest.approx(scoring.scores, abs=1e-6)


def test_a_text_file_s_errors_name_it(scoring, tmp_path):
    json_lines(scoring.rows.drop_columns("site"), tmp_path / "rows.jsonl")
    with pytest.raises(crossfuse.InputError, match=r"rows\.jsonl has no column 'site'"):
        predicted(scoring, tmp_path / "rows.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.parametrize("workers", [None, 2])
def test_pieces_come_in_order_with_their_keys(scoring, tmp_path, monkeypatch, workers):
    monkeypatch.setattr(batch_scoring, "SLICE_ROWS", 17)
    rows = scoring.rows.append_column("n", pa.array(range(200)))
    write(tmp_path / "new/day=1/a", replaced(rows[:150], n=rows["n"][:150].cast(pa.int16())))
    write(tmp_path / "new/day=2/a", rows[150:], row_group_size=20)
    found = predicted(scoring, tmp_path / "new", keep=["n", "day"], workers=workers)
    assert found["n"].to_pylist() == [*range(200)]
    assert found["day"].to_pylist() == ["1"] * 150 + ["2"] * 50
    assert found["score"].to_numpy() == pytest.approx(scoring.scores, abs=1e-6)


def test_a_cell_or_a_list_past_its_limit_is_refused(scoring, tmp_path):
    long = {"site": ["x" * (limits.CELL_BYTES + 1)], "tags": [[1] * (limits.LIST_ITEMS + 1)]}
    long["genres"] = ["a|" * limits.LIST_ITEMS]
    for column, values in long.items():
        rows = replaced(scoring.rows[:1], **{column: pa.array(values)})
        with pytest.raises(crossfuse.InputError, match=f"'{column}' .* the limit is"):
            predicted(scoring, write(tmp_path / "rows", rows))
        with pytest.raises(crossfuse.InputError, match=f"'{column}' .* the limit is"):
            scoring.model.predict(rows)


def test_the_server_scores_as_in_process_and_names_a_bad_column(scoring):
    url = f"http://127.0.0.1:{(port := free_port())}"

    def post(**body):
        return requests.post(f"{url}/invocations", json=body, timeout=120)

    good, frame = scoring.records[0], pd.DataFrame(scoring.records, dtype=object)
    mixed = [
        record | {"price": record["price"] and str(record["price"])}
        for record in scoring.records[:100]
    ]
    bad = {
        "big": [good | {"big": BIG + 1}, good | {"big": None}],
        "price": [good | {"price": "cheap"}],
        "user_id": [good | {"user_id": 0.5}],
        "site": [good | {"site": {"a": 1}}, good],
        "tags": [good | {"tags": "a"}],
        "at": [good | {"at": "yesterday"}],
        "vector": [good | {"vector": [1, 2]}],
        "device.os": [good | {"device": "phone"}],
        "age": [{name: value for name, value in good.items() if name != "age"}],
    }
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        scoring.path,
        "-p",
        port,
        "--env-manager",
        "local",
    ]
    with serving(command, f"{url}/ping"):
        for column, records in bad.items():
            answer = post(dataframe_records=records)
            assert answer.status_code == 400
            assert f"olumn '{column}'" in answer.json()["message"].rpartition("Error: ")[2]
        columns, many = scoring.model.columns, limits.REQUEST_ROWS + 1
        answer = post(dataframe_split={"columns": columns, "data": [[None] * len(columns)] * many})
        assert (answer.status_code, "limit is 100,000" in answer.text) == (400, True)
        for body in (
            {"dataframe_records": scoring.records},
            {"dataframe_records": mixed + scoring.records[100:]},
            {"dataframe_split": frame.to_dict("split")},
        ):
            scores = [row["score"] for row in post(**body).json()["predictions"]]
            assert scores == pytest.approx(scoring.scores, abs=1e-6)


def test_starting_the_command_line_imports_nothing_heavy():
    code = "import sys, crossfuse.jobs.cli.app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"torch", "ray", "mlflow", "pandas", "pyarrow", "numpy", "duckdb"}


def test_a_text_file_s_ids_and_keys_are_read_as_they_were_written(tmp_path, caplog):
    sites = ["none", "2.0", "1.10", "7"]
    rows = pa.table({"site": sites * 50, "shop": [1, 2, None, 4] * 50, "click": [0, 1] * 100})
    write(tmp_path / "train", rows)
    model = untrained(write_config(tmp_path, {"site": "id", "shop": "id"}))
    text = "site,shop,key,n\nnone,1.0,1.10,5\n2.0,2,1.1,6\n,,,\n1.10,NA,NA,7\n7,4,01/02/2024,8\n"
    (tmp_path / "new.csv").write_text(text)
    crossfuse.predict(model, tmp_path / "new.csv", tmp_path / "out.parquet", keep=["key", "n"])
    found = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert found["score"] == pytest.approx(
        crossfuse.load(model).predict(rows[:4])["score"].to_pylist()
    )
    assert (found["key"], found["n"]) == (["1.10", "1.1", "NA", "01/02/2024"], [5, 6, 7, 8])
    assert "1 blank row(s)" in caplog.text


def test_other_files_are_not_replaced_and_hints_leave_out_the_model_s_columns(scoring, tmp_path):
    data = write(tmp_path / "rows.parquet", scoring.rows)
    (mine := tmp_path / "notes.json").write_text("mine")
    with pytest.raises(crossfuse.InputError, match=r"notes\.json exists"):
        crossfuse.explain(scoring.path, data, tmp_path / "notes.html")
    for _ in range(2):
        crossfuse.explain(scoring.path, data, tmp_path / "why.html", rows=2)
    with pytest.raises(crossfuse.InputError, match="exists, and is not Parquet"):
        crossfuse.predict(scoring.path, data, mine := mine.rename(tmp_path / "config.yaml"))
    with pytest.raises(crossfuse.InputError, match=r"not Parquet\. Run `crossfuse convert`"):
        crossfuse.evaluate(scoring.path, mine.rename(tmp_path / "rows.csv"))
    with pytest.raises(
        crossfuse.InputError, match=r"no column 'price'\. Add it, if only as nulls\.$"
    ):
        columns_of({"prices": [1]}, {"price": "number", "prices": "number"})
