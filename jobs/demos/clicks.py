"""Made-up clicks that drift from day to day, for replaying nights."""

from datetime import UTC, date, datetime, time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.metrics.mergeable import sigmoid

USERS, FIRST_ITEMS, NEW_ITEMS_A_DAY, SITES = 2000, 300, 15, 20
DEVICES = np.array(["phone", "desktop", "tablet"])


def drifting_clicks(first_day: date, day: date, rows: int, seed: int = 0) -> pa.Table:
    """Each day the items' appeal moves a little, some items are new, and older ones fade."""
    age = (day - first_day).days
    items = FIRST_ITEMS + NEW_ITEMS_A_DAY * age

    def traits(kind: int, count: int) -> np.ndarray:
        return np.random.default_rng([seed, 0, kind]).normal(size=count)

    appeal = 0.7 * traits(0, items) + sum(0.1 * traits(9 + n, items) for n in range(age))
    random = np.random.default_rng([seed, 1, age])
    user = (USERS * random.random(rows) ** 2).astype(int)
    item = items - 1 - (FIRST_ITEMS * random.random(rows) ** 1.2).astype(int)
    site, position = random.integers(SITES, size=rows), random.integers(1, 6, rows)
    device = random.choice(len(DEVICES), rows, p=[0.6, 0.3, 0.1])
    price = np.exp(3 + 0.3 * traits(1, items)[item] + random.normal(0, 0.4, rows)).round(2)
    logit = appeal[item] + 0.6 * traits(2, USERS)[user] - 0.25 * position - 0.5 * np.log(price)
    logit += 0.5 * traits(3, SITES * len(DEVICES))[site * len(DEVICES) + device]
    midnight = int(datetime.combine(day, time(), UTC).timestamp())
    seconds = midnight + np.sort(random.integers(86_400, size=rows))
    return pa.table(
        {
            "time": pa.array(seconds, pa.timestamp("s", "UTC")),
            "user_id": user,
            "item_id": item,
            "site": [f"site-{number}" for number in site],
            "device": DEVICES[device],
            "position": position,
            "price": pa.array(price, mask=random.random(rows) < 0.02),
            "click": (random.random(rows) < sigmoid(logit)).astype(np.int8),
        }
    )


def write_day(root: Path, day: date, rows: pa.Table, is_finished: bool = True) -> Path:
    folder = root / f"date={day}"
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, folder / "part-0.parquet")
    if is_finished:
        (folder / "_SUCCESS").touch()
    return folder
