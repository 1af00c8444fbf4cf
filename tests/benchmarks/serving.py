"""`crossfuse serve` beside `mlflow models serve`, on 200 candidates of the retail orders.

python tests/benchmarks/serving.py ORDERS [--requests 10000] [--workers 2]

It then keeps asking through promotions, rollbacks, a corrupt version and an outage of MLflow.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1]))
from servers import free_port, mlflow_server, serving, wait_until

import crossfuse
from crossfuse.jobs.demos.orders import CANDIDATES, CONTEXT
from crossfuse.pipeline.cluster.session import ray_session
from crossfuse.pipeline.tracking.store import connect

CLIENTS, ORDERS, TIMED, SWAPS = 8, 100, 1000, 10


def as_json(body):
    return json.dumps(body, default=str).encode()


class Client:
    def __init__(self, port):
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)

    def post(self, path, body):
        self._connection.request("POST", path, body, {"Content-Type": "application/json"})
        answer = self._connection.getresponse()
        return answer.status, answer.read()


def scores(answer):
    return np.array([row["score"] for row in answer["predictions"]])


def speed(title, port, path, bodies, expected):
    client, times, error = Client(port), [], 0
    for number in range(TIMED):
        began = time.perf_counter()
        _, answer = client.post(path, bodies[number % ORDERS])
        times.append(1000 * (time.perf_counter() - began))
        error = max(error, np.abs(scores(json.loads(answer)) - expected[number % ORDERS]).max())

    def ask(_):
        own = Client(port)
        assert all(own.post(path, bodies[n % ORDERS])[0] == 200 for n in range(TIMED // CLIENTS))

    with ThreadPoolExecutor(CLIENTS) as pool:
        began = time.perf_counter()
        list(pool.map(ask, range(CLIENTS)))
        rate = TIMED / (time.perf_counter() - began)
    median, tail = np.percentile(times[ORDERS:], [50, 99])
    figures = f"{len(bodies[0]) / 1000:.0f} kB | {median:.1f} ms | {tail:.1f} ms | {rate:.0f}"
    print(f"| {title} | {figures} | differs from `predict` by {error:.0e}", flush=True)


def bad_bodies(request):
    first = request["candidates"][0]
    changes = [{"price": "many"}, {"item": {"a": [1]}}, {"item": 2.0**60}, {"customer": 1}]
    bodies = [request | {"candidates": [first | change]} for change in changes]
    bodies += [request | {"context": {}}, request | {"top_k": 0}, {"candidates": [1]}, [request]]
    bodies.append({"candidates": [{}] * 200_000})
    return [
        *map(as_json, bodies),
        as_json(request)[:-9],
        b"",
        b"\xff",
        b"[" * 9999,
        b" " * 17_000_000,
    ]


def megabytes(server):
    """Of all its processes, with shared pages counted once."""
    return sum(p.memory_full_info().pss for p in [server, *server.children()]) >> 20


def endure(port, server, bodies, expected, least, events):
    """Asks until `events` returns, and at least `least` times. Every tenth request is bad."""
    statuses, numbers, latest, ending = Counter(), count(), {}, threading.Event()
    bad = bad_bodies(json.loads(bodies[0]))

    def ask(place):
        client = Client(port)
        while (number := next(numbers)) < least or not ending.is_set():
            if number % 10 == 0:
                statuses["bad", client.post("/rank", bad[number // 10 % len(bad)])[0]] += 1
                continue
            status, text = client.post("/rank", bodies[number % ORDERS])
            latest[place] = uri = (answer := json.loads(text))["model_uri"]
            is_its = status == 200 and np.allclose(
                scores(answer), expected[uri][number % ORDERS], 0, 1e-5
            )
            statuses["good" if is_its else "WRONG", status] += 1

    def seconds_until(uri):
        began = time.monotonic()
        wait_until(lambda: {*latest.values()} == {uri})
        print(
            f"{uri} after {time.monotonic() - began:.1f} s, in {megabytes(server)} MB", flush=True
        )

    with ThreadPoolExecutor(CLIENTS) as pool:
        asking = [pool.submit(ask, place) for place in range(CLIENTS)]
        try:
            events(seconds_until)
        finally:
            ending.set()
            [each.result() for each in asking]
    print(f"{dict(statuses)}, and {megabytes(server)} MB at the end")


def register_corrupt(client, folder):
    crossfuse.export("models:/orders/1", folder, onnx=False)
    table = max(folder.rglob("tables-*"), key=lambda path: path.stat().st_size)
    table.write_bytes(table.read_bytes()[:-999])
    run = client.create_run("0").info
    client.log_artifacts(run.run_id, folder, "model")
    client.create_model_version("orders", f"{run.artifact_uri}/model", run.run_id)


def measure(options, folder, registry, restart):
    config, uris = folder / "orders.yaml", ["models:/orders/1", "models:/orders/2"]
    crossfuse.init(options.orders, "bought", config, ignore=["spend"])
    with ray_session(1):
        for seed in range(2):
            short = ["name=orders", "data.train_days=28", "train.epochs=1", f"train.seed={seed}"]
            crossfuse.train(config, short)
    days = sorted(options.orders.glob("date=*/*.parquet"))[-28:]
    rows = pa.concat_tables(map(pq.read_table, days))
    full = [o for o, size in Counter(rows["order"].to_pylist()).items() if size == CANDIDATES]
    rows = rows.filter(pc.field("order").isin(full[:ORDERS]))
    pq.write_table(rows, folder / "rows.parquet")
    expected = {}
    for uri in uris:
        crossfuse.predict(uri, folder / "rows.parquet", folder / "scores.parquet")
        expected[uri] = (
            pq.read_table(folder / "scores.parquet")["score"].to_numpy().reshape(ORDERS, -1)
        )
    rows = rows.select(crossfuse.load(uris[0]).columns)
    orders = [rows.slice(n * CANDIDATES, CANDIDATES) for n in range(ORDERS)]
    whole = [as_json({"dataframe_records": order.to_pylist()}) for order in orders]
    contexts = [order.select(CONTEXT)[:1].to_pylist()[0] for order in orders]
    ranks = [
        as_json({"context": context, "candidates": order.drop_columns([*CONTEXT]).to_pylist()})
        for context, order in zip(contexts, orders, strict=True)
    ]

    port, workers = free_port(), ["--workers", options.workers]
    command = ["mlflow", "models", "serve", "-m", uris[0], "-p", port, "--env-manager", "local"]
    # Left to themselves, its workers' threads would contend for the cores.
    with serving(["env", "OMP_NUM_THREADS=1", *command, *workers], f"http://127.0.0.1:{port}/ping"):
        speed("`mlflow models serve`", port, "/invocations", whole, expected[uris[0]])

    def events(seconds_until):
        for _ in range(SWAPS):
            crossfuse.promote(uris[1])
            seconds_until(uris[1])
            crossfuse.rollback("orders")
            seconds_until(uris[0])
        # `promote` would refuse it.
        for version in ("3", "1"):
            connect().set_registered_model_alias("orders", "champion", version)
            time.sleep(8)
        os.killpg(registry.pid, signal.SIGKILL)
        time.sleep(15)
        with restart():
            crossfuse.promote(uris[1])
            seconds_until(uris[1])

    register_corrupt(connect(), folder / "corrupt")
    crossfuse.promote(uris[0])
    command = ["crossfuse", "serve", "models:/orders@champion", "--port", port := free_port()]
    with serving([*command, *workers], f"http://127.0.0.1:{port}/ready") as server:
        time.sleep(10)
        speed("`/invocations`", port, "/invocations", whole, expected[uris[0]])
        speed("`/rank`", port, "/rank", ranks, expected[uris[0]])
        endure(port, server, ranks, expected, options.requests, events)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", type=Path)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=2)
    options, port = parser.parse_args(), free_port()
    with tempfile.TemporaryDirectory() as scratch, mlflow_server(Path(scratch), port) as registry:
        os.environ.update(CROSSFUSE_HOME=scratch, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{port}")
        measure(options, Path(scratch), registry, lambda: mlflow_server(Path(scratch), port))


if __name__ == "__main__":
    main()
