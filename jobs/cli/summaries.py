"""Each command's result as text for a person."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING

from crossfuse.pipeline.reports.text import counted, figure, size, table
from crossfuse.pipeline.tracking.store import is_embedded

if TYPE_CHECKING:
    from crossfuse.jobs.bench import BenchResult
    from crossfuse.jobs.champion import Aliases, StatusResult
    from crossfuse.jobs.demos.adult import DemoResult
    from crossfuse.jobs.demos.week import NightlyDemoResult
    from crossfuse.jobs.doctor import Diagnosis
    from crossfuse.jobs.evaluate import EvaluateResult
    from crossfuse.jobs.init import InitResult
    from crossfuse.jobs.job import JobResult
    from crossfuse.jobs.nightly import NightlyResult
    from crossfuse.jobs.plan import PlanResult
    from crossfuse.pipeline.driver import TrainResult
    from crossfuse.pipeline.tracking.nights import Night


def of_init(result: "InitResult") -> str:
    task = "a regression" if result.positive is None else f"positive class {result.positive!r}"
    lines = [
        f"Wrote {result.config}: {counted(len(result.features), 'feature')}, "
        f"{counted(result.rows, 'row')}, {task}."
    ]
    lines += [f"The latest rows by {result.time!r} validate."] if result.time else []
    lines += [f"Rows are ranked within each {result.group!r}."] if result.group else []
    lines += [f"Left out {column!r}: {reason}." for column, reason in result.left_out.items()]
    return "\n".join([*lines, f"Next: {command('train', result.config)}"])


def of_train(result: "TrainResult") -> str:
    by_split: dict[str, dict[str, float | None]] = {}
    for key, value in result.metrics.items():
        split, _, name = key.partition("_")
        by_split.setdefault(split, {})[name] = value
    return (
        f"{_metrics_table(by_split)}\n\n"
        f"Registered {result.model_uri}: epoch {result.best_epoch} of {result.epochs}, trained at "
        f"{result.rows_per_second:,.0f} rows/s.\n"
        f"Score rows: {command('predict', result.model_uri, 'DATA', '-o', 'scores.parquet')}\n"
        + (f"See run {result.run_id}: {command('ui')}" if is_embedded() else f"Run {result.run_id}")
    )


def of_nightly(result: "NightlyResult") -> str:
    lines = [_nights_table(result.nights), ""] if len(result.nights) > 1 else []
    lines += [f"{result.date}: {result.status}. {result.reason}"]
    lines += [f"Champion: {result.champion}"] if result.champion else []
    return "\n".join(lines + ([f"Report: {result.report}"] if result.report else []))


def of_status(result: "StatusResult") -> str:
    lines = [f"{result.name} has no champion. `crossfuse nightly` or `promote` makes one."]
    if result.champion:
        learnt = f", with days up to {result.newest_day}" if result.newest_day else ""
        notes = " It was chosen by hand." if result.is_chosen_by_hand else ""
        notes += " It is stale." if result.is_stale else ""
        lines = [f"Champion: {result.champion}, {result.age_hours:,.1f} hours old{learnt}.{notes}"]
    lines += [f"Previous: {result.previous}"] if result.previous else []
    lines += [f"Rolled back: {', '.join(result.rolled_back)}"] if result.rolled_back else []
    if result.nights:
        last = result.nights[-1]
        bad = {n.date: n.reason for n in result.nights if n.date in result.bad_days}
        lines += ["", _nights_table(result.nights), ""]
        lines += [f"{day} is left out: {reason}" for day, reason in bad.items()]
        lines += [] if last.date in bad else [f"{last.date}: {last.reason}"]
        lines += [f"Report: {last.report}"]
    return "\n".join(lines)


def of_aliases(result: "Aliases") -> str:
    return f"Champion: {result.champion}\nPrevious: {result.previous or 'none'}"


def of_demo_nightly(result: "NightlyDemoResult") -> str:
    return (
        f"\n{_nights_table(result.nights)}\n\n"
        f"The last report:  {result.nights[-1].report}\n"
        f"See the champion: {command('status', result.name)}\n"
        f"See the runs:     {command('ui')}"
    )


def _nights_table(nights: "Sequence[Night]") -> str:
    is_regression = any("rmse" in night.metrics for night in nights)
    loss, title = ("rmse", "RMSE") if is_regression else ("logloss", "log loss")
    rows = [["night", "status", "start", "model", title, "champion's", "AUC", "champion's"]]
    metrics = [loss, f"champion_{loss}", "auc", "champion_auc"]
    for night in nights:
        figures = [figure(night.metrics[m]) if m in night.metrics else "" for m in metrics]
        rows.append([night.date, night.status, night.start or "", night.model_uri or "", *figures])
    return table(rows)


def of_plan(result: "PlanResult") -> str:
    workers = counted(len(result.workers), f"{result.device} worker")
    lines = [f"{workers} on {counted(result.hosts, 'host')}"]
    for worker in result.workers:
        memory = f"{size(worker.host_bytes)} of {size(worker.host_capacity)} host memory"
        if worker.gpu_capacity:
            memory = f"{size(worker.gpu_bytes)} of {size(worker.gpu_capacity)} GPU, {memory}"
        shards = [
            [
                f"  {shard.column}",
                shard.sharding + (" cached" if shard.host_bytes and shard.gpu_bytes else ""),
                f"rows {shard.first_row:,}-{shard.first_row + shard.rows - 1:,}",
                f"columns {shard.first_column}-{shard.first_column + shard.width - 1}",
                size(max(shard.host_bytes, shard.gpu_bytes)),
            ]
            for shard in worker.shards
            if shard.rows
        ]
        lines += [f"\nworker {worker.worker}: {memory}", table(shards)]
    return "\n".join(lines)


def of_job(result: "JobResult") -> str:
    if result.output.startswith("{"):
        # The job was given --json, so its object stands alone.
        return result.output
    lines = [result.output, f"Job {result.job_id}: {result.status.lower()}"]
    lines += [f"MLflow: {result.mlflow_url}"] if result.mlflow_url else []
    return "\n".join(lines).lstrip("\n")


def of_evaluate(result: "EvaluateResult") -> str:
    return _metrics_table({counted(result.rows, "row"): result.metrics})


def of_bench(result: "BenchResult") -> str:
    rows = [["work", "contender", "rows/s", "spread", "the first is", "peak memory", "floor"]]
    for found in result.measurements:
        spread = f"{found.spread:.0%}" if found.spread else ""
        speed = [f"{found.rows_per_second:,.0f}", spread, f"{found.speedup:.2f}×"]
        floor = f"{found.floor_share:.0%}" if found.floor_share else ""
        rows.append(
            [found.work, found.contender, *speed, size(int(found.peak_memory_mb * 1e6)), floor]
        )
    rates = " and ".join(f"{rate:,.0f} GFLOP/s in {kind}" for kind, rate in result.gflops.items())
    threads = counted(result.threads, "thread")
    return "\n".join(
        [
            f"{result.device}, {threads}, batches of {result.batch_size:,}",
            f"Matrix products run at {rates}.",
            *(f"{m} takes {', '.join(p) or 'no fast path'}." for m, p in result.fast_paths.items()),
            f"\n{table(rows)}",
        ]
    )


def of_doctor(result: "Diagnosis") -> str:
    versions = table([[name, found or "not installed"] for name, found in result.versions.items()])
    verdict = "\n".join(result.problems) or "Ready to train."
    return "\n\n".join([versions, "\n".join(result.devices), *result.notes, verdict])


def of_demo(result: "DemoResult") -> str:
    import pyarrow.parquet as pq

    metrics = ["valid_logloss", "test_logloss", "test_auc"]
    models = [["model", "registered as", *metrics, "rows/s"]]
    for kind, run in result.runs.items():
        figures = [figure(run.metrics[name]) for name in metrics]
        models.append([kind, run.model_uri, *figures, f"{run.rows_per_second:,.0f}"])
    ranking = result.ranking
    best = [[i.description, figure(i.score), "yes" if i.was_bought else "no"] for i in ranking.best]
    return (
        f"\n{table(models)}\n\n"
        f"{result.best} did best on validation, and scored "
        f"{pq.read_metadata(result.scores).num_rows:,} new rows into {result.scores}.\n\n"
        f"{ranking.model_uri} has learnt what a shop's customers buy again, with a group AUC of "
        f"{figure(ranking.group_auc)}.\nCustomer {ranking.customer} went on to order "
        f"{ranking.bought} of their {ranking.candidates} past items. It ranks these first:\n\n"
        f"{table([['item', 'score', 'ordered'], *best])}\n\n"
        f"Serve that model:  {command('serve', ranking.model_uri)}\n"
        f"Ask it the same:   curl localhost:8000/rank -d {shlex.quote('@' + ranking.request)}\n"
        f"Compare the runs:  {command('ui')}\n"
        f"Use your own data: {command('init', 'DATA', '--label', 'COLUMN', '-o', 'config.yaml')}"
    )


def _metrics_table(columns: Mapping[str, Mapping[str, float | None]]) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(figure(column.get(name)) for column in columns.values())] for name in names]
    return table([["", *columns], *rows])


def command(*arguments: str) -> str:
    """A line to paste, which also works when the environment isn't activated."""
    started_as = sys.argv[0]
    by_name = which("crossfuse") or Path(started_as).name != "crossfuse"
    return shlex.join(["crossfuse" if by_name else started_as, *arguments])
