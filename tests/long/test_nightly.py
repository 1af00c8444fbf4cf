"""Nights on a real MLflow store, trained on plain processes. tests/replay runs them on Ray."""

import html
import json
import re
import shutil
import threading
from contextlib import nullcontext
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from nights import Days, ancestry, day, learnt_days, with_column
from samples import reviews
from training import train
from typer.testing import CliRunner

import crossfuse
from crossfuse.jobs.cli.app import app
from crossfuse.jobs.cli.summaries import of_status
from crossfuse.jobs.demos.clicks import write_day
from crossfuse.pipeline import driver
from crossfuse.pipeline.cluster import session
from crossfuse.pipeline.driver import fitted_setup
from crossfuse.pipeline.nightly import candidate_run
from crossfuse.pipeline.storage.local_files import home
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.storage.lock import locked
from crossfuse.pipeline.tracking.aliases import Registry
from crossfuse.pipeline.tracking.registry import open_model

ROWS = 10_000
SMALL = ["model.hidden_layers=[32]", "train.epochs=1", "train.batch_size=256"]
# So that a close verdict falls the same way on every processor.
SMALL += ["train.precision=float32"]


class Team(Days):
    """Each row has a weight of its own, which shows where it was trained."""

    def __init__(self, folder, name):
        super().__init__(folder / name, ROWS)
        self.name, self.config, self.trained = name, folder / "config.yaml", []
        self.state = home() / "runs" / name / "nightly"
        self.write(1)
        crossfuse.init(self.root, "click", self.config, weight="weight")

    def clicks(self, number):
        weights = 1 + (number * ROWS + np.arange(ROWS)) / 2**20
        return super().clicks(number).append_column("weight", [weights])

    def night(self, number, *overrides, **options):
        return crossfuse.nightly(self.config, [*SMALL, *overrides], date=day(number), **options)

    def statuses(self, *arguments, **options):
        nights = self.night(*arguments, **options).nights
        return [(int(night.date[-2:]), night.status, night.start) for night in nights]

    def promotes(self, *numbers):
        for number in numbers:
            self.write(number)
            assert (result := self.night(number)).status == "promoted", result.reason


def more_clicks(rows):
    return np.where(np.arange(len(rows)) % 25, rows["click"].to_numpy(), 1)


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def team(shared_home, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSFUSE_HOME", str(shared_home))
    made = Team(tmp_path, f"ads-{len(list(tmp_path.parent.iterdir()))}")

    def on_plain_processes(data, stored, run):
        trained = train(fitted_setup(stored, data))
        made.trained.append([w for step in trained.step_weights.values() for w in step])
        for event in trained.events:
            driver._record(stored, event)
            run.log(event)

    monkeypatch.setattr(driver, "_train_on_ray", on_plain_processes)
    monkeypatch.setattr(session, "ray_session", lambda *_: nullcontext())
    return made


def page(result):
    return Path(result.report.removeprefix("file://")).read_text()


def test_every_row_is_learnt_once_through_late_missed_and_rejected_nights(team):
    team.promotes(1)
    assert team.night(1).status == "up_to_date"
    team.write(2, is_finished=False)
    assert team.statuses(2) == [(2, "waiting", None)]
    team.write(3)
    for _ in range(2):
        assert team.statuses(3, "gate.min_auc=0.99") == [(3, "rejected", "warm")]
    team.write(4), team.write(5)
    caught_up = [(4, "promoted", "warm"), (5, "promoted", "warm"), (6, "waiting", None)]
    assert team.statuses(6) == caught_up
    team.write(2), team.write(6)
    last = team.night(6)
    assert learnt_days(team.name) == [[1], [3, 4], [5], [2, 6]]

    del team.trained[1]
    rows = [round((weight - 1) * 2**20) for run in team.trained for weight in run]
    assert len(rows) == len(set(rows)) == 6 * ROWS - last.nights[0].metrics["rows"]
    assert set(range(ROWS, 6 * ROWS)) <= set(rows)
    verdicts = [version.tags["verdict"] for version in Registry(team.name).versions()]
    assert verdicts == ["promoted"] * 3 + ["rejected", "promoted"]


@pytest.mark.parametrize("time", ["time", "null"])
def test_the_gate_takes_rows_of_several_days_and_each_is_learnt_once_afterwards(team, time):
    options = [f"data.time={time}", "gate.min_groups=9999", "gate.max_days=3"]
    for number in range(2, 7):
        team.write(number)
    # The first model has several epochs, so it keeps rows to validate too.
    assert team.night(2, *options, "train.epochs=2").status == "promoted"
    nights = team.night(5, *options).nights
    assert [night.status for night in nights] == ["promoted"] * 3
    assert nights[-1].metrics["rows"] == pytest.approx(0.6 * ROWS, rel=0.05)
    assert "3 days from 2026-01-03 to 2026-01-05" in page(nights[-1])
    last = team.night(6, f"data.time={time}", "gate.max_days=1").nights[0]
    team.trained[0] = {*team.trained[0]}
    rows = [round((weight - 1) * 2**20) for run in team.trained for weight in run]
    assert len(rows) == len(set(rows)) == 6 * ROWS - last.metrics["rows"]
    assert set(range(ROWS, 6 * ROWS)) <= set(rows)


def test_a_group_that_returns_each_day_counts_once(team):
    team.write(2), team.write(3)
    sites = len(team.clicks(1)["site"].unique())
    options = ["gate.group=site", f"gate.min_groups={sites + 20}", "gate.max_days=3"]
    assert team.night(3, *options).nights[0].metrics["rows"] == pytest.approx(0.6 * ROWS, rel=0.05)


def test_a_baseline_stays_until_a_candidate_is_clearly_better(team):
    team.promotes(1)
    idle = ["train.learning_rate=1e-12", "train.table_learning_rate=1e-12", "train.averaging=0"]
    idle += ["nightly.keep_versions=1", "gate.margin=0.5", "gate.max_rows=40", "gate.max_days=1"]
    for number in (2, 3, 4):
        team.write(number)
    assert [night.status for night in team.night(4, *idle).nights] == ["promoted"] * 3
    versions = {str(v.version): v.tags.get("baseline") for v in Registry(team.name).versions()}
    assert versions == {"4": "1", "3": "1", "1": None}
    team.write(5, with_column(rows := team.clicks(5), "click", more_clicks(rows)))
    assert "Beside the baseline, version 1" in page(team.night(5))
    assert "baseline" not in Registry(team.name).versions()[0].tags


def test_a_baseline_whose_files_are_gone_gives_way_to_the_champion(team):
    team.promotes(1, 2)
    (registry := Registry(team.name)).tag("2", {"baseline": "1"})
    with open_model(registry.uri("1")) as model:
        shutil.rmtree(model.path)
    team.promotes(3)


def test_a_day_off_needs_no_data_and_is_learnt_if_it_has_some(team):
    team.promotes(1)
    days_off = f"nightly.days_off=[Saturday, {day(2)}]"
    statuses = [team.night(number, days_off).status for number in (2, 3, 4)]
    assert statuses == ["up_to_date", "up_to_date", "waiting"]
    (team.write(2) / "part-0.parquet").unlink()
    team.write(3, team.clicks(3)[:0])
    assert [team.night(number, days_off).status for number in (2, 3)] == ["up_to_date"] * 2
    team.write(3)
    assert team.night(3, days_off).status == "promoted"


def test_exit_zero_covers_the_verdicts_that_a_retry_would_repeat(team):
    team.write(2, team.clicks(2).drop_columns("price"))

    def status(number, *options):
        words = ["nightly", str(team.config), *SMALL, "--date", str(day(number)), *options]
        return CliRunner().invoke(app, words).exit_code

    assert [status(2), status(2, "--exit-zero"), status(3, "--exit-zero")] == [4, 0, 5]


def test_a_catch_up_on_ray_starts_its_workers_once_and_learns_as_separate_nights_do(
    tmp_path, caplog
):
    caplog.set_level("INFO", "crossfuse")
    team, starts, scores = Team(tmp_path, "ads"), {}, {}
    team.write(2), team.write(3)
    with session.ray_session(2):
        for name, nights in {"together": [3], "apart": [1, 2, 3]}.items():
            caplog.clear()
            for number in nights:
                result = team.night(number, f"name={name}", "cluster.workers=2", since=day(1))
            assert result.champion == f"models:/{name}/3"
            starts[name] = caplog.text.count("Starting workers")
            scores[name] = crossfuse.load(result.champion).predict(team.clicks(4))
    assert starts == {"together": 1, "apart": 3}
    assert scores["together"] == scores["apart"]


def test_a_bad_day_blocks_nothing_and_can_be_skipped_accepted_or_fixed(team, caplog):
    team.promotes(1)
    for number in (2, 3):
        rows = team.clicks(number)
        team.write(number, with_column(rows, "price", rows["price"].to_numpy() * 100))
    part = team.write(4) / "part-0.parquet"
    part.write_bytes(part.read_bytes()[:5000])
    result = team.night(4)
    assert [night.status for night in result.nights] == ["bad_data"] * 3
    assert "'price' has drifted" in result.nights[0].reason
    assert "truncated" in page(result)
    assert team.night(4, accept=[day(4)]).run_id == result.run_id
    assert team.night(2, skip=[day(2)]).status == "up_to_date"
    team.write(2), team.write(4)
    assert team.night(4, accept=[day(3)]).status == "promoted"
    assert learnt_days(team.name) == [[1], [3, 4]]
    assert "2026-01-04 can't be accepted" in caplog.text
    assert "2026-01-03 is accepted despite this: 'price'" in caplog.text
    assert crossfuse.status(team.name).bad_days == ["2026-01-02"]


def test_accepting_a_day_does_not_cover_files_written_later(team):
    team.promotes(1)
    with pytest.raises(crossfuse.InputError, match="no files to accept"):
        team.night(2, accept=[day(2)])
    team.write(2)
    team.night(1, accept=[day(2)])
    team.write(2, with_column(team.clicks(2), "click", 1 - team.clicks(2)["click"].to_numpy()))
    assert team.night(2).status == "bad_data"


def test_shuffled_labels_and_a_fault_outside_the_sample_are_bad_data(team, monkeypatch):
    team.promotes(1, 2)
    rows = team.clicks(3)
    team.write(3, with_column(rows, "click", np.roll(rows["click"], 1)))
    assert "Are the labels in line?" in team.night(3).reason
    monkeypatch.setattr("crossfuse.pipeline.nightly.summary.SAMPLE_ROWS", 5000)
    monkeypatch.setattr("crossfuse.pipeline.nightly.day_status.SAMPLE_ROWS", 5000)
    rows = team.clicks(4)
    team.write(4, with_column(rows, "item_id", np.append(rows["item_id"][:-1], 0.5)))
    result = team.night(4)
    assert (result.status, result.champion) == ("bad_data", f"models:/{team.name}/2")
    assert "holds 0.5" in result.reason


def test_full_retrains_slide_their_window_and_replace_a_rewritten_day(team):
    team.write(2), team.write(3)
    # Between two sound retrains, noise would decide.
    weak = "train.table_learning_rate=0.0001"
    assert team.night(3, weak).status == "promoted"
    assert learnt_days(team.name) == [[1, 2, 3]]
    team.write(2), team.write(4)
    assert team.night(3).status == "up_to_date"
    team.write(2, team.clicks(2).slice(0, 9000))
    longer = ["train.epochs=3", "nightly.window_days=3"]
    assert team.night(3, "nightly.on_rewrite=ignore").status == "up_to_date"
    result = team.night(4, *longer)
    assert "because 2026-01-02 was rewritten" in page(result)
    assert learnt_days(team.name) == [[2, 3, 4]]

    team.write(5)
    # The retrain is rejected, and the night then falls back on a warm start.
    due = ["nightly.window_days=1", "nightly.full_every_days=1", weak]
    full, warm = team.night(5, *due).nights
    assert (full.start, full.status, warm.start) == ("full", "rejected", "warm")


def test_a_backfill_and_then_rollbacks_that_no_rerun_undoes(team):
    team.write(2), team.write(3)
    assert [status for _, status, _ in team.statuses(3, since=day(1))] == ["promoted"] * 3
    uri = f"models:/{team.name}/"
    assert vars(crossfuse.rollback(team.name)) == {
        "name": team.name,
        "champion": f"{uri}2",
        "previous": f"{uri}1",
    }
    assert (team.night(3).status, team.night(3).champion) == ("up_to_date", f"{uri}2")
    status = crossfuse.status(team.name)
    assert (status.is_chosen_by_hand, status.rolled_back) == (True, [f"{uri}3"])
    assert crossfuse.rollback(team.name).champion == f"{uri}1"
    with pytest.raises(crossfuse.InputError, match="no champion before version 1"):
        crossfuse.rollback(team.name)
    team.write(4)
    assert team.statuses(4, skip=[day(3)]) == [(4, "promoted", "warm")]
    assert learnt_days(team.name) == [[1], [2, 4]]

    status = crossfuse.status(team.name, max_age_hours=1)
    assert (status.champion, status.newest_day, status.is_stale) == (f"{uri}4", "2026-01-04", False)
    assert [night.date for night in status.nights] == [str(day(n)) for n in (1, 2, 3, 4)]
    assert crossfuse.status(team.name, max_age_hours=0).is_stale


def test_a_model_trained_by_hand_is_promoted_and_learns_on(team, monkeypatch):
    monkeypatch.setattr(session, "check_local_machine", lambda config: None)
    write_day(team.root, date(2999, 1, 1), team.clicks(1).slice(0, 50))
    # On few rows, so that the next night's gain is clear to the gate.
    by_hand = crossfuse.train(team.config, [*SMALL, "data.valid_share=0.5"]).model_uri
    assert crossfuse.status(team.name, max_age_hours=1).is_stale
    assert crossfuse.promote(by_hand).champion == by_hand
    assert team.night(1).status == "up_to_date"
    team.write(2, with_column(team.clicks(2), "click", np.roll(team.clicks(2)["click"], 1)))
    assert "Are the labels in line?" in team.night(2).reason
    team.promotes(2)
    assert [version.tags.get("days") for version in ancestry(team.name)] == [None, "2026-01-02"]
    with pytest.raises(crossfuse.InputError, match="predicts something else"):
        team.night(2, "data.positive=0")


def test_a_day_that_only_validated_a_model_trained_by_hand_is_still_to_learn(team, monkeypatch):
    monkeypatch.setattr(session, "check_local_machine", lambda config: None)
    team.write(2)
    by_date = [*SMALL, "data.time=date", "data.learn_valid=false"]
    crossfuse.promote(crossfuse.train(team.config, by_date).model_uri)
    team.night(2)
    assert Registry(team.name).versions()[0].tags["days"] == "2026-01-02"


def test_a_day_that_was_learnt_from_another_folder_counts_if_it_is_the_same(team, monkeypatch):
    monkeypatch.setattr(session, "check_local_machine", lambda config: None)
    copy = team.root.parent / "env=dev" / "copy"
    write_day(copy, day(1), team.clicks(1).sort_by("price"))
    write_day(copy, day(2), with_column(rows := team.clicks(2), "click", more_clicks(rows)))
    crossfuse.promote(crossfuse.train(team.config, [*SMALL, f"data.train={copy}"]).model_uri)
    team.write(2), team.write(3)
    team.night(3)
    days = [version.tags.get("days") for version in Registry(team.name).versions()]
    assert days == ["2026-01-03", "2026-01-02", None]


def test_days_that_are_always_late_give_a_champion(team):
    assert team.statuses(2) == [(1, "promoted", "full"), (2, "waiting", None)]


def test_no_change_of_type_blocks_later_nights(team, caplog):
    def write(number, **columns):
        rows = team.clicks(number)
        rows = rows.append_column("is_top", [rows["position"].to_numpy() == 1])
        rows = rows.append_column("session", rows["user_id"])
        for column, values in columns.items():
            rows = with_column(rows, column, values * (ROWS // len(values)))
        team.write(number, rows)

    overrides = ["features.is_top=id", "data.time=time", "gate.group=session"]
    write(1), write(2, session=[0.5]), write(3, is_top=["yes", "no"], time=["noon"])
    nights = team.night(3, *overrides, since=day(1)).nights
    assert [night.status for night in nights] == ["promoted", "bad_data", "promoted"]
    assert "'session' holds 0.5" in nights[1].reason
    assert "sampled at random" in caplog.text


def test_a_newest_day_that_is_rewritten_or_skipped_is_named_and_never_judged_on(team):
    # Without a time, the gate's rows are known by their places, which a rewrite moves.
    team.config.write_text(re.sub(r"\n  time: .*", "", team.config.read_text()))
    team.promotes(1)
    team.write(1, team.clicks(1).slice(100))
    assert "2026-01-01 was rewritten. The next new day" in team.night(1).reason
    team.write(2)
    assert team.statuses(2, "nightly.on_rewrite=ignore") == [(2, "promoted", "warm")]
    assert not set(team.trained[0]) & set(team.trained[1])
    assert "the champion has learnt it" in team.night(2, skip=[day(2)]).reason


def test_a_full_retrain_that_was_rolled_back_stays_so(team):
    team.promotes(1)
    team.write(2)
    options = "train.epochs=2", "train.schedule=cosine"
    assert team.statuses(2, *options, full=True) == [(2, "promoted", "full")]
    crossfuse.rollback(team.name)
    assert team.statuses(2, *options, full=True) == [(2, "up_to_date", None)]


def test_retention_keeps_what_the_aliases_need_and_a_lost_checkpoint_is_survived(team, caplog):
    team.promotes(1, 2, 3)
    team.write(4)
    assert team.night(4, "nightly.keep_versions=1", "gate.min_auc=0.99").status == "rejected"
    assert [str(version.version) for version in Registry(team.name).versions()] == ["4", "3", "2"]
    kept = sorted((team.state / "runs").iterdir())
    assert [folder.name[:10] for folder in kept] == [str(day(n)) for n in (2, 3, 4)]
    next(kept[1].rglob("tables-*")).write_bytes(b"damaged")
    team.promotes(4)
    assert "fails its checksum" in caplog.text
    shutil.rmtree(team.state)
    # With more clicks than the champion expects, so that the verdict isn't close.
    team.write(5, with_column(rows := team.clicks(5), "click", more_clicks(rows)))
    assert team.night(5).status == "promoted"
    assert Registry(team.name).versions()[0].tags["parent"] == "5"


def test_a_crash_before_the_alias_moves_is_finished_without_training_again(team, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Registry, "promote", lambda *_: 1 / 0)
        team.night(1)
    assert team.night(1).champion == f"models:/{team.name}/1"
    assert len(team.trained) == 1


def test_a_person_s_choice_during_a_night_stands(team, monkeypatch):
    team.promotes(1, 2)
    judge = candidate_run.judge

    def after_a_rollback(*arguments):
        with pytest.raises(crossfuse.InputError, match="no verdict yet"):
            crossfuse.promote(f"models:/{team.name}/3")
        crossfuse.rollback(team.name)
        return judge(*arguments)

    monkeypatch.setattr(candidate_run, "judge", after_a_rollback)
    team.write(3), team.write(4)
    assert team.statuses(4) == [(3, "rejected", "warm"), (4, "up_to_date", None)]
    rerun = team.night(3)
    assert (rerun.status, rerun.champion) == ("up_to_date", f"models:/{team.name}/1")


def test_a_run_waits_for_the_lock_and_the_day_only_if_told_to(team, monkeypatch):
    with locked(Folder(str(team.state)), 60):
        assert "holds the lock" in team.night(1).reason
    (marker := team.root / f"date={day(1)}/_SUCCESS").unlink()
    assert team.night(1).status == "waiting"
    monkeypatch.setattr("crossfuse.jobs.nightly.POLL_SECONDS", 0.1)
    threading.Timer(1, marker.touch).start()
    assert team.statuses(1, "nightly.wait_minutes=5") == [(1, "promoted", "full")]


def test_the_report_and_the_webhook_keep_text_as_text(team, monkeypatch, caplog):
    posts, column, value = [], "<img alt>", "<script>{{ 7 * 7 }}</script>"

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    def write(number, values):
        team.write(number, team.clicks(number).append_column(column, values))

    overrides = [f"features.{column}=id", f"gate.slices=['{column}', price]", "gate.group=user_id"]
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CROSSFUSE_WEBHOOK", f"http://127.0.0.1:{server.server_port}/secret")
        write(1, [[value, "plain"] * (ROWS // 2)])
        good = team.night(1, *overrides)
        write(2, pa.nulls(ROWS))
        bad = team.night(2, *overrides)
        server.shutdown()
    assert (
        [post["status"] for post in posts] == [good.status, bad.status] == ["promoted", "bad_data"]
    )
    assert column in posts[1]["reason"] and "<" not in posts[1]["text"]
    assert "status 500" in caplog.text and "secret" not in caplog.text
    for text in (page(good), page(bad)):
        assert column not in text and "<script" not in text and column in html.unescape(text)
        assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="(.*?)"', text))
    assert value in html.unescape(page(good))
    headings = re.findall(r"<h\d>(\w+)", page(good))
    assert headings == ["promoted", "Comparison", "Calibration", "Slices", "Data", "Trend"]


def test_a_numeric_label_a_second_label_and_a_text_go_through_the_nights(team):
    def write(number, scale=1):
        rows = reviews(team.clicks(number).append_column("age", [np.arange(ROWS) % 60.0]), number)
        team.write(number, with_column(rows, "spend", scale * rows["spend"].to_numpy()))

    options = ["data.label=[spend,click]", "data.positive=null", "gate.slices=[site]"]
    options += ["features.age=number", "features.review=text", "model.type=pnn", "train.epochs=3"]
    for number in (1, 2):
        write(number)
    first = team.night(1, *options)
    assert first.status == "promoted" and first.nights[0].metrics["rmse"] < 150
    second = team.night(2, *options)
    assert second.nights[0].start == "warm" and "The RMSE" in second.reason
    assert "the label 'click'" in html.unescape(page(second)) and "Calibration" not in page(second)
    assert "RMSE" in of_status(crossfuse.status(team.name))
    write(3, scale=100)
    assert "'spend' has drifted" in team.night(3, *options).reason
    rows = reviews(team.clicks(3).append_column("age", [np.arange(ROWS) % 60.0]), 3)
    team.write(3, with_column(rows, "click", np.zeros(ROWS, int)))
    assert "0.00% of 'click' is positive" in team.night(3, *options).reason
    write(4)
    assert team.night(4, *options, "features.price=null").nights[-1].start == "full"


def test_a_full_retrain_picks_a_numeric_label_s_loss_anew(team):
    for number in (1, 2):
        rows = team.clicks(number)
        team.write(
            number,
            rows.append_column(
                "spend", [rows["click"].to_numpy() * 2.5 * (1 + np.arange(ROWS) % 20)]
            ),
        )
    options = ["data.label=[click,spend]", "data.positive=null"]
    first = team.night(1, *options, "defaults=1")
    second = team.night(2, *options, full=True).nights[0]
    losses = []
    for night in (first, second):
        with open_model(night.model_uri) as model:
            losses.append(model.target.others[0].loss)
    assert losses == ["squared", "tweedie"]


def test_a_table_s_partitions_are_its_days_and_compaction_is_no_rewrite(team, tmp_path):
    table, weights = tmp_path / "table", []

    def night(number):
        rows = team.clicks(number).append_column("date", [[day(number)] * ROWS])
        for half in (rows[:4000], rows[4000:]):
            write_deltalake(table, half, mode="append", partition_by=["date"])
        weights.extend(rows["weight"].cast("float32").to_pylist())
        return team.statuses(number, f"data.train={table}", "data.time=null")

    assert night(1) == [(1, "promoted", "full")]
    assert DeltaTable(table).optimize.compact()["numFilesRemoved"] == 2
    assert night(2) == [(2, "promoted", "warm")]
    learnt = sorted(weight for run in team.trained for weight in run)
    assert learnt[:ROWS] == weights[:ROWS]
    assert len(learnt) == len({*learnt}) == pytest.approx(1.8 * ROWS, rel=0.02)
    DeltaTable(table).delete(f"weight < {weights[50]}")
    assert night(3)[0][::2] == (3, "full")


def test_a_day_with_too_few_rows_is_rejected(team):
    pq.write_table(
        team.clicks(1).filter(np.arange(ROWS) < 12), team.root / f"date={day(1)}/part-0.parquet"
    )
    result = team.night(1)
    assert (result.status, result.champion) == ("rejected", None), result.reason


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.valid=x.parquet", "no use for data.valid"),
        ("data.train=[a, b]", "the one folder"),
        ("features=null", "list its features"),
        ("features.prise=number", "Did you mean 'price'"),
        ("gate.slices=devise", "gate.slices names 'devise'"),
        ("checks.ignore=prise", "not a feature"),
        ("nightly.first_day=2026-02-01", "before nightly.first_day"),
        ("nightly.time_zone=Europe/Pariss", "Did you mean 'Europe/Paris'"),
    ],
)
def test_a_config_that_no_night_could_use_is_refused(team, override, message):
    with pytest.raises(crossfuse.InputError, match=message):
        team.night(1, override)
