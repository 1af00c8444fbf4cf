"""`crossfuse demo --nightly`"""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count

import pyarrow.compute as pc

from crossfuse.jobs.demos.clicks import drifting_clicks, write_day
from crossfuse.jobs.init import init
from crossfuse.jobs.nightly import nightly
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.tracking.nights import Night

DAYS, ROWS = 7, 30_000
LATE_DAY, FLIPPED_DAY = 2, 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NightlyDemoResult:
    name: str
    config: str
    nights: list[Night]


def demo_nightly() -> NightlyDemoResult:
    """Replays the last week on made-up clicks. One day is late, and one has flipped labels."""
    # A model of its own each time, since an earlier demo's has learnt these days.
    name = next(f"week-{n}" for n in count(1) if not (home() / "demo" / f"week-{n}").exists())
    root, config = home() / "demo" / name, home() / "demo" / f"{name}.yaml"
    first_day = datetime.now(UTC).date() - timedelta(DAYS)
    overrides = ["cluster.device=cpu", "gate.slices=device", "gate.group=user_id"]
    log.info("Data: made-up clicks, whose items and tastes drift.")
    nights = []
    with ray_session(1):
        for number in range(DAYS):
            day = first_day + timedelta(number)
            rows = drifting_clicks(first_day, day, ROWS)
            if number == FLIPPED_DAY:
                rows = rows.drop_columns("click").append_column("click", pc.equal(rows["click"], 0))
            folder = write_day(root, day, rows, is_finished=number != LATE_DAY)
            if number == 0:
                init(root, "click", config, time="time", force=True)
            nights += nightly(config, overrides, date=day).nights
            (folder / "_SUCCESS").touch()
    return NightlyDemoResult(name, str(config), nights)
