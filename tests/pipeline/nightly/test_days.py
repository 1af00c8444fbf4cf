"""Which days there are, and when each is ready."""

from datetime import UTC, date, datetime

import pytest

from crossfuse import InputError
from crossfuse.pipeline.config.file import parse_config
from crossfuse.pipeline.nightly.days import Calendar
from crossfuse.pipeline.storage.locations import Folder

LATER = datetime(2027, 1, 1, tzinfo=UTC)
DAY = date(2026, 3, 29)


def calendar(root, *paths, **nightly):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    tree = {"name": "n", "data": {"train": str(root), "label": "y"}, "nightly": nightly}
    return Calendar(parse_config(tree, [], "the test"))


@pytest.mark.parametrize(
    ("pattern", "folder"),
    [(None, "date=2026-03-29"), ("dt=%Y%m%d", "dt=20260329"), ("%Y/%m/%d/", "2026/03/29")],
)
def test_a_day_is_ready_with_its_marker(tmp_path, pattern, folder):
    days = calendar(tmp_path, f"{folder}/hour=1/part", "_tmp/part", "notes.txt", pattern=pattern)
    assert list(days.days(LATER)) == [DAY]
    assert days.days(LATER)[DAY].awaits == f"{tmp_path}/{folder} has no _SUCCESS"
    (tmp_path / folder / "_SUCCESS").touch()
    assert days.days(LATER)[DAY].awaits is None


@pytest.mark.parametrize(("zone", "awaits"), [("UTC", "hour 02 of"), ("Europe/Paris", None)])
def test_every_hour_that_the_day_has_needs_a_marker(tmp_path, zone, awaits):
    # In Paris the clocks skipped 02:00 on this day.
    markers = [f"2026-03-29/{hour:02}/_SUCCESS" for hour in range(24) if hour != 2]
    day = calendar(tmp_path, *markers, pattern="%Y-%m-%d/%H", time_zone=zone).days(LATER)[DAY]
    assert (day.awaits and day.awaits[:10], len(day.folders)) == (awaits, 23)


def test_the_label_delay_counts_from_the_end_of_the_day_in_its_zone(tmp_path):
    options = {"marker": "none", "time_zone": "Asia/Tokyo", "label_delay_hours": 30}
    days = calendar(tmp_path, "date=2026-03-29/part", **options)
    early, due = datetime(2026, 3, 30, 20, 59, tzinfo=UTC), datetime(2026, 3, 30, 21, tzinfo=UTC)
    assert days.days(early)[DAY].awaits == "its labels settle at 2026-03-31 06:00 JST"
    assert days.days(due)[DAY].awaits is None
    assert days.default_date(due) == DAY


def test_yesterday_is_the_zone_s(tmp_path):
    now = datetime(2026, 3, 30, 3, tzinfo=UTC)
    assert calendar(tmp_path).default_date(now) == DAY
    assert calendar(tmp_path, time_zone="America/New_York").default_date(now) == date(2026, 3, 28)


def test_a_stamp_follows_the_data_files_alone(tmp_path):
    days = calendar(tmp_path, "date=2026-03-29/part", "date=2026-03-28/part", first_day=DAY)
    (before,) = days.days(LATER).values()
    (tmp_path / "date=2026-03-29/_SUCCESS").touch()
    assert days.days(LATER)[DAY].stamp == before.stamp
    (tmp_path / "date=2026-03-29/part").write_text("more")
    assert days.days(LATER)[DAY].stamp != before.stamp


@pytest.mark.parametrize("pattern", ["date=%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%d/%H"])
def test_only_the_folders_from_a_day_on_are_listed(tmp_path, monkeypatch, pattern):
    dates = [date(2025, 12, 31), date(2026, 3, 28), DAY]
    paths = [f"{day:{pattern}}/part" for day in dates]
    days = calendar(tmp_path, *paths, "2027", "_tmp/part", pattern=pattern)
    every, listed, files = days.days(LATER), [], Folder.files
    monkeypatch.setattr(Folder, "files", lambda folder: listed.append(folder) or files(folder))
    assert days.days(LATER, dates[1]) == {day: every[day] for day in dates[1:]}
    assert len(listed) == 2
    assert [*days.days(LATER, date(2026, 6, 1))] == [DAY]


@pytest.mark.parametrize("days", ["saturdy", 5, ["2026-13-01"]])
def test_days_off_are_weekdays_or_dates(tmp_path, days):
    with pytest.raises(InputError, match="give weekdays and dates"):
        calendar(tmp_path, days_off=days)


def test_another_layout_is_named(tmp_path):
    with pytest.raises(InputError, match=r"such as dt=20260329/part.*nightly\.pattern"):
        calendar(tmp_path, "dt=20260329/part").days(LATER)


@pytest.mark.parametrize("pattern", ["%Y-%m", "date={date}", "%H/%Y%m%d", "%Y%m%d%d", "%Q"])
def test_a_pattern_must_name_one_day(tmp_path, pattern):
    with pytest.raises(InputError, match="%Y, %m and %d"):
        calendar(tmp_path, pattern=pattern)
