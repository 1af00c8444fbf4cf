"""Seven real days with 287 clicks among them (ZOZO's Open Bandit Dataset, Saito et al. 2020)."""

import os
from pathlib import Path

import pytest

import crossfuse

# Folders date=2019-11-24 to date=2019-11-30, each with Parquet and a marker.
DAYS = Path(os.environ.get("OPEN_BANDIT") or Path(__file__).parents[3] / "shared/data/open_bandit")


@pytest.mark.skipif(not DAYS.exists(), reason="OPEN_BANDIT names no folder of days")
def test_there_is_no_false_alarm_and_no_false_confidence(scheduler):
    crossfuse.init(DAYS, "click", scheduler.config)
    nights = scheduler.run("2019-11-30", "--since", "2019-11-24")["nights"]
    assert [night["date"] for night in nights] == [f"2019-11-{day}" for day in range(24, 31)]
    for night in nights:
        print(night["date"], night["status"], night["reason"])
        assert night["status"] in ("promoted", "rejected")
        report = Path(night["report"].removeprefix("file://")).read_text()
        assert 0 < report.index("Too few positives to judge") < report.index("<h2>")
        assert "is better than" not in night["reason"]
