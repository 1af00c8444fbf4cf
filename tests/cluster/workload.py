"""One training job on S3, submitted with the command line as a user would."""

import hashlib
import json
import re
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

import pyarrow.parquet as pq
from samples import clicks, write_config
from servers import wait_until
from testbed import BUCKET, DASHBOARD

from crossfuse.pipeline.storage.locations import Folder, locate
from crossfuse.pipeline.tracking.store import connect

ROWS, EPOCHS, BATCH = 12_000, 2, 60
STEPS = EPOCHS * ROWS // BATCH
DATA = f"s3://{BUCKET}/data"
# Dropout, layer norm and shuffling are on, as they are by default.
SETTINGS = ["model.type=drim", f"train.epochs={EPOCHS}", f"train.batch_size={BATCH}"]
SETTINGS += [
    "cluster.workers=2",
    "features.user_id.sharding=row_wise",
    "features.user_id.size=200000",
]
SETTINGS += [f"checkpoint.path=s3://{BUCKET}/runs", "checkpoint.every_steps=25"]


class Workload:
    def __init__(self, testbed):
        self.folder = testbed.folder / "client"
        self.folder.mkdir()
        store, data = locate(DATA)
        for day in range(3):
            path = f"{data}/train/day={day}/part.parquet"
            pq.write_table(clicks(ROWS // 3, day), path, filesystem=store, row_group_size=500)
        self.test_rows = clicks(500, 9)
        pq.write_table(self.test_rows, f"{data}/test.parquet", filesystem=store)
        held_out = f"{DATA}/test.parquet"
        self.config = write_config(
            self.folder, train=f"{DATA}/train", valid=held_out, test=held_out
        )

    def submit(self, *overrides, options=(), env=None):
        train = ["train", self.config, *SETTINGS, *overrides, "--json"]
        return self.crossfuse("submit", "--address", DASHBOARD, *options, "--", *train, env=env)

    def resume(self, run, *overrides):
        train = ["train", "--resume", run, *overrides, "--json"]
        return self.crossfuse("submit", "--address", DASHBOARD, "--", *train)

    def crossfuse(self, *arguments, env=None):
        return Command(["crossfuse", *arguments], self.folder, env)


class Command:
    def __init__(self, command, folder, env=None):
        self._out, self._err = (Path(tempfile.mkstemp(dir=folder)[1]) for _ in range(2))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=env, stdout=out, stderr=err
            )

    def wait(self):
        return self.process.wait(600)

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    @property
    def result(self):
        return json.loads(self.output)

    def until(self, condition):
        def is_met():
            has_ended = self.process.poll() is not None
            assert condition() or not has_ended, self.log
            return condition()

        wait_until(is_met, 300)

    def says(self, pattern):
        self.until(lambda: re.search(pattern, self.log))
        return re.search(pattern, self.log)

    @cached_property
    def run_id(self):
        return self.says(r"MLflow run: \S+/runs/(\w+)")[1]

    @cached_property
    def checkpoints(self):
        return Folder(self.says(r"Checkpoints: (\S+)")[1]) / "checkpoints"

    def saved_step(self):
        """The step of the latest checkpoint that is committed."""
        names = self.checkpoints.names()
        whole = [name for name in names if "checkpoint.json" in (self.checkpoints / name).names()]
        return max((int(name.split("-")[1]) for name in whole), default=0)

    def reaches(self, step):
        self.until(lambda: self.saved_step() >= step)


def model_digests(run_id):
    model = Folder(connect().get_run(run_id).info.artifact_uri) / "model/data/model"
    return {name: hashlib.sha256(model.read(name)).hexdigest() for name in model.names()}


def curves(run_id):
    """Every point that MLflow holds, but for timings. A step logged twice would show twice."""
    client = connect()
    return {
        key: sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))
        for key in client.get_run(run_id).data.metrics
        if "second" not in key and "memory" not in key
    }


def assert_same_run(job, undisturbed):
    assert job.wait() == 0, job.log
    run_id, expected = job.result["run_id"], undisturbed.result["run_id"]
    assert connect().get_run(run_id).info.status == "FINISHED"
    assert job.result["rows_trained"] == EPOCHS * ROWS
    assert len(model_digests(run_id)) >= 5
    assert model_digests(run_id) == model_digests(expected)
    assert curves(run_id) == curves(expected)
