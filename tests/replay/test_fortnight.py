"""Fourteen nights on drifting clicks, with something wrong on most of them."""

import os
import signal

import pyarrow as pa
import pyarrow.parquet as pq
from nights import FIRST, Days, ancestry, day, learnt_days, with_column
from servers import wait_until

import crossfuse
from crossfuse.jobs.demos.clicks import drifting_clicks
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.tracking.aliases import Registry

ROWS, FIRST_NIGHT, LAST_NIGHT = 30_000, 5, 18
DIES_AT_THE_GATE = """
import os, signal
from crossfuse.jobs import cli
from crossfuse.pipeline.nightly import candidate_run
candidate_run.judge = lambda *_: os.killpg(0, signal.SIGKILL)
cli.main()
"""


def test_each_fault_gets_its_status_and_the_champion_only_improves(scheduler, tmp_path):
    days, champions = Days(tmp_path / "ads", ROWS), []

    def night(number, status, *arguments):
        result = scheduler.run(day(number), *arguments)
        assert result["status"] == status
        if status == "promoted":
            champions.append(result["model_uri"])
        assert result["champion"] == champions[-1]
        return result

    def spoil(number, column, change):
        rows = days.clicks(number)
        days.write(number, with_column(rows, column, change(rows[column].to_numpy())))

    def write_with_new_column(number):
        rows = days.clicks(number)
        days.write(number, rows.append_column("is_top", [rows["position"].to_numpy() == 1]))

    for number in range(1, FIRST_NIGHT + 1):
        days.write(number)
    crossfuse.init(days.root, "click", scheduler.config, time="time")
    night(5, "promoted")

    # Day 6 is late. Day 7 is half-written, first without its marker and then with it.
    night(6, "waiting")
    part = days.write(7, is_finished=False) / "part-0.parquet"
    part.write_bytes(part.read_bytes()[:50_000])
    night(7, "waiting")
    (part.parent / "_SUCCESS").touch()
    assert "truncated" in night(7, "bad_data")["reason"]
    days.write(7)
    night(7, "promoted")
    days.write(6), days.write(8)
    night(8, "promoted")

    spoil(9, "click", lambda clicks: 1 - clicks)
    assert "of 'click' is positive" in night(9, "bad_data")["reason"]
    spoil(10, "site", lambda sites: pa.nulls(len(sites), pa.string()))
    assert "'site' is 100.0% null" in night(10, "bad_data")["reason"]
    spoil(11, "price", lambda prices: 100 * prices)
    assert "'price' has drifted" in night(11, "bad_data")["reason"]

    write_with_new_column(12)
    night(12, "promoted")
    config = scheduler.config.read_text()
    scheduler.config.write_text(config.replace("features:\n", "features:\n  is_top: id\n"))
    write_with_new_column(13)
    assert "diverged" in night(13, "rejected", "train.learning_rate=1e30")["reason"]

    write_with_new_column(14)
    saving = ["checkpoint.every_steps=2", "checkpoint.background=false"]
    doomed = scheduler.start(day(14), *saving)
    wait_until(lambda: any(home().glob(f"runs/ads/nightly/runs/{day(14)}*/*/*/checkpoint.json")))
    os.killpg(doomed.pid, signal.SIGKILL)
    assert doomed.wait() == -signal.SIGKILL
    resumed = night(14, "promoted", *saving)
    assert "resumed_from" in Registry("ads").client.get_run(resumed["run_id"]).data.tags

    write_with_new_column(15)
    doomed = scheduler.start(day(15), program=["python", "-c", DIES_AT_THE_GATE])
    assert doomed.wait() == -signal.SIGKILL
    pending = Registry("ads").versions()[0]
    assert (pending.tags["verdict"], crossfuse.status("ads").champion) == ("pending", champions[-1])
    assert night(15, "promoted")["model_uri"] == f"models:/ads/{pending.version}"

    write_with_new_column(16)
    twins = [scheduler.start(day(16)) for _ in range(2)]
    results = {result["status"]: result for result in map(scheduler.finish, twins)}
    assert results.keys() == {"promoted", "waiting"}
    champions.append(results["promoted"]["model_uri"])
    night(16, "up_to_date")

    # Night 17 is missed.
    write_with_new_column(17), write_with_new_column(18)
    champions.append(f"models:/ads/{int(pending.version) + 2}")
    last = night(LAST_NIGHT, "promoted")

    expected = [[1, 2, 3, 4, 5], [7], [6, 8], [12], [13, 14], [15], [16], [17], [18]]
    assert learnt_days("ads") == expected
    versions, client = ancestry("ads"), Registry("ads").client
    assert [f"models:/ads/{version.version}" for version in versions] == champions
    rows = [int(client.get_run(version.run_id).data.params["rows.train"]) for version in versions]
    assert sum(rows) + last["nights"][-1]["metrics"]["rows"] == 15 * ROWS

    full = scheduler.run(day(LAST_NIGHT), "--full")
    full_rows = int(client.get_run(full["run_id"]).data.params["rows.train"])
    # More rows of the last day, which no model has seen.
    unseen = drifting_clicks(FIRST, day(LAST_NIGHT), 200_000)
    unseen = unseen.append_column("is_top", [unseen["position"].to_numpy() == 1])
    pq.write_table(unseen, tmp_path / "unseen.parquet")
    first_auc, warm_auc, full_auc = (
        crossfuse.evaluate(model, tmp_path / "unseen.parquet").metrics["auc"]
        for model in (champions[0], champions[-1], full["model_uri"])
    )
    print(f"AUC: first {first_auc:.4f}, warm {warm_auc:.4f} on {rows[-1]:,} rows")
    print(f"AUC: full {full_auc:.4f} on {full_rows:,} rows")
    assert warm_auc > first_auc
    # One seed's gap varies by about 0.003. tests/benchmarks/warm_start.py measures several.
    assert warm_auc > full_auc - 0.005
    assert rows[-1] <= full_rows / 5
