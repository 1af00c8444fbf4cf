"""A warm night's AUC beside a full retrain's, on unseen rows of the last of nine drifting days.

python tests/benchmarks/warm_start.py [--seeds 5]
"""

import argparse
import os
import tempfile
from datetime import date, timedelta
from pathlib import Path

import pyarrow.parquet as pq

import crossfuse
from crossfuse.jobs.demos.clicks import drifting_clicks, write_day
from crossfuse.pipeline.cluster.session import ray_session

DAYS = [date(2026, 1, 1) + timedelta(number) for number in range(9)]
ROWS, UNSEEN_ROWS = 30_000, 200_000


def warm_and_full_auc(folder, seed):
    root, config, unseen = folder / f"ads{seed}", folder / f"{seed}.yaml", folder / "unseen"
    for day in DAYS:
        write_day(root, day, drifting_clicks(DAYS[0], day, ROWS, seed))
    pq.write_table(drifting_clicks(DAYS[0], DAYS[-1], UNSEEN_ROWS, seed), unseen)
    crossfuse.init(root, "click", config, time="time")
    crossfuse.nightly(config, date=DAYS[-2])
    nights = [crossfuse.nightly(config, date=DAYS[-1], full=f).nights[0] for f in (False, True)]
    assert [night.start for night in nights] == ["warm", "full"]
    return [crossfuse.evaluate(night.model_uri, unseen).metrics["auc"] for night in nights]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as scratch, ray_session(1):
        os.environ["CROSSFUSE_HOME"] = scratch
        for seed in range(seeds):
            warm, full = warm_and_full_auc(Path(scratch), seed)
            print(f"seed {seed}: warm {warm:.4f}, full {full:.4f}, {warm - full:+.4f}", flush=True)


if __name__ == "__main__":
    main()
