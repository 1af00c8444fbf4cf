"""Each format of a request's body, and bodies that are wrong in any way."""

import io
import json
from contextlib import nullcontext, suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import FEATURES, clicks, reviews, write, write_config
from untrained import untrained

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.frames import columns_of
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.server.bodies import ROW_KEYS, Scorer
from crossfuse.pipeline.server.row_limit import TooLargeError, check_csv, check_json
from crossfuse.pipeline.server.warm_up import warm_up

MORE = {"at": "time", "vector": {"kind": "vector", "length": 2}, "device.os": "id"}
MORE |= {"review": "text", "genres": {"kind": "ids", "separator": "|"}}
MOST_ROWS = 100
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
SCALARS |= st.sampled_from([2**63, -(2**64), 10**400, "", "1e999", "2026-01-01", "9999-99-99"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["os", "type", "values", "", '"[,']), inner, max_size=3)
    ),
    max_leaves=5,
)


def events(count, seed):
    rows = reviews(clicks(count, seed)).select([*FEATURES, "review", "click"]).to_pylist()
    for n, row in enumerate(rows):
        row |= {"at": f"2026-01-0{n % 9 + 1}T10:00:00", "vector": [n / 8, -1.5]}
        row |= {"device": {"os": f"os{n % 3}"}, "genres": "a|b"[: n % 3 + 1]}
    return rows


ROWS = events(40, 1)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bodies")
    write(folder / "train/part", pa.Table.from_pylist(events(400, 0)))
    warm_up(loaded := Predictor(untrained(write_config(folder, FEATURES | MORE))))
    return loaded


def expected(predictor, rows):
    outputs = predictor.outputs(columns_of(rows, predictor.encoders.roles))
    return pytest.approx(predictor.answers(outputs)["score"], abs=1e-6)


def as_csv(rows):
    frame = pa.Table.from_pylist(rows).flatten().to_pandas(integer_object_nulls=True)
    for column in ("tags", "vector"):
        frame[column] = [None if row[column] is None else json.dumps(row[column]) for row in rows]
    return frame.to_csv(index=False).encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def in_each_json_form(rows):
    split = {"columns": [*rows[0]], "data": [[*row.values()] for row in rows], "index": [0]}
    columns = {column: [row[column] for row in rows] for column in rows[0]}
    bodies = [{"dataframe_records": rows, "params": {}}, {"dataframe_split": split}]
    bodies += [{key: form} for key in ("instances", "inputs") for form in (rows, columns)]
    return [json.dumps(body).encode() for body in bodies]


def test_every_format_gives_the_same_scores(predictor):
    scorer, rows = Scorer(predictor, MOST_ROWS), [*ROWS[:9], dict.fromkeys(ROWS[0]), *ROWS[9:]]
    rows = [row | {"review": row["review"] and row["review"].strip()} for row in rows]
    answers = [*map(scorer.json, in_each_json_form(rows)), scorer.parquet(as_parquet(rows))]
    answers.append(scorer.rank(b"\xef\xbb\xbf" + json.dumps({"candidates": rows}).encode()))
    answers += [scorer.csv(as_csv(rows)), scorer.csv(b"\xef\xbb\xbf" + as_csv(rows) + b"\r\n")]
    for answer in answers:
        assert answer["score"] == expected(predictor, rows)
    alone = scorer.json(json.dumps({"inputs": ROWS[0]}).encode())
    assert alone["score"] == expected(predictor, ROWS[:1])
    assert len(scorer.json(b'{"instances": []}')["score"]) == 0


def test_every_format_is_held_to_the_limit_on_rows(predictor):
    for most, outcome in (
        (40, nullcontext()),
        (39, pytest.raises(TooLargeError, match="has 40 rows")),
    ):
        scorer = Scorer(predictor, most)
        bodies = [(scorer.json, body) for body in in_each_json_form(ROWS)]
        bodies += [(scorer.csv, as_csv(ROWS)), (scorer.parquet, as_parquet(ROWS))]
        for read, body in [*bodies, (scorer.rank, json.dumps({"candidates": ROWS}).encode())]:
            with outcome:
                assert len(read(body)["score"]) == 40


@given(st.lists(VALUES, min_size=2, max_size=6), VALUES, st.text())
def test_rows_are_counted_exactly_without_parsing(rows, shared, text):
    context = {text: [shared] * 9, "a": text + '\\"],[' * 9}
    body = json.dumps({"context": context, "candidates": rows}).encode()
    check_json(body, len(rows), depth=2)
    with pytest.raises(TooLargeError, match=f"has {len(rows)} rows"):
        check_json(body, len(rows) - 1, depth=2)


def test_a_line_break_in_a_quoted_cell_is_no_row():
    check_csv(body := b'a\n"x\ny ""z""\n"\nb\n\n', 2)
    with pytest.raises(TooLargeError, match="has 2 rows"):
        check_csv(body, 1)


@settings(max_examples=400)
@given(st.sampled_from([*ROWS[0]]), st.lists(VALUES, min_size=1, max_size=2), st.booleans())
def test_any_value_is_scored_or_refused_by_its_column_s_name(predictor, column, values, is_shared):
    rows = [row | {column: value} for row, value in zip(ROWS, values, strict=False)]
    context = {column: [row.pop(column) for row in rows][0]} if is_shared else {}  # noqa: RUF015
    body = json.dumps({"context": context, "candidates": rows}).encode()
    try:
        scores = Scorer(predictor, MOST_ROWS).rank(body)["score"]
    except InputError as error:
        assert column in str(error)
    else:
        assert ((scores >= 0) & (scores <= 1)).sum() == len(rows)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from([*ROW_KEYS, "context", "candidates", "top_k", ""]), VALUES))
def test_a_body_of_any_other_shape_is_refused_or_has_no_rows(predictor, body):
    scorer = Scorer(predictor, 2)
    for read in (scorer.json, scorer.rank):
        with suppress(InputError):
            assert len(read(json.dumps(body).encode())["score"]) == 0


@given(
    st.sampled_from(["csv", "parquet", "json"]),
    st.floats(0, 1),
    st.binary(max_size=6),
    st.booleans(),
)
def test_a_damaged_body_is_scored_or_refused_without_naming_a_file(
    predictor, kind, place, junk, is_cut
):
    write_as = {"csv": as_csv, "parquet": as_parquet, "json": lambda r: in_each_json_form(r)[0]}
    body = write_as[kind](ROWS[:3])
    start = int(place * len(body))
    body = body[:start] + junk + (b"" if is_cut else body[start + len(junk) :])
    try:
        assert len(getattr(Scorer(predictor, MOST_ROWS), kind)(body)["score"]) <= 4
    except InputError as error:
        assert "crossfuse-" not in str(error)


def test_a_parquet_body_with_broken_text_is_refused(predictor):
    rows = pa.Table.from_pylist([ROWS[0] | {"review": "zzzz"}])
    pq.write_table(rows, file := io.BytesIO(), compression=None)
    for word in (b"zzzz", b"price"):
        with pytest.raises(InputError, match="The body"):
            Scorer(predictor, MOST_ROWS).parquet(file.getvalue().replace(word, b"\xff" * len(word)))


def test_a_stray_cell_is_quoted(predictor):
    body = as_csv([*ROWS[:20], ROWS[20] | {"price": 12345.5}]).replace(b"12345.5", b"5 kg")
    with pytest.raises(InputError, match=r"'price'.*'5 kg'"):
        Scorer(predictor, MOST_ROWS).csv(body)
