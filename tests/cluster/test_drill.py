"""The fault drill: kills at seeded random moments. `--kills 20` runs all of it."""

import random
import time

import pytest
from testbed import DRIVER, WORKER
from workload import STEPS, assert_same_run

from crossfuse.pipeline.tracking.store import connect

KINDS = ["worker", "node", "driver", "save"]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(-(-metafunc.config.getoption("kills") // len(KINDS))))


def wait_for_a_save_in_progress(job, after):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        latest = job.checkpoints.names()[-1]
        is_new = int(latest.split("-")[1]) > after
        if is_new and "checkpoint.json" not in (job.checkpoints / latest).names():
            return
    pytest.fail("no save was seen")


def test_a_run_that_is_killed_in_every_way_ends_bit_identical(testbed, workload, undisturbed, seed):
    chance = random.Random(seed)
    job = workload.submit(f"name=drill-{seed}")
    run_id, resumes = job.run_id, 0
    steps = sorted(chance.sample(range(25, STEPS - 125, 25), len(KINDS)))
    for kind, step in zip(chance.sample(KINDS, len(KINDS)), steps, strict=True):
        host = chance.choice(["host-a", "host-b"])
        job.reaches(step)
        time.sleep(chance.uniform(0, 0.5))
        (worker,) = testbed.find(host, WORKER)
        if kind == "save":
            wait_for_a_save_in_progress(job, job.saved_step())
        if kind == "node":
            testbed.kill(host)
            testbed.start_host(host)
        elif kind == "driver":
            testbed.find("head", DRIVER)[-1].kill()
            assert job.wait() not in (0, 2)
            assert "To go on, submit: train --resume s3://" in job.log
            job, resumes = workload.resume(run_id), 0
        else:
            worker.kill()
        if kind != "driver":
            job.says(rf"(?s)(Lost worker.*){{{resumes}}}Lost worker \d \(process \d+ on {host}")
        resumes += kind != "driver"
        before = job.log.count("Resumed at step")
        job.until(lambda job=job, before=before: job.log.count("Resumed at step") > before)
        print(f"killed {kind} on {host} after step {step}")

    assert_same_run(job, undisturbed)
    assert job.result["run_id"] == run_id
    assert len(job.result["resumed_from"]) == len(KINDS)
    assert all(at >= step for at, step in zip(job.result["resumed_from"], steps, strict=True))
    assert "incidents.txt" in {file.path for file in connect().list_artifacts(run_id)}
