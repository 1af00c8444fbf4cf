import datetime as dt
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from lakes import (
    delete_by_position,
    delete_by_vector,
    delta_commit,
    delta_rows,
    iceberg_catalog,
    rename_in_delta,
)
from samples import write

from crossfuse.pipeline.data.features.row_hashes import contents_fingerprint
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.errors import InputError


def batch(start, stop):
    n = np.arange(start, stop)
    places = np.array(["de", "a b/c%", None])[n % 3]
    return pa.table(
        {
            "n": n,
            "price": n / 4,
            "user": [{"age": int(own % 7), "tags": [f"t{own % 5}"]} for own in n],
            "place": pa.array(places.tolist(), pa.string()),
            "date": [dt.date(2026, 1, 1 + int(own % 2)) for own in n],
        }
    )


def rows_of(dataset, columns=None):
    columns = columns or sorted(dataset.columns)
    rows = [row for _, raw in dataset.chunks(columns) for row in raw.to_pylist()]
    assert len(rows) == dataset.rows
    return as_texts(rows)


def values_of(dataset):
    return contents_fingerprint(dataset, dataset.columns)


def as_texts(rows):
    return sorted(str([(name, str(row[name])) for name in sorted(row)]) for row in rows)


def test_a_delta_table_gives_its_live_rows_and_a_pin_keeps_them(tmp_path):
    root, parts = tmp_path / "my table", {"partition_by": ["place", "date"]}
    write_deltalake(root, batch(0, 50), **parts)
    write_deltalake(root, batch(100, 160), mode="overwrite", **parts)
    write_deltalake(
        root, batch(200, 230).append_column("new", [[1] * 30]), mode="append", schema_mode="merge"
    )
    DeltaTable(root).delete("n % 4 = 0")
    before = open_dataset(root)
    assert rows_of(before) == as_texts(delta_rows(root).flatten().to_pylist())

    DeltaTable(root).optimize.compact()
    compacted = open_dataset(root)
    assert compacted.fingerprint != before.fingerprint
    assert values_of(compacted) == values_of(before)
    kept = [row for row in delta_rows(root).flatten().to_pylist() if row["price"] > 30]
    assert rows_of(open_dataset(root, "price > 30")) == as_texts(kept)
    DeltaTable(root).update({"price": "price + 1"}, predicate="n = 101")
    assert values_of(open_dataset(root)) != values_of(before)
    assert before.pins == {str(root): f"{root}@v3"}
    assert open_dataset(f"{root}@v3").fingerprint == before.fingerprint


@pytest.mark.parametrize(
    ("holding", "value"),
    [
        (pa.list_, ["a", None]),
        (pa.large_list, ["a"]),
        (lambda text: pa.list_(text, 2), ["a", "b"]),
        (lambda text: pa.list_(pa.list_(text)), [["a"], []]),
        (lambda text: pa.map_(text, text), [("a", "b")]),
    ],
)
def test_texts_that_a_rewrite_stored_as_views_are_filtered_at_any_depth(tmp_path, holding, value):
    path = write(
        tmp_path / "d", {"n": [1, 2], "c": pa.array([value] * 2, holding(pa.string_view()))}
    )
    assert rows_of(open_dataset(path, "n = 2")) == as_texts([{"n": 2, "c": value}])


def test_deletion_vectors_are_honoured_with_and_without_a_filter(tmp_path):
    root = tmp_path / "t 1"
    write_deltalake(root, batch(0, 40), configuration={"delta.enableDeletionVectors": "true"})
    whole = open_dataset(root)
    delete_by_vector(root, [0, 7, 39])
    assert len(delta_rows(root)) == 37
    assert rows_of(open_dataset(root)) == as_texts(delta_rows(root).flatten().to_pylist())
    assert open_dataset(root).fingerprint != whole.fingerprint
    assert open_dataset(root, "n < 10").rows == 8


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_s_renamed_columns_have_their_new_names(tmp_path, mode):
    mapping = {"delta.columnMapping.mode": mode}
    write_deltalake(tmp_path, batch(0, 9), partition_by=["place"], configuration=mapping)
    rename_in_delta(tmp_path, {"n": "price", "price": "n", "user": "visitor"})
    expected = batch(0, 9).rename_columns(["price", "n", "visitor", "place", "date"]).flatten()
    assert rows_of(open_dataset(tmp_path)) == as_texts(expected.to_pylist())
    assert open_dataset(tmp_path, "visitor.age = 1 and price > 1").rows == 1


def test_an_iceberg_table_gives_its_live_rows_under_today_s_names(tmp_path, monkeypatch):
    from pyiceberg.catalog import _ENV_CONFIG
    from pyiceberg.transforms import DayTransform
    from pyiceberg.types import DoubleType

    table = iceberg_catalog(tmp_path).create_table("ads.clicks", batch(0, 1).schema)
    with table.update_spec() as spec:
        spec.add_identity("place").add_field("date", DayTransform())
    table.append(batch(0, 50))
    table.overwrite(batch(100, 160))
    table.delete("n < 110")
    with table.update_schema() as schema:
        schema.delete_column("price").rename_column("n", "number").rename_column(
            "user.age", "years"
        )
    with table.update_schema() as schema:
        schema.add_column("price", DoubleType())
    delete_by_position(table, [0, 2])
    root, expected = tmp_path / "ads/clicks", table.scan().to_arrow().flatten()
    assert len(expected) == 48 == expected["price"].null_count
    dataset = open_dataset(root)
    assert rows_of(dataset) == as_texts(expected.to_pylist())

    monkeypatch.setattr(
        _ENV_CONFIG, "config", {"catalog": {"lake": {"uri": f"sqlite:///{tmp_path}/catalog.db"}}}
    )
    assert open_dataset("iceberg://lake/ads.clicks").fingerprint == dataset.fingerprint
    table.delete("number < 150")
    assert (
        rows_of(open_dataset(dataset.pins[str(root)]))
        == rows_of(dataset)
        != rows_of(open_dataset(root))
    )
    with pytest.raises(InputError, match="files of an Iceberg table"):
        open_dataset(root / "data")
    delete_by_position(table, [1], content="EQUALITY_DELETES")
    with pytest.raises(InputError, match="equality deletes"):
        open_dataset(root)


@pytest.mark.parametrize("where", ["", "t/place=de", "t/*/*.parquet", "*"])
def test_a_table_is_never_read_as_a_plain_folder(tmp_path, where):
    write_deltalake(tmp_path / "t", batch(0, 9), partition_by=["place"])
    with pytest.raises(InputError, match=f"files of a Delta table.*{tmp_path}/t\\."):
        open_dataset(tmp_path / where)


def test_what_can_t_be_read_is_refused_by_name(tmp_path, monkeypatch):
    write(tmp_path / "hudi/day=1/a.parquet", batch(0, 3))
    (tmp_path / "hudi/.hoodie").mkdir()
    for location in ("hudi", "hudi/day=1"):
        with pytest.raises(InputError, match="is a Hudi table"):
            open_dataset(tmp_path / location)

    write_deltalake(root := tmp_path / "delta", batch(0, 3))
    with pytest.raises(InputError, match=r"no version 9\. Its latest is 0"):
        open_dataset(f"{root}@v9")
    features = {"readerFeatures": ["telepathy"], "writerFeatures": ["telepathy"]}
    delta_commit(root, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(InputError, match="telepathy"):
        open_dataset(root)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"crossfuse\[delta\]"):
        open_dataset(root)


def test_labels_that_swap_places_are_other_contents(tmp_path):
    for name, order in {"a": ["click", "buy"], "b": ["buy", "click"]}.items():
        write_deltalake(tmp_path / name, pa.table([[0, 1, 1], [0, 0, 1]], order))
    assert values_of(open_dataset(tmp_path / "a")) != values_of(open_dataset(tmp_path / "b"))


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_partition_s_time_is_compared_as_a_time(tmp_path, kind):
    hours = [dt.datetime(2026, 1, 1, hour, tzinfo=dt.UTC) for hour in range(0, 24, 4)]
    rows = pa.table({"n": range(6), "ts": hours})
    if kind == "delta":
        write_deltalake(location := tmp_path, rows, partition_by=["ts"])
    else:
        table = iceberg_catalog(tmp_path).create_table("ads.clicks", rows.schema)
        with table.update_spec() as spec:
            spec.add_identity("ts")
        table.append(rows)
        location = table.metadata_location
    assert open_dataset(location, "ts >= '2026-01-01 16:00:00'").rows == 2
    assert open_dataset(location, "ts < '2026-01-01 07:00:00-05'").rows == 3


def test_a_table_s_file_that_is_rewritten_in_place_is_refused(tmp_path):
    write_deltalake(tmp_path, batch(0, 30))
    dataset = open_dataset(tmp_path)
    write(Path(dataset.files[0].path), batch(30, 60))
    with pytest.raises(InputError, match="rewritten outside its table's log"):
        rows_of(dataset)
