"""Services, hosts and disks that fail for a while."""

import re
import shlex
import signal
import time

import psutil
from samples import click_config
from testbed import DASHBOARD, WORKER, run
from workload import ROWS, STEPS, assert_same_run

from crossfuse.pipeline.tracking.store import connect


def test_a_frozen_worker_and_outages_of_s3_and_mlflow_lose_nothing(testbed, workload, undisturbed):
    job = workload.submit("name=outages", "cluster.stuck_seconds=40")
    job.reaches(50)
    testbed.kill("s3")
    time.sleep(5)
    testbed.start_s3()

    job.reaches(150)
    testbed.kill("mlflow")
    down_at = time.monotonic()
    job.reaches(225)
    (worker,) = testbed.find("host-b", WORKER)
    worker.send_signal(signal.SIGSTOP)
    job.says(r"No progress for 40 s: worker \d \(process \d+ on host-b.*\) has stopped answering")
    time.sleep(max(down_at + 60 - time.monotonic(), 0))
    testbed.start_mlflow()

    assert_same_run(job, undisturbed)
    assert "Training goes on" in job.log
    assert len(job.result["resumed_from"]) == 1
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_with_mlflow_down_throughout_the_printed_command_registers(testbed, workload, undisturbed):
    testbed.kill("mlflow")
    job = workload.submit("name=late", "tracking.wait_seconds=1")
    try:
        assert job.wait() == 1
    finally:
        testbed.start_mlflow()
    command = shlex.split(re.search(r"this registers it: crossfuse (.*)", job.log)[1])
    registered = workload.crossfuse(*command, "--json")
    assert_same_run(registered, undisturbed)
    assert registered.result["model_uri"] == "models:/late/1"


def test_a_run_shrinks_grows_and_outlives_the_whole_cluster(testbed, workload):
    job = workload.submit("name=elastic", "cluster.wait_seconds=1", "train.epochs=8")
    job.reaches(50)
    testbed.kill("host-a")
    job.says(r"Resumed at step [\d,]+ on 1 worker")
    testbed.start_host("host-a")
    job.says(r"(?s)moving to 2 workers.*Resumed at step [\d,]+ on 2 worker")

    run_id = job.run_id
    for host in ("head", "host-a", "host-b"):
        testbed.kill(host)
    testbed.start_ray()
    assert job.wait() == 1
    assert "its head was lost" in job.log
    for job_id, status in {job.says(r"Submitted job ([\w-]+)")[1]: 1, "mistyped": 2}.items():
        assert workload.crossfuse("job", "follow", job_id, "--address", DASHBOARD).wait() == status
    resumed = workload.resume(run_id, "cluster.workers=1")
    assert resumed.wait() == 0, resumed.log
    assert (resumed.result["run_id"], resumed.result["rows_trained"]) == (run_id, 8 * ROWS)
    assert len(resumed.result["resumed_from"]) == 3
    epochs = connect().get_metric_history(run_id, "epoch_valid_auc")
    assert sorted(point.step for point in epochs) == [*range(1, 9)]


def test_a_drain_notice_saves_a_checkpoint_and_counts_as_a_restart(testbed, workload, undisturbed):
    job = workload.submit("name=drained", "checkpoint.every_steps=null", "cluster.min_workers=2")
    job.says(r"step 1/")
    testbed.drain("host-b")
    job.says(r"The node of worker \d \(process \d+ on host-b.*\) is being drained")
    saved = job.saved_step()
    testbed.kill("host-b")
    testbed.start_host("host-b")
    assert_same_run(job, undisturbed)
    assert job.result["resumed_from"] == [saved]
    assert "is being drained. Restarting from the last checkpoint." in job.log
    # Without the notice, the first checkpoint would be a validation's.
    validations = connect().get_metric_history(job.run_id, "epoch_valid_auc")
    assert 0 < saved < STEPS // len(validations)


def test_a_full_disk_is_a_clear_error_and_leaves_the_last_checkpoint_whole(workload):
    """There is room for one checkpoint of 13 MB, but not for the next beside it."""
    disk = workload.folder / "disk"
    disk.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk)
    try:
        settings = [f"checkpoint.path={disk}", "checkpoint.every_steps=20", "train.epochs=1"]
        config = click_config(workload.folder / "local")
        job = workload.crossfuse("train", config, *settings, "features.user_id.size=200000")
        assert job.wait() == 1
        assert "No space left on device. Free some space" in job.log
        assert "Traceback" not in job.log
        run("mount", "-o", "remount,size=100m", disk)
        resumed = workload.crossfuse("train", "--resume", job.run_id, "--json")
        assert resumed.wait() == 0, resumed.log
        assert (resumed.result["resumed_from"], resumed.result["rows_trained"]) == ([20], 2000)
    finally:
        run("umount", disk)
