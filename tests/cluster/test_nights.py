"""Nights as submitted jobs, with the days, the state and the lock on S3."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from nights import Days, day, learnt_days
from testbed import BUCKET, DASHBOARD

from crossfuse import RunError
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.storage.lock import LOCK_FILE, LockHeldError, locked


def test_nights_run_as_jobs_and_warm_start_on_more_hosts(workload, tmp_path):
    days, bucket = Days(tmp_path, 20_000), Folder(f"s3://{BUCKET}/daily")

    def upload(number):
        for file in (folder := days.write(number)).iterdir():
            (bucket / folder.name).write(file.name, file.read_bytes())

    def night(number, *overrides):
        nightly = ["nightly", "daily.yaml", "--date", day(number), "train.epochs=1", *overrides]
        nightly += [f"checkpoint.path=s3://{BUCKET}/runs", "--json"]
        return workload.crossfuse("submit", "--address", DASHBOARD, "--", *nightly)

    upload(1)
    assert workload.crossfuse("init", bucket, "--label", "click", "-o", "daily.yaml").wait() == 0
    first = night(1, "cluster.workers=1")
    assert first.wait() == 0, first.log
    upload(2)
    second = night(2, "cluster.workers=2", "cluster.sharding=row_wise")
    second.says("Starting workers")
    twin = night(2)
    assert (twin.wait(), twin.result["status"]) == (5, "waiting"), twin.log
    assert second.wait() == 0, second.log
    assert (second.result["status"], second.result["champion"]) == ("promoted", "models:/daily/2")
    assert "2 cpu workers on 2 hosts" in second.log and "start anew" not in second.log
    assert learnt_days("daily") == [[1], [2]]
    folder, _, name = second.result["report"].rpartition("/")
    assert b"<h1>promoted: daily" in Folder(folder).read(name)

    rollback = workload.crossfuse("rollback", "daily", "--json")
    assert (rollback.wait(), rollback.result["champion"]) == (0, "models:/daily/1")
    assert workload.crossfuse("status", "daily", "--max-age-hours", 0).wait() == 3


def test_of_many_runs_started_together_one_gets_the_lock(testbed):
    folder = Folder(f"s3://{BUCKET}/race")

    def enter(stack):
        with suppress(LockHeldError):
            return stack.enter_context(locked(folder, 60))

    # The first round creates the lock, and the others take it over.
    for _ in range(5):
        with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
            assert sum(held is not None for held in pool.map(enter, [stack] * 8)) == 1


def test_a_live_run_keeps_its_lock_and_a_dead_run_s_expires(testbed):
    folder = Folder(f"s3://{BUCKET}/lease")
    with locked(folder, 5) as confirm:
        time.sleep(8)
        with pytest.raises(LockHeldError), locked(folder, 5):
            pass
        folder.write(LOCK_FILE, b"a-run-that-then-died 5 0")
        with pytest.raises(RunError, match="another run took it"):
            confirm()
    with pytest.raises(LockHeldError), locked(folder, 5):
        pass
    time.sleep(7)
    with locked(folder, 5) as confirm:
        confirm()
