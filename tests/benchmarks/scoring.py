"""How fast a model scores 39 raw fields: in this process, and behind `mlflow models serve`.

python tests/benchmarks/scoring.py [--requests 10000]
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
import pyarrow.parquet as pq
import requests

sys.path.insert(0, str(Path(__file__).parents[1]))
from servers import free_port, serving
from untrained import untrained

import crossfuse
from crossfuse.pipeline.bench.clicks import write_clicks

CLIENTS = 8


def latency(model, frame, size, repeats):
    times = []
    for start in range(repeats):
        rows = frame[start * size % 20_000 :][:size].copy()
        began = time.perf_counter()
        model.predict(rows)
        times.append(time.perf_counter() - began)
    return 1000 * median(times)


def malformed(record, number):
    bodies = [
        {"dataframe_records": [record | {"I1": "many"}]},
        {"dataframe_records": [record | {"C1": 2.0**60}]},
        {"dataframe_records": [record | {"C2": {"a": [1]}}]},
        {"dataframe_records": [{"C1": "a"}]},
        {"dataframe_records": []},
        {"dataframe_records": [1, None]},
        {"dataframe_split": {"columns": ["C1"], "data": [[1, 2]]}},
        {"rows": [record]},
        [record],
    ]
    texts = [*map(json.dumps, bodies), json.dumps(bodies[0])[:-9], ""]
    return texts[number % len(texts)]


def load(folder, records, count):
    url = f"http://127.0.0.1:{(port := free_port())}"

    def send(number):
        record = records[number % len(records)]
        is_bad = number % 10 == 0
        body = (
            malformed(record, number // 10)
            if is_bad
            else json.dumps({"dataframe_records": [record]})
        )
        headers = {"Content-Type": "application/json"}
        answer = requests.post(f"{url}/invocations", body, headers=headers, timeout=60)
        return "malformed" if is_bad else "good", answer.status_code

    command = ["mlflow", "models", "serve", "-m", folder, "-p", port, "--env-manager", "local"]
    with serving(command, f"{url}/ping"), ThreadPoolExecutor(CLIENTS) as pool:
        statuses, memory, began = Counter(), [], time.perf_counter()
        for start in range(0, count, count // 5):
            statuses.update(pool.map(send, range(start, start + count // 5)))
            memory.append(max(p.memory_info().rss for p in psutil.Process().children(True)) >> 20)
        rate = count / (time.perf_counter() - began)
    print(f"{dict(statuses)}, {rate:.0f} a second. The server's MB after each fifth: {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    count = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as scratch:
        data, config = Path(scratch, "clicks.parquet"), Path(scratch, "config.yaml")
        write_clicks(data, 100_000, seed=0)
        crossfuse.init(data, "click", config, presets=["criteo"])
        rows = pq.read_table(data)[:21_000]
        for name in ("drim", "dcn"):
            # The weights' values don't bear on the time.
            folder = untrained(config, f"model.type={name}")
            model, frame = crossfuse.load(folder), rows.to_pandas()
            one, many = latency(model, frame, 1, 1000), latency(model, frame, 500, 100)
            print(f"{name}: {one:.2f} ms for one row, and {many:.1f} ms for 500", flush=True)
        if count:
            crossfuse.export(folder, Path(scratch, "export"), onnx=False)
            load(Path(scratch, "export"), rows.to_pylist(), count)


if __name__ == "__main__":
    main()
