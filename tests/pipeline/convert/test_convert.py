import bz2
import datetime as dt
import gzip
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossfuse
from crossfuse.pipeline.convert import delimited, parts, source
from crossfuse.pipeline.data.sources.dataset import open_dataset

ADULT = Path(crossfuse.__file__).parent / "jobs/demos/data/adult.parquet"


@pytest.fixture
def convert(tmp_path):
    def convert(contents, name="in.csv", **options):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        crossfuse.convert(tmp_path / name, tmp_path / "out", force=True, **options)
        return pq.read_table(tmp_path / "out", partitioning=None)

    return convert


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 2000)


@pytest.fixture(scope="module")
def adult():
    frame = pd.read_parquet(ADULT).head(2000)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.index % 300, "D")
    return frame.assign(day=days, rate=frame["age"] * 37.25, town="São Paulo")


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


SPELLINGS = {
    "semicolons": lambda f: (csv(f, sep=";"), "in.csv"),
    "decimal commas": lambda f: (csv(f, sep=";", decimal=","), "in.csv"),
    "tabs": lambda f: (csv(f, sep="\t"), "no-extension"),
    "quotes": lambda f: (csv(f, quoting=1), "in.csv"),
    "spaces": lambda f: (csv(f).replace(",", ", "), "in.csv"),
    "a mark and Windows line ends": lambda f: ("\ufeff" + csv(f, lineterminator="\r\n"), "in.csv"),
    "blank rows": lambda f: (csv(f).replace("\n", "\n\n  \n" + "," * 17 + "\n", 9), "in.csv"),
    "a row of units": lambda f: (csv(f).replace("\n", "\n-,,-" + "," * 15 + "\n", 1), "in.csv"),
    "a title": lambda f: ("Census extract, 1994\n\n" + csv(f), "in.csv"),
    "a padded title": lambda f: ("Census" + ";" * 17 + "\n" + csv(f, sep=";"), "in.csv"),
    "joined files": lambda f: (csv(f[:700]) + csv(f[700:]), "in.csv"),
    "day first": lambda f: (csv(f, date_format="%d/%m/%Y"), "in.csv"),
    "month first": lambda f: (csv(f, date_format="%m/%d/%y"), "in.csv"),
    "month names": lambda f: (csv(f, date_format="%d %b %Y"), "in.csv"),
    "gzip": lambda f: (gzip.compress(csv(f).encode()), "IN.CSV.GZ"),
    "bzip2": lambda f: (bz2.compress(csv(f).encode()), "in.csv.bz2"),
    "zstd": lambda f: (pa.compress(csv(f).encode(), "zstd", asbytes=True), "in.csv.zst"),
    "JSON Lines": lambda f: (
        f.astype({"day": str}).to_json(orient="records", lines=True),
        "in.jsonl",
    ),
}


@pytest.mark.parametrize("text_format", SPELLINGS)
def test_every_spelling_gives_the_same_table(convert, adult, text_format):
    expected = pa.table(adult.assign(day=adult["day"].dt.date)).to_pydict()
    found = convert(*SPELLINGS[text_format](adult))
    assert found.to_pydict() == expected
    assert [str(found[c].type) for c in ("age", "day", "rate")] == [
        "int64",
        "date32[day]",
        "double",
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_takes_a_flag(convert, adult, encoding):
    with pytest.raises(crossfuse.InputError, match="--encoding"):
        convert(csv(adult).encode(encoding))
    assert convert(csv(adult).encode(encoding), encoding=encoding) == convert(csv(adult))


UTC = dt.UTC


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "12"], ["007", "12"]),
        (["9223372036854775807", "", "-1"], [2**63 - 1, None, -1]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["18446744073709551615", "-1"], ["18446744073709551615", "-1"]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["17000000000000001.0", "17000000000000002.00"], [17000000000000001, 17000000000000002]),
        (["17000000000000001.0", "5.0"], ["17000000000000001.0", "5.0"]),
        (["68e12345", "12345678"], ["68e12345", "12345678"]),
        (["1e+05", "NA", "2.5", "\\N"], [1e5, None, 2.5, None]),
        (["#DIV/0!", "2"], [None, 2]),
        (["NA", "US"], ["NA", "US"]),
        (["TRUE", "false", ""], [True, False, None]),
        (['"1,234.5"', "7"], [1234.5, 7.0]),
        (["1.234", "2.000"], [1.234, 2.0]),
        (['"1,2,3"', "4"], ["1,2,3", "4"]),
        (["2024-02-30", "2024-01-01"], ["2024-02-30", "2024-01-01"]),
        (
            ["2024-01-31 14:05", "2024-02-01"],
            [dt.datetime(2024, 1, 31, 14, 5), dt.datetime(2024, 2, 1)],
        ),
        (["1/31/2024 2:05 PM"], [dt.datetime(2024, 1, 31, 14, 5)]),
        (
            ["2024-01-31T14:05+02:00", "2024-01-31 14:05:00 -0100", "2024-01-31 14:05:00 UTC"],
            [dt.datetime(2024, 1, 31, hour, 5, tzinfo=UTC) for hour in (12, 15, 14)],
        ),
        (['"two\r\nlines, ""quoted"""', "=1+1"], ['two\nlines, "quoted"', "=1+1"]),
    ],
)
def test_values(convert, cells, expected):
    found = convert("n,x\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))["x"]
    assert [(type(v), v) for v in found.to_pylist()] == [(type(v), v) for v in expected]


@pytest.mark.parametrize(
    ("text", "words", "options", "expected"),
    [
        ("n,x\n1,01/02/2024\n", "--date-format", {"date_format": "%d/%m/%Y"}, dt.date(2024, 2, 1)),
        ("n;x\n1;1.234\n", "--decimal", {"decimal": ","}, 1234),
        ('n,x\n1,"1,234"\n', "--decimal", {"decimal": "."}, 1234),
        ('n,x\n1,"3,7"\n', "--text x", {"text": ["x"]}, "3,7"),
        ("1,a\n2,b\n", "--columns", {"columns": ["n", "x"]}, "a"),
        ("ham\thi\nham\tyo\n", "--columns", {"columns": ["n", "x"]}, "hi"),
        ("0,a\nNA,b\n3,c\n", "--columns", {"columns": ["n", "x"]}, "a"),
        ("2024-01-01,a\n2024-01-02,b\n", "--columns", {"columns": ["n", "x"]}, "a"),
        ("Clicks,January\nn,x\n1,a\n2,b\n", "--header-line N", {"header_line": 2}, "a"),
        ("n,x\n1,24/01/15\n", "--date-format", {"date_format": "%y/%m/%d"}, dt.date(2024, 1, 15)),
        ("2019,x\n1,a\n", "--header-line 1", {"header_line": 1}, "a"),
        ('n,x\n1,"a\n2,b\n3,c\n', "--no-quotes", {"quotes": False}, '"a'),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_flag(convert, text, words, options, expected):
    with pytest.raises(crossfuse.InputError, match=words):
        convert(text)
    assert convert(text, **options)["x"][0].as_py() == expected


@pytest.mark.parametrize(
    ("text", "flag", "options", "expected"),
    [
        ("n,x\n1,101 205\n2,333\n", "--text x", {"text": ["x"]}, ["101 205", "333"]),
        ('n\tx\n1\t"a\n2\tb"\n3\tc\n', "--no-quotes", {"quotes": False}, ['"a', 'b"', "c"]),
    ],
)
def test_a_doubtful_reading_warns_with_the_flag(convert, caplog, text, flag, options, expected):
    assert convert(text, **options)["x"].to_pylist() == expected
    assert not caplog.text
    convert(text)
    assert flag in caplog.text


def test_an_option_without_effect_is_refused(convert):
    with pytest.raises(crossfuse.InputError, match="No column is all in"):
        convert("n,x\n1,20240115\n", date_format="%Y%m%d")
    with pytest.raises(crossfuse.InputError, match="no effect"):
        convert('{"x": 1}\n', "in.jsonl", decimal=",")


def test_an_empty_object_is_null(convert, small_chunks):
    text = '{"n": 1, "m": {}}\n' * 300 + '{"n": 2, "m": {"a": 3}}\n'
    assert convert(text, "in.jsonl").to_pylist()[-2:] == [{"n": 1, "m.a": None}, {"n": 2, "m.a": 3}]


def test_one_column_settles_another(convert):
    found = convert("a;b;c;d\n1,5;1.234;01/02/2024;13/02/2024\n2,25;2.000;01/03/2024;01/03/2024\n")
    assert [*found.to_pylist()[0].values()] == [
        1.5,
        1234,
        dt.date(2024, 2, 1),
        dt.date(2024, 2, 13),
    ]


def test_a_type_that_changes_late(convert, small_chunks, caplog):
    rows = [f"{n},{n},{n},\n" for n in range(3000)] + ["A7,0.5,007,2024-01-01\n"]
    found = convert("code,price,zip,day\n" + "".join(rows)).to_pylist()
    assert found[5] == {"code": "5", "price": 5.0, "zip": "5", "day": None}
    assert found[-1] == {"code": "A7", "price": 0.5, "zip": "007", "day": dt.date(2024, 1, 1)}
    assert [r.message[:31] for r in caplog.records] == ["'code' is kept as text, because"]


LONG = "a,b\n" + "1,2\n" * 5000


@pytest.mark.parametrize(
    ("contents", "name", "words"),
    [
        (LONG + "3\n4,5\n", "in.csv", r"line 5,002 \('3'\) has fewer"),
        ("Title\n" + LONG + "3,4,5\n", "in.csv", r"line 5,003 .* has more"),
        (LONG + '3,"4\n5,6\n', "in.csv", "quote"),
        (gzip.compress(LONG.encode() * 50)[:-30], "in.csv.gz", "to its end"),
        (LONG.encode() + b"\xe9,1\n", "in.csv", "--encoding"),
        ("a,a\n1,2\n", "in.csv", "two columns are called 'a'"),
        ("a,b\n", "in.csv", "no rows"),
        ("", "in.csv", "no rows"),
        ("PK", "in.xlsx", "Save it as CSV"),
        ('{"a": 1}\n\n{"a": \n', "in.jsonl", "line 3"),
        ('{"a": 1}\n[1]\n', "in.jsonl", "line 2"),
        ('[{"a": 1}]', "in.json", "one JSON array"),
        ('{"a": 1}\n{"a": [1]}\n', "in.jsonl", "one way"),
        ('{"a": 1}\n' * 999 + '{"a": {"b": 1}}\n', "in.jsonl", "one way"),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "in.jsonl", "limit of 32"),
        ("a,b\n1," + "x" * (1 << 20) + "y\n", "in.csv", "limit is 1,048,576"),
        (",".join(f"c{n}" for n in range(10_001)) + "\n", "in.csv", "limit is 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_failure_names_its_cause_and_leaves_the_old_output(
    convert, tmp_path, small_chunks, contents, name, words
):
    before = convert("x\n1\n", "old.csv")
    with pytest.raises(crossfuse.InputError, match=f"{name}.*{words}"):
        convert(contents, name)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([name, "old.csv", "out"])
    assert pq.read_table(tmp_path / "out") == before


def test_json_that_is_nested_and_uneven(convert, small_chunks):
    rows = [{"id": 2**64 - 1, "user": None, "tags": []}] * 200
    rows += [{"id": "7", "user": {"age": 30, "a/b": True}, "tags": [1, None], "late": " x"}]
    found = convert("".join(json.dumps(row) + "\n" for row in rows), "in.ndjson").to_pylist()
    assert found[0] == {"id": 2**64 - 1, "tags": []} | dict.fromkeys(
        ["user.age", "user.a/b", "late"]
    )
    assert found[-1] == {"id": 7, "tags": [1, None], "user.age": 30, "user.a/b": True, "late": " x"}


def test_criteo_has_no_header(convert):
    row = "\t".join(["1", "", "-2", *["5"] * 11, "00000007", "", *["68fd1e64"] * 24]) + "\n"
    found = convert(row * 3, "day_0").to_pylist()
    assert (len(found), len(found[0])) == (3, 40)
    assert [found[0][c] for c in ("label", "I1", "I2", "C1", "C26")] == [
        1,
        None,
        -2,
        "00000007",
        "68fd1e64",
    ]


def test_days(tmp_path, monkeypatch, small_chunks):
    monkeypatch.setattr(parts, "OPEN_FILES", 2)
    monkeypatch.setattr(parts, "HELD_BYTES", 1000)
    path, days = tmp_path / "in.csv", tmp_path / "days"
    path.write_text("n,at\n" + "".join(f"{n},2026-01-0{1 + n % 3}T23:30:00Z\n" for n in range(900)))
    result = crossfuse.convert(path, days, time="at", time_zone="Asia/Tokyo")
    assert result.days == ["2026-01-02", "2026-01-03", "2026-01-04"]
    assert pq.read_table(days / "date=2026-01-03")["n"].to_pylist() == [*range(1, 900, 3)]
    assert (days / "date=2026-01-03/_SUCCESS").exists()

    path.write_text("n,at\n1,2026010100\n2,2026010223\n")
    with pytest.raises(crossfuse.InputError, match="--date-format"):
        crossfuse.convert(path, days, time="at")
    path.write_text("n,at\n1,26010100\n2,26010223\n")
    with pytest.raises(crossfuse.InputError, match="no Unix time"):
        crossfuse.convert(path, days, time="at")
    with pytest.raises(crossfuse.InputError, match="date=2026-01-02 exists"):
        crossfuse.convert(path, days, time="at", date_format="%y%m%d%H")
    assert open_dataset(days).rows == 900
    crossfuse.convert(path, days, time="at", date_format="%y%m%d%H", force=True)
    assert open_dataset(days).rows == 602
    path.write_text("n,at\n1,1767225600\n2,\n")
    with pytest.raises(crossfuse.InputError, match="belong to no day"):
        crossfuse.convert(path, tmp_path / "other", time="at")


def test_a_folder_of_files_becomes_parts_of_a_good_size(tmp_path, monkeypatch, small_chunks):
    monkeypatch.setattr(parts, "GROUP_ROWS", 500)
    monkeypatch.setattr(parts, "FILE_BYTES", 8000)
    for name, text in {
        "c=de/0.csv": "n,m\n" + "".join(f"{n},x\n" for n in range(5000)),
        "c=fr/0.csv": "m;n\ny;0.5\n",
        "_SUCCESS": "",
    }.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert crossfuse.convert(tmp_path / "in", tmp_path / "out").files > 2
    found = pq.read_table(tmp_path / "out")
    assert found["n"].to_pylist() == [*range(5000), 0.5]
    assert found["c"].to_pylist() == ["de"] * 5000 + ["fr"]


def test_it_replaces_only_its_own_output(tmp_path):
    (path := tmp_path / "in.csv").write_text("a,b\n1,2\n")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    for output, words in {
        tmp_path: "holds the input",
        tmp_path / "mine": "not as `convert`",
    }.items():
        with pytest.raises(crossfuse.InputError, match=words):
            crossfuse.convert(path, output, force=True)
    crossfuse.convert(path, tmp_path / "new/one.parquet")
    assert pq.read_metadata(tmp_path / "new/one.parquet").num_rows == 1
    with pytest.raises(crossfuse.InputError, match="--force"):
        crossfuse.convert(path, tmp_path / "new/one.parquet")


@settings(max_examples=20)
@given(
    st.lists(
        st.text("ab,;|\"\t\n'é", max_size=6).map(lambda text: f"x{text}x"), min_size=1, max_size=8
    ),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives(tmp_path_factory, texts, delimiter):
    folder, rows = tmp_path_factory.mktemp("any"), {"n": [*range(len(texts))], "text": texts}
    pd.DataFrame(rows).to_csv(folder / "in", sep=delimiter, index=False)
    crossfuse.convert(folder / "in", folder / "out")
    assert pq.read_table(folder / "out").to_pydict() == rows
