"""A warm night beside a full retrain, on unseen rows of the last of nine days.

python tests/benchmarks/warm_start.py [--seeds 3] [--movielens FOLDER] [KEY=VALUE]...

The days are made-up, drifting clicks, or ninths of RecBole's ml-100k in time order.
"""

import argparse
import os
import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from logs import movielens_rows

import crossfuse
from crossfuse.jobs.demos.clicks import drifting_clicks, write_day
from crossfuse.pipeline.cluster.session import ray_session

DAYS = [date(2026, 1, 1) + timedelta(number) for number in range(9)]
ROWS, UNSEEN_ROWS = 30_000, 200_000


def clicks(seed):
    days = [drifting_clicks(DAYS[0], day, ROWS, seed) for day in DAYS]
    return days, drifting_clicks(DAYS[0], DAYS[-1], UNSEEN_ROWS, seed), "click"


def ratings(rows, seed):
    """A random third of the last day is kept back."""
    *days, last = (rows.take(own) for own in np.array_split(np.arange(len(rows)), len(DAYS)))
    is_unseen = np.random.default_rng(seed).random(len(last)) < 1 / 3
    return [*days, last.filter(~is_unseen)], last.filter(is_unseen), "liked"


def warm_and_full(root, days, unseen, label, overrides):
    config, unseen_file = root.with_suffix(".yaml"), root.with_suffix(".parquet")
    for day, rows in zip(DAYS, days, strict=True):
        write_day(root, day, rows)
    pq.write_table(unseen, unseen_file)
    crossfuse.init(root, label, config)
    crossfuse.nightly(config, overrides, date=DAYS[-2])
    nights = [
        crossfuse.nightly(config, overrides, date=DAYS[-1], full=full).nights[0]
        for full in (False, True)
    ]
    assert [night.start for night in nights] == ["warm", "full"]
    return [crossfuse.evaluate(night.model_uri, unseen_file).metrics for night in nights]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--movielens", type=movielens_rows)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ray_session(1):
        os.environ["CROSSFUSE_HOME"] = scratch
        for seed in range(options.seeds):
            data = ratings(options.movielens, seed) if options.movielens else clicks(seed)
            overrides = [f"train.seed={seed}", *options.overrides]
            warm, full = warm_and_full(Path(scratch, f"days{seed}"), *data, overrides)
            for name in ("logloss", "auc"):
                figures = f"warm {warm[name]:.4f}, full {full[name]:.4f}"
                print(f"seed {seed}, {name}: {figures}, {warm[name] - full[name]:+.4f}", flush=True)


if __name__ == "__main__":
    main()
