"""The memory that `exact` ids take on the driver and on each worker, up to the first steps.

python tests/benchmarks/exact_ids.py [--millions 30] [--workers 1 2 4]

A worker's share of mapped files is their proportional set size, which divides each page among the
processes that use it.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from memory_watch import WORKER, samples, started

MILLION = 1_000_000


def measure(config, workers, scratch):
    log = scratch / "log"
    with log.open("w") as errors:
        job = started("train", config, f"cluster.workers={workers}", stderr=errors)
    began, peaks = time.monotonic(), Counter()
    for process, name, size in samples(job):
        peaks[name] = max(peaks[name], size)
        if name == WORKER and "step 1/" in log.read_text():
            seconds = time.monotonic() - began
            time.sleep(5)
            share = sum(own.pss for own in process.memory_maps() if str(scratch) in own.path)
            job.terminate()
            job.wait()
            break
    print(
        f"{workers} worker(s): step 1 after {seconds:.0f} s; driver {peaks['driver'] >> 20} MB; "
        f"a worker {peaks[WORKER] >> 20} MB, and {share >> 20} MB of mapped files",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=30)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CROSSFUSE_HOME"] = os.environ["TMPDIR"] = folder
        (rows := Path(folder, "rows")).mkdir()
        for number in range(options.millions):
            ids = number * MILLION + np.arange(MILLION)
            table = pa.table({"user": ids, "click": ids % 5 == 0})
            pq.write_table(table, rows / f"{number}.parquet", row_group_size=100_000)
        pq.write_table(table[:10_000], valid := f"{folder}/valid.parquet")
        tree = {
            "name": "exact",
            "data": {"train": str(rows), "valid": valid, "label": "click"},
            "features": {"user": {"kind": "id", "encoding": "exact", "sharding": "row_wise"}},
            "model": {"type": "lr"},
        }
        (config := Path(folder, "config.yaml")).write_text(yaml.safe_dump(tree))
        for workers in options.workers:
            measure(config, workers, Path(folder))


if __name__ == "__main__":
    main()
