"""On the cluster tests' testbed: requests to S3, `predict`'s memory, and fitting on two nodes.

As root, after `make test-cluster` has installed the servers:

PATH=.venv/servers/bin:$PATH unshare --net --pid --mount-proc --kill-child \\
    .venv/bin/python tests/benchmarks/lake_on_s3.py
"""

import hashlib
import os
import re
import socket
import socketserver
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from memory_watch import watched
from ray.job_submission import JobSubmissionClient

sys.path += [str(Path(__file__).parents[1] / name) for name in ("", "cluster")]
from testbed import BUCKET, CLIENT, DASHBOARD, PORTS, running_testbed
from untrained import untrained
from workload import Command

from crossfuse.pipeline.bench.clicks import CARDINALITIES, COUNTS, write_clicks
from crossfuse.pipeline.cluster.preparation import prepared_on_cluster
from crossfuse.pipeline.config.file import load_config
from crossfuse.pipeline.data.sources.listing import SETTLED_SECONDS
from crossfuse.pipeline.serve.model_spec import ENCODERS_FILE
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.train.prepare import check_data

FEATURES = dict.fromkeys(COUNTS, "number") | dict.fromkeys(CARDINALITIES, "id")
REQUESTS = Counter()


class CountingProxy(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection((CLIENT, PORTS)) as store, suppress(OSError):
            threading.Thread(target=self.answer, args=[store], daemon=True).start()
            while sent := self.request.recv(1 << 16):
                REQUESTS.update(re.findall(rb"^(GET|HEAD|PUT|POST|DELETE) \S+ HTTP/1", sent, re.M))
                store.sendall(sent)

    def answer(self, store):
        with suppress(OSError):
            while answered := store.recv(1 << 20):
                self.request.sendall(answered)


def uploaded(name, files, rows, scratch):
    for number in range(files + 1):
        write_clicks(path := scratch / "rows.parquet", rows, number)
        split = "train" if number else "valid"
        Folder(f"s3://{BUCKET}/{name}/{split}").write(f"{number}.parquet", path.read_bytes())
    data = {split: f"s3://{BUCKET}/{name}/{split}" for split in ("train", "valid")}
    tree = {"name": name, "data": data | {"label": "click"}, "features": FEATURES}
    (config := scratch / f"{name}.yaml").write_text(yaml.safe_dump(tree))
    # Nothing is remembered of a file that is younger.
    time.sleep(SETTLED_SECONDS)
    return config


def prepare(config, *overrides):
    began = time.perf_counter()
    with prepared_on_cluster(settings := load_config(config, overrides)):
        data, checked = check_data(settings), time.perf_counter()
        digest = hashlib.sha256(data.fit().files()[ENCODERS_FILE]).hexdigest()[:12]
        fitted = time.perf_counter()
    print(f"checking {checked - began:.1f} s, fitting {fitted - checked:.1f} s, encoders {digest}")


def show(title, command):
    assert command.wait() == 0, command.log
    print(f"{title}:", re.search("checking .*", command.output + command.log)[0], flush=True)


def predict(config, scratch):
    """Scores with a kept column of 800 MB, to a disk and to the bucket."""
    write_clicks(path := scratch / "rows.parquet", 10_000)
    rows, random, model = pq.read_table(path), np.random.default_rng(0), untrained(config)
    with pq.ParquetWriter(path, rows.schema.append(pa.field("kept", pa.binary()))) as writer:
        for _ in range(80):
            writer.write_table(rows.append_column("kept", [[random.bytes(1000) for _ in rows[0]]]))
    for folder in (scratch, f"s3://{BUCKET}"):
        print(f"to {folder}", end=", ")
        watched("predict", model, path, "--keep=kept", "-o", f"{folder}/scores.parquet")


def main():
    scratch, script = Path(tempfile.mkdtemp(dir="/tmp")), Path(__file__).resolve()
    with running_testbed(scratch) as testbed:
        proxy = socketserver.ThreadingTCPServer((CLIENT, 0), CountingProxy)
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        through = os.environ | {"AWS_ENDPOINT_URL": f"http://{CLIENT}:{proxy.server_address[1]}"}
        for name, files, rows in (("small", 500, 1000), ("large", 100, 100_000)):
            config = uploaded(name, files, rows, scratch)
            for attempt in ("first", "second"):
                REQUESTS.clear()
                show(
                    f"{name}, {attempt}",
                    Command([sys.executable, script, config], scratch, through),
                )
                print(f"{REQUESTS.total() / files:.2f} requests a file", flush=True)
        predict(scratch / "small.yaml", scratch)
        client = JobSubmissionClient(DASHBOARD)
        for nodes in (2, 1):
            job = client.submit_job(
                entrypoint=f"{sys.executable} {script} {config} name=nodes-{nodes}",
                runtime_env={"env_vars": testbed.services},
            )
            while not client.get_job_status(job).is_terminal():
                time.sleep(1)
            print(f"{nodes} node(s):", client.get_job_logs(job).splitlines()[-1], flush=True)
            if nodes == 2:
                testbed.kill("host-b")
                while testbed.live_nodes() > 2:
                    time.sleep(1)


if __name__ == "__main__":
    prepare(*sys.argv[1:]) if sys.argv[1:] else main()
