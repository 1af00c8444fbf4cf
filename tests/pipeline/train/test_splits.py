import numpy as np
import pyarrow as pa
import pytest
from nights import with_column
from samples import request_config, requests, write

from crossfuse import InputError
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.train.prepare import check_data


def rows_of(folder, table, *overrides):
    config = request_config(folder, valid=None, test=None)
    write(folder / "train", table, row_group_size=100)
    found = {}
    for name, split in check_data(load_config(config, overrides)).splits.items():
        chunks = [raw for parts in split.strata for p in parts for raw in split.read(p, ["time"])]
        found[name] = pa.Table.from_batches(chunks).to_pandas()
        found[name]["weight"] = np.concatenate([*map(split.weights, chunks)])
    return found


@pytest.mark.parametrize(
    "overrides",
    [[], ["data.time=time"], ["data.time=time", "data.valid_days=2", "data.test_days=2"]],
)
def test_a_group_s_rows_stay_on_one_side(tmp_path, overrides):
    table, random = requests(240), np.random.default_rng(0)
    # Each request lasts up to three hours, and its rows are scattered.
    times = table["time"].to_numpy() + random.integers(3 * 3600, size=len(table))
    table = with_column(table, "time", times).take(random.permutation(len(table)))
    splits = rows_of(tmp_path, table, *overrides).values()
    assert sum(map(len, splits)) == len(table)
    assert sum(rows["request_id"].nunique() for rows in splits) == 240
    assert min(map(len, splits)) > 0


@pytest.mark.parametrize("form", ["timestamp", "seconds", "%Y-%m-%d", "%Y%m%d"])
def test_days_count_back_from_the_newest_row(tmp_path, form):
    table = requests(240)
    times = {"timestamp": table["time"], "seconds": table["time"].cast(pa.int64())}.get(form)
    times = pa.compute.strftime(table["time"], form) if times is None else times
    days = ["data.time=time", "data.test_days=1", "data.valid_days=2", "data.train_days=4"]
    table = with_column(table, "time", times.combine_chunks())
    splits = rows_of(tmp_path, table, *days, "data.half_life_days=1")
    day = {name: rows["request_id"].str[2:].astype(int) // 24 for name, rows in splits.items()}
    assert {name: [*own.unique()] for name, own in day.items()} == {
        "train": [3, 4, 5, 6],
        "valid": [7, 8],
        "test": [9],
    }
    by_day = splits["train"]["weight"].groupby(day["train"]).mean().to_numpy()
    assert by_day[1:] / by_day[:-1] == pytest.approx(2)
    assert set(splits["valid"]["weight"]) == {1}


def test_one_wrong_date_leaves_the_other_rows_their_weights(tmp_path):
    table = requests(240)
    times, valid = table["time"].to_numpy().copy(), write(tmp_path / "valid", table)
    overrides = "data.time=time", "data.half_life_days=2", f"data.valid={valid}"
    clean = rows_of(tmp_path, table, *overrides)["train"]["weight"]
    times[0] = np.datetime64("2099")
    weights = rows_of(tmp_path, with_column(table, "time", times), *overrides)["train"]["weight"]
    assert weights.tolist() == [1, *clean[1:]]


def test_a_label_that_is_given_another_must_be_known_where_that_is_positive(tmp_path):
    table = requests(100)
    unknown = with_column(table, "bought", table["bought"].take([*range(len(table))][::-1]))
    unknown = unknown.filter(unknown["click"])
    with pytest.raises(InputError, match="'bought' is null in a row where 'click' is positive"):
        labels = "data.other_labels=[{label: bought, given: click}]"
        rows_of(tmp_path, pa.concat_tables([table, unknown]), labels)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["data.valid_days=2"], "no effect without data.time"),
        (["data.time=price", "data.valid_days=2"], "no Unix time"),
        (["data.time=time", "data.valid_days=30"], "too few rows.*valid_days"),
        (["features.request_id=id"], "can't be a feature"),
        (["data.group=null", "train.monitor=ndcg"], "needs data.group"),
        (["data.other_labels=[{label: bought, given: spend}]"], "listed before it"),
        (["data.other_labels=[{label: bought, loss: log}]"], "Remove its loss"),
        (["data.label=bought"], "null in some rows"),
        (["features.visits.target=price"], "a feature of kind id"),
        (["features.item.sharding=data_parallel"], "can't be copied"),
    ],
)
def test_what_is_refused(tmp_path, overrides, said):
    with pytest.raises(InputError, match=said):
        rows_of(tmp_path, requests(100), *overrides)
