"""A worker's peak memory for 1M and for 10M rows, with the same tables.

python tests/benchmarks/row_memory.py [KEY=VALUE]...
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import crossfuse
from crossfuse.pipeline.tracking.store import connect

FILE_ROWS = 1_000_000
FEATURES = {f"id{n}": {"kind": "id", "encoding": "hash", "size": 100_000} for n in range(8)}
FEATURES |= {f"x{n}": {"kind": "number"} for n in range(4)}


def write_file(path, seed):
    random = np.random.default_rng(seed)
    columns = {
        name: random.zipf(1.2, FILE_ROWS) if feature["kind"] == "id" else random.random(FILE_ROWS)
        for name, feature in FEATURES.items()
    }
    columns["click"] = random.logistic(size=FILE_ROWS) < columns["id0"] % 3 + columns["x0"] - 3
    pq.write_table(pa.table(columns), path, row_group_size=100_000)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CROSSFUSE_HOME"] = scratch
        files = [f"{scratch}/{number}.parquet" for number in range(10)]
        for seed, path in enumerate(files):
            write_file(path, seed)
        peaks = []
        for count in (1, 10):
            tree = {"name": "memory", "data": {"train": files[:count], "label": "click"}}
            tree |= {"features": FEATURES, "train": {"epochs": 1}, "cluster": {"workers": 2}}
            config = Path(scratch, "config.yaml")
            config.write_text(yaml.safe_dump(tree))
            run = crossfuse.train(config, sys.argv[1:])
            peaks.append(connect().get_run(run.run_id).data.metrics["peak_memory_mb"])
            print(f"{count}M rows: {peaks[-1]:.0f} MB, {run.rows_per_second:,.0f} rows/s")
        print(f"growth: {peaks[1] / peaks[0] - 1:.1%}")


if __name__ == "__main__":
    main()
