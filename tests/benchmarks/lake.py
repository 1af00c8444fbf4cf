"""Preparation at a lake's size. Each case runs in a process of its own, on made-up data.

python tests/benchmarks/lake.py FOLDER [CASE]... [--beside RELEASE]

FOLDER keeps the data for a rerun. RELEASE is the `infra/pkg` of another checkout, to measure too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from crossfuse.pipeline.bench.clicks import CARDINALITIES, COUNTS, write_clicks

FIRST_STEP = "step 1/"
# Modules have moved between releases, so each case finds what it needs by its name.
FIND = """
import importlib, re, sys, time, crossfuse
from pathlib import Path
def find(name):
    root = Path(crossfuse.__file__).parent
    for path in sorted((root / "pipeline").rglob("*.py")):
        if re.search(rf"^(def|class) {name}\\b", path.read_text(), re.M):
            parts = path.relative_to(root).with_suffix("").parts
            return getattr(importlib.import_module(".".join(["crossfuse", *parts])), name)
"""
FIT = """
data = find("check_data")(find("load_config")(sys.argv[1]))
began, cpu = time.perf_counter(), time.process_time()
data.fit()
print(f"fitting: {time.perf_counter() - began:.1f} s, {time.process_time() - cpu:.1f} CPU-seconds")
"""
PLAN = """
config = find("load_config")(sys.argv[1])
tables = find("describe_tables")(config, {name: f.size for name, f in config.features.items()})
plan, hardware = find("plan_tables"), find("Hardware")(64, 8, 64 << 30, 80 << 30, 8)
began = time.perf_counter()
plan(tables, config.train, 65536, hardware)
print(f"planning: {time.perf_counter() - began:.1f} s")
"""


def config_for(folder, features, **sections):
    tree = {"name": folder.name, "data": {"train": str(folder / "rows"), "label": "click"}}
    (folder / "config.yaml").write_text(yaml.safe_dump(tree | {"features": features} | sections))
    return folder / "config.yaml"


def written(folder, files, write):
    (folder / "rows").mkdir(parents=True, exist_ok=True)
    for number in range(files):
        if not (path := folder / f"rows/part-{number:05}.parquet").exists():
            write(path, number)


def wide(folder):
    """10,000 files of 100 rows and 400 columns, of which 40 are features."""

    def write(path, number):
        values = np.random.default_rng(number).integers(1000, size=(400, 100))
        columns = {f"c{n}": own if n % 2 else own / 10 for n, own in enumerate(values[1:])}
        pq.write_table(pa.table(columns | {"click": values[0] < 200}), path)

    written(folder, 10_000, write)
    config = config_for(folder, {f"c{n}": "id" if n % 2 else "number" for n in range(40)})
    return [["-m", "crossfuse", "train", config]] * 2


def fit(folder):
    """10M rows in Criteo's shape."""
    written(folder, 10, lambda path, number: write_clicks(path, 1_000_000, number))
    features = dict.fromkeys(COUNTS, "number") | dict.fromkeys(CARDINALITIES, "id")
    return [["-c", FIND + FIT, config_for(folder, features)]]


def plan(folder):
    """1,000 tables for 64 GPUs."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes = np.geomspace(100, 100_000_000, 1000).astype(int).tolist()
    features = {f"c{n}": {"kind": "id", "size": size} for n, size in enumerate(sizes)}
    return [["-c", FIND + PLAN, config_for(folder, features)]]


def lists(folder):
    """600,000 rows with a list of 1,000 items."""

    def write(path, number):
        random = np.random.default_rng(number)
        items = pa.ListArray.from_arrays(
            np.arange(30_001) * 1000, random.integers(5000, size=30_000_000)
        )
        pq.write_table(pa.table({"items": items, "click": random.random(30_000) < 0.2}), path)

    written(folder, 20, write)
    read = """
data = find("check_data")(config := find("load_config")(sys.argv[1], ["data.fit_rows=30000"]))
encoders, began = data.fit().encoders, time.perf_counter()
fitting = find("shuffled_rows")
rows = fitting(config, encoders, data.splits["train"]) if fitting else config.data.shuffle_rows
for step, _ in enumerate(find("Reader")(data.splits["train"], encoders, 4096, 16, rows).batches()):
    if step == 0:
        print(f"first batch: {time.perf_counter() - began:.1f} s")
"""
    return [["-c", FIND + read, config_for(folder, {"items": "ids"})]]


CASES = {case.__name__: case for case in (wide, fit, plan, lists)}


def measure(title, arguments, environment, limit):
    """Prints the process's last line, its peak memory, and its time to the end or to a step."""
    began, command = time.monotonic(), ["timeout", limit, sys.executable, *arguments]
    process = subprocess.Popen(
        [*map(str, command)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines = []
    for line in process.stdout:
        lines.append(line.strip())
        if FIRST_STEP in line:
            process.terminate()
            break
    seconds, (*_, usage) = time.monotonic() - began, os.wait4(process.pid, 0)
    ended = "stopped at the limit" if seconds >= limit else lines[-1][:60]
    print(f"{title}: {seconds:.0f} s, {usage.ru_maxrss / 1024:.0f} MB; {ended}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES])
    parser.add_argument("--beside")
    parser.add_argument("--limit", type=int, default=600, help="Seconds for each process.")
    options = parser.parse_args()
    releases = {"this": {}} | ({"beside": {"PYTHONPATH": options.beside}} if options.beside else {})
    for name in options.cases:
        # A process would otherwise start with the peak of the one that made the data.
        with ProcessPoolExecutor(1) as pool:
            runs = pool.submit(CASES[name], options.folder.resolve() / name).result()
        for release, variables in releases.items():
            with tempfile.TemporaryDirectory() as home:
                for arguments in runs:
                    environment = os.environ | variables | {"CROSSFUSE_HOME": home}
                    measure(f"{name}, {release}", arguments, environment, options.limit)


if __name__ == "__main__":
    main()
