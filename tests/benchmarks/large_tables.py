"""Trains, checkpoints, exports and scores large tables, watching each process's anonymous memory.

python tests/benchmarks/large_tables.py [--gb 8] [--rows 1000000] [KEY=VALUE]...
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from memory_watch import watched

from crossfuse.pipeline.config.training import CheckpointConfig
from crossfuse.pipeline.tracking.store import connect

WORKERS, TABLES = 4, 4
# With the linear term, a row is 64 floats.
EMBEDDING_DIM, ROW_BYTES = 63, 256
BATCH, SAVES = 4096, 3


def write_rows(path, rows, seed):
    random = np.random.default_rng(seed)
    columns = {f"id{n}": random.integers(1 << 40, size=rows) for n in range(1, TABLES)}
    columns["id0"] = random.zipf(1.2, rows)
    columns["click"] = random.logistic(size=rows) < columns["id0"] % 3 - 2
    pq.write_table(pa.table(columns), path, row_group_size=100_000)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=8)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    table = {"kind": "id", "encoding": "hash", "size": int(options.gb * 1e9 / ROW_BYTES / TABLES)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CROSSFUSE_HOME"] = scratch
        data = {"train": write_rows(f"{scratch}/train", options.rows, 0), "label": "click"}
        data["valid"] = write_rows(f"{scratch}/valid", 100_000, 1)
        tree = {
            "name": "large",
            "data": data,
            "features": {f"id{n}": dict(table) for n in range(TABLES)},
            "model": {"embedding_dim": EMBEDDING_DIM},
            "train": {"epochs": 1, "batch_size": BATCH, "table_optimizer": "rowwise_adagrad"},
            "cluster": {"workers": WORKERS},
            # The last save is the epoch's.
            "checkpoint": {"every_steps": options.rows // BATCH // SAVES + 1},
        }
        Path(scratch, "config.yaml").write_text(yaml.safe_dump(tree))
        run = watched("train", f"{scratch}/config.yaml", *options.overrides)
        scored = watched("evaluate", run["model_uri"], data["valid"])
        watched("export", run["model_uri"], "-o", f"{scratch}/export")
        written = sum(file.stat().st_size for file in Path(scratch, "export").rglob("*"))
        print(f"export's output: {written / 1e9:.2f} GB")
        files = Path(scratch, "artifacts").rglob("tables-*")
        print(f"exported tables: {sum(file.stat().st_size for file in files) / 1e9:.2f} GB")
        print(
            f"AUC: trainer {run['metrics']['valid_auc']:.6f}, model {scored['metrics']['auc']:.6f}"
        )
        saving = connect().get_run(run["run_id"]).data.metrics["checkpoint_seconds"]
        pause, minutes = saving / SAVES, CheckpointConfig().every_minutes
        print(f"a checkpoint: {pause:.1f} s, {pause / 60 / minutes:.1%} of {minutes} minutes")


if __name__ == "__main__":
    main()
