import datetime as dt
import uuid

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import write

from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("filtered")
    for hour in (3, 9, 12):
        n = np.arange(100) + 100 * hour
        rows = {
            "n": n,
            "Price": pa.array(np.float32(n / 10), mask=n % 9 == 0),
            "site": [f"s{own // 50}" for own in n],
            "user": [{"age": int(own % 40)} for own in n],
            "at": [dt.datetime(2026, 1, 1, hour, own % 100 // 2, tzinfo=dt.UTC) for own in n],
        }
        write(root / f"day=2026-01-0{hour // 3}/hour={hour:02}/part", rows, row_group_size=20)
    return root


@pytest.mark.parametrize(
    "condition",
    [
        "hour >= 9",
        "n + 1 > 1250 - hour",
        "minute(\"at\") < 10 and date_trunc('month', day) = '2026-01-01'",
        "hour = '03' or n > 1290",
        "day between date '2026-01-02' and '2026-01-03' and n % 2 = 0",
        "price <= 30.1 or 120.5 < price",
        "price is null",
        "not (price > 35)",
        "site in ('s6', 's25') and user.age != 21",
        "site like '%8'",
        "n not between 310 and 1280",
        "\"at\" >= '2026-01-01 10:20:00+01:00' -- from then on",
    ],
)
def test_the_rows_are_those_that_a_database_selects(folder, condition):
    types = "hive_types={'hour': 'bigint', 'day': 'date'}"
    query = (
        f"select n from read_parquet('{folder}/*/*/part', {types}) where {condition}\norder by n"
    )
    expected = [n for (n,) in duckdb.connect().sql(query).fetchall()]
    dataset = open_dataset(folder, condition)
    assert [n for _, raw in dataset.chunks(["n"]) for n in raw["n"].to_pylist()] == expected
    assert 0 < dataset.rows == len(expected) < 300


def uuids(*starts):
    return pa.array([uuid.UUID(start.ljust(32, "0")).bytes for start in starts], pa.uuid())


NEW_YEAR = 1_767_225_600 * 10**9


@pytest.mark.parametrize(
    ("files", "condition", "rows"),
    [
        ({"d=1/a": {"d": [1, 2]}, "d=2/a": {"d": [1, 2, 2]}}, "d = 1", 2),
        ({"d=1/a": {"d": [1, 3]}}, "d = 3", 1),
        ({"app=1.1/a": {"n": [1]}, "app=1.10/a": {"n": [1, 2]}}, "app = '1.10'", 2),
        (
            {"a": {"u": uuids("a2", "a3")}, "b": {"u": uuids("41", "a2")}},
            f"u = '{uuid.UUID('a2'.ljust(32, '0'))}'",
            2,
        ),
        ({"a": {"t": pa.array([NEW_YEAR + 500], "timestamp[ns]")}}, "t > '2026-01-01'", 1),
        ({"a": {"site": ["a", "b"]}, "b": {"site": [np.nan]}}, "site = 'a' or site is null", 2),
        ({"a": {"user": [{"age": 3}]}, "b": {"user": [None] * 2}}, "user.age is null", 2),
    ],
)
def test_the_values_that_are_read_decide(tmp_path, files, condition, rows):
    for name, columns in files.items():
        write(tmp_path / name, columns)
    assert open_dataset(tmp_path, condition).rows == rows


def test_partitions_and_row_groups_that_are_ruled_out_are_never_read(tmp_path):
    path = write(tmp_path / "k=1/part", {"n": np.arange(100)}, row_group_size=50)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(0).dictionary_page_offset)
        file.write(b"\xff" * 100)
    (tmp_path / "k=2").mkdir()
    (tmp_path / "k=2/part").write_text("not Parquet")
    assert open_dataset(tmp_path, "k = 1 and n >= 60").rows == 40
    with pytest.raises(InputError, match="column 'n' can't be read"):
        open_dataset(tmp_path, "k = 1 and n >= 40")


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("pricee > 1", "no column 'pricee'. Did you mean 'Price'"),
        ('site = "de"', "single quotes"),
        ("n >", "no SQL condition"),
        ("n > 1; select 1", "one condition"),
        ("n > 1 limit 5", "one condition"),
        ("n > 1 union select 1", "one condition"),
        ("n > random()", "can't use random"),
        ('"at" < now()', "can't use now"),
        ('age("at") > interval 1 day', "can't use age"),
        ("n > avg(n)", "can't use avg"),
        ("n in (select 1)", "can't use subquery"),
        ("site > 5", "can't be evaluated"),
        ("n < 0", "No row of"),
        ("hour = 4", "No row of"),
    ],
)
def test_what_can_t_be_a_filter_is_refused(folder, condition, message):
    with pytest.raises(InputError, match=message):
        open_dataset(folder, condition)
