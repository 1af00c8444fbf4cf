"""Files as warehouses, Spark and pandas really write them give what clean ones would."""

import base64
import hashlib
import shutil

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import write, write_config

import crossfuse
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.features.column_types import for_model
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.frames import columns_of
from crossfuse.pipeline.train.prepare import check_data

ROWS = 400
N = np.arange(ROWS)
CLICK = np.random.default_rng(0).integers(2, size=ROWS)
BASE = {"site": [f"s{n % 7}" for n in N], "click": CLICK}


def guessed(path, **options):
    return crossfuse.init(path, "click", path.with_suffix(".yaml"), force=True, **options)


def fitted(path, **options):
    return check_data(load_config(guessed(path, **options).config)).fit().encoders


def of_file(encoders, path):
    dataset = for_model(open_dataset(path), encoders.roles, encoders.spellings)
    chunks = dataset.chunks([*encoders.roles])
    return pa.Table.from_batches([encoders.encode(raw) for _, raw in chunks]).to_pandas().map(str)


def of_request(encoders, rows):
    return encoders.encode(columns_of(rows, encoders.roles)).to_pandas().map(str)


def test_a_folder_s_value_is_the_same_as_a_number_a_boolean_or_its_own_text(tmp_path):
    for hour, mobile in (("03", "true"), ("11", "False")):
        write(tmp_path / f"d/hour={hour}/mobile={mobile}/part", BASE)
    encoders = fitted(tmp_path / "d")
    first = of_file(encoders, tmp_path / "d/hour=03")[:1]
    assert "0" not in first.to_numpy()
    for hour, mobile in ((3, True), ("03", "true"), (3.0, 1)):
        assert of_request(encoders, [{"site": "s0", "hour": hour, "mobile": mobile}]).equals(first)

    stored = BASE | {"hour_id": np.where(N < 200, 3, 11), "mobile": N < 200}
    encoders = fitted(write(tmp_path / "typed", stored))
    in_folders = of_file(encoders, write(tmp_path / "e/hour_id=03/mobile=true/part", BASE))
    assert in_folders[:200].equals(of_file(encoders, tmp_path / "typed")[:200])


def test_a_padded_folder_is_its_number_beside_a_named_one(tmp_path):
    for hour in ("03", "11", "unknown"):
        write(tmp_path / f"d/hour={hour}/part", BASE)
    encoders = fitted(tmp_path / "d")
    rows = [{"site": "s0", "hour": hour} for hour in ("03", 3, "unknown")]
    padded, number, named = (of_request(encoders, [row]).to_numpy().tolist()[0] for row in rows)
    assert padded == number != named
    assert "0" not in number + named


def test_a_number_is_the_id_that_was_padded_with_zeros(tmp_path):
    codes = ["02134", "94103"] * (ROWS // 2)
    texts = {"zip": codes, "seen": [[code] for code in codes], "plain": ["7", "007"] * (ROWS // 2)}
    path = write(tmp_path / "d", texts | {"click": CLICK})
    kinds = {"zip": "id", "seen": "ids", "plain": "id"}
    config = write_config(tmp_path, kinds, train=path, valid=path)
    encoders = check_data(load_config(config)).fit().encoders
    expected = of_file(encoders, path)[:2]
    assert (expected[:1].to_numpy() != expected[1:].to_numpy()).all()
    for code in (2134, 2134.0, "02134"):
        rows = [{"zip": code, "seen": [code], "plain": 7}]
        assert of_request(encoders, rows).equals(expected[:1])


def test_text_that_trained_with_a_decimal_comma_is_scored_with_one(tmp_path):
    texts = {"price": [f"{n % 3 + 1}.000" + ",5" * (n % 2) for n in N], "minute": ["07"] * ROWS}
    path = write(tmp_path / "d", texts | {"click": CLICK})
    config = write_config(tmp_path, dict.fromkeys(texts, "number"), train=path, valid=path)
    encoders = check_data(load_config(config)).fit().encoders
    expected = of_request(encoders, [{"price": 2000.0, "minute": 7}])
    assert not expected.equals(of_request(encoders, [{"price": 2.0, "minute": 7}]))
    row = {"price": "2.000", "minute": "07"}
    assert of_request(encoders, [row]).equals(expected)
    assert of_file(encoders, write(tmp_path / "one", pa.Table.from_pylist([row]))).equals(expected)


def test_a_further_partition_folder_leaves_a_file_s_identity(tmp_path):
    days = [write(tmp_path / f"day={day}/part", BASE).parent for day in (1, 2)]
    assert open_dataset(days[:1]).files[0].identity == open_dataset(days).files[0].identity
    assert "day" in open_dataset(days).own_columns


def test_long_cells_that_repeat_as_deltas_come_in_small_chunks(tmp_path):
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = write(tmp_path / "d", {"page": ["x" * 200_000] * 2000}, **options)
    assert next(open_dataset(path).chunks(["page"]))[1].nbytes < 100e6


def test_a_folder_above_the_data_counts_only_if_it_is_named(tmp_path):
    for day in (1, 2):
        write(tmp_path / f"env=prod/d/day={day}/part", BASE)
    shutil.copytree(tmp_path / "env=prod", tmp_path / "env=dev")
    found = guessed(tmp_path / "env=prod/d")
    assert "env" not in found.features | found.left_out

    def fingerprints(*overrides):
        places = (f"data.train={tmp_path}/env={env}/d" for env in ("prod", "dev"))
        return {
            str(check_data(load_config(found.config, [p, *overrides])).fingerprints) for p in places
        }

    assert len(fingerprints()) == 1
    assert len(fingerprints("features.env=id")) == len(fingerprints("defaults=1")) == 2


def test_a_spark_vector_is_one_vector_whether_dense_or_sparse(tmp_path):
    dense = np.random.default_rng(1).normal(size=(ROWS, 3)) * (N[:, None] % [2, 3, 5] > 0)
    cells = [
        {"type": 1, "size": None, "indices": None, "values": row.tolist()}
        if n % 2
        else {"type": 0, "size": 3, "indices": row.nonzero()[0], "values": row[row != 0]}
        for n, row in enumerate(dense)
    ]
    path = write(tmp_path / "spark", BASE | {"v": [None, *cells[1:]]})
    plain = write(tmp_path / "plain", BASE | {"v": [None, *dense[1:].tolist()]})
    assert guessed(path).features == {"site": "id", "v": "vector"}
    expected = of_file(encoders := fitted(path), plain)
    assert of_file(encoders, path).equals(expected)
    for rows in (pq.read_table(path), pq.read_table(path).to_pylist(), pd.read_parquet(path)):
        assert of_request(encoders, rows).equals(expected)
    wrong = write(tmp_path / "wrong", {"site": ["s"], "v": [cells[2] | {"indices": [0, 3]}]})
    with pytest.raises(InputError, match="'v' has a sparse vector whose indices"):
        of_file(encoders, wrong)


@pytest.mark.parametrize("column", ["campaign_id", "campaign"])
def test_neighbouring_huge_integers_are_ids(tmp_path, column):
    path = write(tmp_path / "d", BASE | {column: 1700000000000000001 + N % 40})
    assert len(fitted(path).lookups[1].keys) == 40


@pytest.mark.parametrize("make", [lambda n: hashlib.md5(b"%d" % n).digest(), b"user-%011d".__mod__])
def test_binary_ids_may_come_as_base64(tmp_path, make):
    ids = [make(n % 9) for n in N.tolist()]
    path = write(tmp_path / "d", {"user": ids, "seen": [[own] for own in ids], "click": CLICK})
    expected = of_file(encoders := fitted(path), path)
    for spell in (base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode):
        texts = [spell(own).decode() for own in ids]
        assert of_request(encoders, {"user": texts, "seen": [[t] for t in texts]}).equals(expected)


def typed_rows():
    random = np.random.default_rng(2)
    return pd.DataFrame(
        {
            "price": np.where(N % 10, random.normal(size=ROWS).round(3), np.nan),
            "age": random.integers(18, 70, ROWS),
            "mobile": N % 3 == 0,
            "tags": [[f"t{n}" for n in random.integers(40, size=own % 4)] for own in N],
            "v": random.normal(size=(ROWS, 2)).round(2).tolist(),
            "born": pd.Timestamp("1990-01-01")
            + pd.to_timedelta(random.integers(9000, size=ROWS), "D"),
            **BASE,
        }
    )


@pytest.mark.parametrize("form", ["csv", "numpy csv", "text parquet"])
def test_values_as_text_are_read_as_their_types(tmp_path, form):
    rows = typed_rows()
    rows.to_parquet(clean := tmp_path / "clean")
    if form == "numpy csv":
        rows = pd.read_parquet(clean)
    rows.to_csv(text := tmp_path / "rows.csv", index=False, na_rep="NA", date_format="%d/%m/%Y")
    if form == "text parquet":
        pd.read_csv(text, dtype=str, keep_default_na=False).to_parquet(tmp_path / "d.parquet")
    else:
        crossfuse.convert(text, tmp_path / "d.parquet")
    path = tmp_path / "d.parquet"
    assert guessed(path).features == guessed(clean).features
    assert of_file(fitted(clean), path).equals(of_file(fitted(clean), clean))
    assert check_data(load_config(guessed(path).config)).rows["train"] > 300


def test_text_that_a_number_can_t_be_is_refused_or_counted_as_null(tmp_path, caplog):
    prices = [f"{n}.5" for n in N]
    prices[7] = "seven"
    write(tmp_path / "train", BASE | {"price": prices, "user": np.where(N == 300, 0.5, N % 9)})
    config = write_config(tmp_path, {"price": "number", "user": "id"})
    with pytest.raises(InputError, match=r"'price' is text .* holds 'seven'"):
        check_data(load_config(config, [f"data.valid={tmp_path}/train"])).fit()
    with pytest.raises(InputError, match=r"more than data\.max_unusable=1 "):
        check_data(load_config(config, ["data.max_unusable=1"]))
    data = check_data(load_config(config, ["data.max_unusable=2"]))
    ((_, raw),) = data.datasets["train"].chunks(["price", "user"])
    assert [np.flatnonzero(column.is_null()).tolist() for column in raw] == [[7], [300]]
    assert "1 value(s) of 'user' count as null" in caplog.text
    assert len(data.fit().encoders.lookups[1].keys) == 9


@pytest.mark.parametrize(
    "empty", [pa.nulls(ROWS), np.full(ROWS, np.nan), pa.nulls(ROWS, pa.int32())]
)
def test_a_column_without_values_in_one_file_is_null_there(tmp_path, empty):
    full = {"user": [{"age": n % 30, "city": f"c{n % 4}"} for n in N], "tags": [[n % 6] for n in N]}
    write(tmp_path / "d/a", dict.fromkeys(["site", "user", "tags"], empty) | {"click": CLICK})
    write(tmp_path / "d/b", BASE | full)
    assert guessed(tmp_path / "d").features.keys() == {"site", "user.age", "user.city", "tags"}
    encoders = fitted(tmp_path / "d")
    nulls = of_request(encoders, [dict.fromkeys(["site", "user", "tags"])] * ROWS)
    assert of_file(encoders, tmp_path / "d/a").equals(nulls)


def test_emr_s_folder_markers_are_skipped(tmp_path):
    write(tmp_path / "day=1/part", BASE)
    (tmp_path / "day=1_$folder$").touch()
    assert open_dataset(tmp_path).rows == ROWS


def test_a_fixed_size_list_with_nulls_is_read_or_named(tmp_path):
    vector = "case when n % 5 > 0 then [n, 1, 2]::float[3] end"
    rows = f"select n % 2 as click, n % 7 as site, {vector} as v from range(400) t(n)"
    duckdb.connect().sql(f"copy ({rows}) to '{tmp_path}/d.parquet'")
    try:
        assert guessed(tmp_path / "d.parquet").features["v"] == "vector"
    except InputError as error:
        assert "column 'v' can't be read" in str(error)


@pytest.mark.parametrize("spelling", ["{} kg", "${}", "{}%", "\uff11{}"])
def test_numbers_that_stay_text_get_a_warning(tmp_path, caplog, spelling):
    lines = [f"{spelling.format(n)},a{n}" for n in range(30)]
    (tmp_path / "d.csv").write_text("\n".join(["size,name", *lines]))
    crossfuse.convert(tmp_path / "d.csv", tmp_path / "d.parquet")
    assert "'size' is kept as text" in caplog.text
    assert "'name'" not in caplog.text


@pytest.mark.parametrize("as_list", [False, True])
def test_copies_of_a_long_cell_are_decoded_a_few_at_a_time(tmp_path, as_list):
    cells = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 900_000])
    cells = pa.ListArray.from_arrays(np.arange(20_001), cells) if as_list else cells
    path = write(tmp_path / "d", {"page": cells}, store_schema=False, write_statistics=False)
    assert next(open_dataset(path).chunks(["page"]))[1].nbytes < 100e6
