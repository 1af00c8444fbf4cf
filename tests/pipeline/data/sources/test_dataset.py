import datetime as dt

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from samples import write

from crossfuse.pipeline.config.training import DataConfig
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.features.target import Target, find_target
from crossfuse.pipeline.data.loader.split import count_split
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.train.splits import row_ranges


def column(dataset, name):
    chunks = (chunk for file, group in dataset.groups() for chunk in file.read(group, [name]))
    return [value for chunk in chunks for value in chunk[name].to_pylist()]


@pytest.fixture
def partitioned(tmp_path):
    for n, folder in enumerate(
        ["day=1/c=a%2Fb", "day=2/c=__HIVE_DEFAULT_PARTITION__", "day=3/c=d"]
    ):
        write(tmp_path / "data" / folder / "part-0", {"n": [n], "other": ["unread"]})
    for junk in ["day=1/_SUCCESS", "day=1/c=a%2Fb/.part-0.crc", "_temporary/0/part-9"]:
        (tmp_path / "data" / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / junk).write_text("not Parquet")
    return tmp_path / "data"


def test_folders_and_partitions(partitioned):
    dataset = open_dataset(partitioned)
    assert column(dataset, "n") == [0, 1, 2]
    assert column(dataset, "day") == ["1", "2", "3"]
    assert column(dataset, "c") == ["a/b", None, "d"]
    assert next(dataset.files[0].read(0, ["n"])).column_names == ["n"]


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [("day=[23]", [1, 2]), ("*", [0, 1, 2]), ("**/part-*", [0, 1, 2]), ("day=?/c=d/*", [2])],
)
def test_globs(partitioned, pattern, rows):
    assert column(open_dataset(partitioned / pattern), "n") == rows


def test_a_file_that_is_named_twice_is_read_once(partitioned, tmp_path):
    (tmp_path / "link").symlink_to(partitioned)
    dataset = open_dataset([partitioned / "day=2", partitioned, tmp_path / "link"])
    assert column(dataset, "n") == [1, 0, 2]


def test_a_footer_gives_the_types_that_are_read(tmp_path):
    query = "select uuid() as session, '{}'::json as extra, {'user': {'age': 3}} as context"
    duckdb.connect().sql(query).write_parquet(str(tmp_path / "rows"))
    (file,) = open_dataset(tmp_path / "rows").files
    assert next(file.read(0, file.columns[::-1])).schema.types == file.schema.types[::-1]


def test_a_name_that_looks_like_a_glob_is_taken_literally(tmp_path):
    assert open_dataset(write(tmp_path / "a [1].parquet", {"n": [1]})).rows == 1


def test_the_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    values = {"a": [1, 2], "b": [1, 2], "c": [1, 3]}
    a, b, c = (open_dataset(write(tmp_path / k / "f", {"n": v})) for k, v in values.items())
    assert a.fingerprint == b.fingerprint != c.fingerprint


def test_a_file_rewritten_during_the_job_is_refused(tmp_path):
    dataset = open_dataset(write(tmp_path / "f", {"n": [1, 2]}))
    assert column(dataset, "n") == [1, 2]
    write(tmp_path / "f", {"n": [1, 2, 3]})
    with pytest.raises(InputError, match="changed during the job"):
        column(dataset, "n")


@pytest.mark.parametrize(
    ("role", "first", "second", "compatible"),
    [
        ("id", [1], ["1"], True),
        ("id", [1], [1.0], True),
        ("id", ["a"], [None], True),
        ("id", ["a"], [True], False),
        ("id", ["a"], [["a"]], False),
        ("ids", [[1]], [["a"]], True),
        ("ids", [[1]], [[]], True),
        ("number", [1], [1.5], True),
        ("number", [1], ["1"], False),
        ("time", [1], [dt.date(2026, 1, 1)], False),
    ],
)
def test_types_that_change_between_files(tmp_path, role, first, second, compatible):
    write(tmp_path / "d/first", {"x": first})
    write(tmp_path / "d/second", {"x": second})
    try:
        check_columns(open_dataset(tmp_path / "d"), {"x": role})
        message = ""
    except InputError as error:
        message = str(error)
    assert (message == "") == compatible
    assert compatible or all(word in message for word in ("'x'", "d/first", "d/second"))


@pytest.mark.parametrize(
    ("labels", "named", "positive"),
    [
        ([1, 1, 0], None, "1"),
        ([1.0, 1.0, -1.0], None, "1"),
        ([True, True, False], None, "true"),
        (["Yes", "Yes", "no"], None, "Yes"),
        (["spam", "ham", "ham"], None, "spam"),
        (["ham", "spam", "ham"], "ham", "ham"),
        ([0, 1, 1], "false", "0"),
    ],
)
def test_the_positive_class(tmp_path, labels, named, positive):
    target = find_target(open_dataset(write(tmp_path / "f", {"y": labels})), "y", named)
    assert target.positive == positive
    assert target.labels(pa.record_batch({"y": labels})).tolist() == [
        y == labels[0] for y in labels
    ]


def held_out(path, time=None, share=0.2):
    dataset = open_dataset(path)
    data = DataConfig(train=[str(path)], label="y", time=time, valid_share=share)
    sides = []
    for rows in map(row_ranges(dataset, data).get, ["train", "valid"]):
        split = count_split(dataset, Target("y", "1", "0"), rows)
        chunks = (c for parts in split.strata for part in parts for c in split.read(part, ["n"]))
        sides.append({n for chunk in chunks for n in chunk["n"].to_pylist()})
        assert len(sides[-1]) == split.rows
    assert len(sides[0] | sides[1]) == len(sides[0]) + len(sides[1]) == dataset.rows
    return sides[1]


def test_the_holdout_survives_a_move_new_row_groups_and_new_files(tmp_path):
    rows = {"n": np.arange(5000), "y": np.zeros(5000)}
    before = held_out(write(tmp_path / "old/b.parquet", rows))
    write(tmp_path / "new/b.parquet", rows, row_group_size=777)
    write(tmp_path / "new/a.parquet", rows | {"n": np.arange(5000, 10_000)})
    assert len(before) == pytest.approx(1000, abs=100)
    assert {n for n in held_out(tmp_path / "new") if n < 5000} == before


@pytest.mark.parametrize(
    "spell",
    [
        lambda day: day,
        lambda day: dt.date(2026, 1, day),
        lambda day: dt.datetime(2026, 1, day, tzinfo=dt.UTC),
        lambda day: f"2026-01-{day:02}",
        lambda day: f"2026-01-{day:02}T08:00:00+01:00",
        str,
    ],
)
def test_a_time_column_holds_out_the_latest_rows(tmp_path, spell):
    days = np.random.default_rng(0).permutation(100) // 10 + 1
    times = [*(spell(int(day)) for day in days), None]
    path = write(tmp_path / "f", {"n": range(101), "t": times, "y": [0] * 101})
    assert held_out(path, "t") == set(np.flatnonzero(days >= 9))


def test_times_in_an_ambiguous_spelling_are_refused(tmp_path):
    path = write(tmp_path / "f", {"n": [0, 1], "t": ["01/02/2026", "02/01/2026"], "y": [0, 1]})
    with pytest.raises(InputError, match=r"holds '0./0./2026'"):
        held_out(path, "t")
