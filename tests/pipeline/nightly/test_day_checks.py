"""A day against the days before it."""

import shutil
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable, write_deltalake
from samples import write, write_config

from crossfuse.jobs.demos.clicks import drifting_clicks, write_day
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.config.nightly import ChecksConfig
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.sources import scans
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.nightly.checks import check_day, softened
from crossfuse.pipeline.nightly.day_status import DayStatuses
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.nightly.decisions import decide, read_decisions
from crossfuse.pipeline.nightly.summary import summarise
from crossfuse.pipeline.storage.locations import Folder

FIRST = date(2026, 1, 1)
KINDS = dict.fromkeys(["user_id", "item_id", "site", "device"], "id")
KINDS |= dict.fromkeys(["position", "price"], "number")
FEATURES = {column: FeatureConfig(kind=kind) for column, kind in KINDS.items()}


def summary(root, number, rows, seed=0, change=lambda table: table):
    day = FIRST + timedelta(number)
    folder = write_day(root, day, change(drifting_clicks(FIRST, day, rows, seed)))
    return summarise(day, open_dataset(folder), Target("click", "1", "0"), FEATURES)


def changing(column, change):
    return lambda table: table.drop_columns(column).append_column(column, change(table[column]))


def findings(day, recent, **settings):
    config = ChecksConfig(**settings)
    return softened(check_day(day, recent, list(FEATURES), config)[0], config)


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return [summary(tmp_path_factory.mktemp("week"), number, 5000) for number in range(7)]


def test_a_day_s_summary_is_the_same_from_many_tasks(tmp_path, week, monkeypatch):
    rows = drifting_clicks(FIRST, FIRST, 5000, 0)
    dataset = open_dataset(write(tmp_path / "day", rows, row_group_size=500))
    monkeypatch.setattr(scans, "TASK_ROWS", 1)
    found = summarise(FIRST, dataset, Target("click", "1", "0"), FEATURES)
    for column, values in week[0].features.items():
        np.testing.assert_equal(asdict(found.features[column]), asdict(values))


def test_an_accepted_day_stays_so_when_compacted_and_not_when_changed(tmp_path):
    def add(number, seed, rows=2000):
        table = drifting_clicks(FIRST, day := FIRST + timedelta(number), rows, seed)
        if day == odd:
            table = changing("price", lambda prices: pc.multiply(prices, 100))(table)
        table = table.append_column("date", pa.repeat(day, rows))
        write_deltalake(tmp_path / "table", table, partition_by="date", mode="append")

    def is_good(accept=()):
        days = Calendar(config).days(datetime(2026, 2, 1, tzinfo=UTC))
        decide(state, days, [], accept)
        statuses = DayStatuses(
            state, config, Target("click", "1", "0"), days, read_decisions(state)
        )
        statuses.check(days, None)
        return statuses.is_good(odd)

    odd, state = FIRST + timedelta(3), Folder(str(tmp_path / "state"))
    for seed, number in enumerate([0, 1, 2, 3, 3]):
        add(number, seed)
    config = load_config(write_config(tmp_path, KINDS, train=str(tmp_path / "table")))
    assert not is_good() and is_good(accept=[odd])
    assert DeltaTable(tmp_path / "table").optimize.compact()["numFilesRemoved"] == 2
    assert is_good() and is_good()
    add(3, seed=5)
    assert not is_good()


@pytest.mark.parametrize("rows", [60, 400, 5000, 50_000])
def test_ordinary_days_pass_at_any_size(tmp_path, rows):
    for seed in range(5):
        days = [summary(tmp_path, number, rows, seed) for number in range(5)]
        found = [f for n in range(1, 5) for f in findings(days[n], days[:n])]
        assert [finding.text for finding in found if finding.level == "stop"] == []


FAULTS = {
    "flipped labels": (changing("click", lambda v: pc.equal(v, 0)), "label_rate", "click"),
    "no clicks": (changing("click", lambda v: pc.multiply(v, 0)), "label_rate", "click"),
    "a tenth of the rows": (lambda table: table.slice(0, 500), "rows", None),
    "a null column": (changing("site", lambda v: pa.nulls(len(v))), "nulls", "site"),
    "cents": (changing("price", lambda v: pc.multiply(v, 100)), "drift", "price"),
    "a stuck value": (
        changing("price", lambda v: pa.array(np.full(len(v), 20.0))),
        "drift",
        "price",
    ),
    "respelt ids": (changing("site", pc.utf8_upper), "unseen", "site"),
    "a lost column": (lambda table: table.drop_columns("price"), "schema", "price"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_the_day_and_names_its_column(tmp_path, week, fault):
    change, check, column = FAULTS[fault]
    (stop,) = (
        f for f in findings(summary(tmp_path, 7, 5000, 0, change), week) if f.level == "stop"
    )
    assert (stop.check, stop.column) == (check, column)
    assert (repr(column) if column else "500 rows, against 5,000") in stop.text


def visits(root, number, change=lambda table: table):
    """Thirty visits of a hundred rows. A visit has one user, device and taste for clicking."""
    day, random = FIRST + timedelta(number), np.random.default_rng(number)
    visit, rows = np.arange(30).repeat(100), drifting_clicks(FIRST, day, 3000)
    for column in ("user_id", "device", "position"):
        rows = changing(column, lambda values: values.take(visit))(rows)
    clicks = (random.random(3000) < random.beta(1, 6, 30)[visit]).astype(int)
    rows = changing("click", lambda _: [clicks])(rows).append_column("visit", [visit + 1])
    return day, open_dataset(write_day(root, day, change(rows))), Target("click", "1", "0")


def test_rows_that_come_in_groups_count_as_their_groups(tmp_path):
    days = [visits(tmp_path, number) for number in range(12)]

    def alarms(group):
        found = [summarise(*day, FEATURES, group) for day in days]
        return [f.text for n in range(1, 12) for f in findings(found[n], found[:n][-7:])]

    assert alarms(None) and alarms("visit") == []
    week = [summarise(*day, FEATURES, "visit") for day in days[-7:]]
    for fault in ("flipped labels", "no clicks", "a null column", "cents", "respelt ids"):
        change, *cause = FAULTS[fault]
        first, *_ = findings(summarise(*visits(tmp_path, 12, change), FEATURES, "visit"), week)
        assert [first.check, first.column, first.level] == [*cause, "stop"]


def test_a_change_that_is_usual_for_its_column_is_not_reported(tmp_path, week):
    day = summary(tmp_path, 7, 9000)

    def levels(usual, days):
        history = [{"rows ": usual}] * days
        return [f.level for f in check_day(day, week, [], ChecksConfig(), history).findings]

    assert levels(0.1, 10) == levels(0.4, 2) == ["warning"]
    assert levels(0.4, 10) == []
    assert check_day(day, week, [], ChecksConfig()).changes["rows "] == pytest.approx(np.log(1.8))


def test_a_new_column_and_a_busy_day_only_warn(tmp_path, week):
    day = summary(tmp_path, 7, 20_000, 0, lambda table: table.append_column("new", table["site"]))
    assert [(f.check, f.level) for f in findings(day, week)] == [
        ("schema", "warning"),
        ("rows", "warning"),
    ]


def test_the_config_can_soften_a_check_or_leave_a_column_out(tmp_path, week):
    day = summary(tmp_path, 7, 5000, 0, FAULTS["cents"][0])
    assert [finding.level for finding in findings(day, week, warn_only="drift")] == ["warning"]
    assert findings(day, week, ignore="price") == []


def test_a_release_that_has_rolled_out_is_not_a_stuck_value(tmp_path):
    def release(number, *names):
        values = pa.array(list(names) * (5000 // len(names)))
        return summary(tmp_path, number, 5000, 0, changing("device", lambda _: values))

    recent = [release(0, "v1"), release(1, "v1", "v2")]
    assert [finding.level for finding in findings(release(2, "v2"), recent)] == ["warning"]


@pytest.mark.parametrize("source", [0, 1], ids=["yesterday's", "its own"])
def test_a_copy_of_a_file_stops_the_day(tmp_path, source):
    days = [summary(tmp_path, number, 5000) for number in range(2)]
    shutil.copy(days[source].files[0].path, days[1].files[0].path + ".again")
    (stop,) = (f for f in findings(summary(tmp_path, 1, 5000), days[:1]) if f.level == "stop")
    assert stop.text.startswith("5,000 of 10,000 rows are repeats")
