"""One epoch of made-up rows in Criteo's shape on two workers, of which one is killed on the way.

python tests/benchmarks/large_run.py FOLDER [--files 1000] [--file-rows 100000] [KEY=VALUE]...

It checks that every row trains once, and compares each process's memory in the first tenth of the
steps with that in the others. FOLDER keeps the data for a rerun.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import yaml
from memory_watch import WORKER, samples, started

from crossfuse.pipeline.bench.clicks import CARDINALITIES, COUNTS, write_clicks

BATCH, KILL_AT = 16_384, 0.4
# A row's number, in two halves that are exact in float32.
AUDITED = {name: {"kind": "number", "encoding": "standard"} for name in ("row_high", "row_low")}


def write(folder, rows, number):
    if not (path := folder / f"part-{number:05}.parquet").exists():
        write_clicks(scratch := path.with_name(f".{path.name}"), rows, number)
        high, low = np.divmod(number * rows + np.arange(rows), 1 << 14)
        table = pq.read_table(scratch).append_column("row_high", [high])
        pq.write_table(table.append_column("row_low", [low]), scratch)
        scratch.rename(path)


def write_config(folder):
    features = dict.fromkeys(COUNTS, "number") | dict.fromkeys(CARDINALITIES, "id")
    data = {"train": str(folder / "train"), "valid": str(folder / "valid"), "label": "click"}
    tree = {
        "name": "large",
        "data": data,
        "features": features | AUDITED,
        "model": {"embedding_dim": 4, "hidden_layers": [32], "dropout": 0},
        "train": {"epochs": 1, "batch_size": BATCH},
        "cluster": {"workers": 2},
        "checkpoint": {"every_minutes": 1},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(tree))
    return folder / "config.yaml"


def follow(job, ledger, steps):
    """Kills a worker, and prints the times and each kind of process's peaks."""
    began, first_step, killed = time.monotonic(), None, None
    peaks = {"before the first step": Counter(), "first tenth": Counter(), "later": Counter()}
    for process, name, size in samples(job, 0.5):
        step = int(ledger[-2])
        first_step = first_step or (step and time.monotonic() - began)
        stage = [*peaks.values()][(step > 0) + (step > steps / 10)]
        stage[name] = max(stage[name], size)
        if name == WORKER and not killed and step > KILL_AT * steps:
            process.kill()
            killed = step
    print(f"first step after {first_step:.0f} s, end after {time.monotonic() - began:.0f} s")
    print(f"killed at step {killed:,} of {steps:,}")
    for name, _ in peaks["later"].most_common():
        print(
            f"{name}:", ", ".join(f"{title} {own[name] >> 20} MB" for title, own in peaks.items())
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--file-rows", type=int, default=100_000)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    folder, rows = options.folder, options.files * options.file_rows
    for split, numbers in {"train": range(options.files), "valid": [options.files]}.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(write, folder / split, options.file_rows), numbers))
    with tempfile.TemporaryDirectory() as home:
        ledger = np.memmap(path := f"{home}/ledger", np.int32, "w+", shape=rows + 2)
        found = [str(Path(__file__).with_name("row_audit")), os.environ.get("PYTHONPATH", "")]
        variables = {"CROSSFUSE_HOME": home, "ROW_LEDGER": path, "PYTHONPATH": ":".join(found)}
        job = started("train", write_config(folder), *options.overrides, env=os.environ | variables)
        follow(job, ledger, -(-rows // BATCH))
        print(json.load(job.stdout))
        missed = rows - np.count_nonzero(ledger[:rows])
        print(f"of {rows:,} rows, {missed:,} never trained; any trained twice: {bool(ledger[-1])}")
        raise SystemExit(bool(missed or ledger[-1]))


if __name__ == "__main__":
    main()
