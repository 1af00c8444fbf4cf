"""The results of `compare`, `tune` and `explain` as text for a person."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from crossfuse.jobs.summaries import command, figure, table

if TYPE_CHECKING:
    from crossfuse.jobs.compare import CompareResult
    from crossfuse.jobs.explain import ExplainResult
    from crossfuse.jobs.tune import TuneResult
    from crossfuse.pipeline.paired import Interval

SHOWN = 8


def of_compare(result: "CompareResult", config: str, overrides: Sequence[str]) -> str:
    metrics = list(result.entries[0].metrics)[:2]
    titles = [title for name in metrics for title in (f"{result.split} {name}", "less the best's")]
    rows = [["model", "seeds", *titles, "parameters", "rows/s"]]
    for entry in result.entries:
        figures = []
        for name in metrics:
            gap = _interval(entry.differences[name], "+") if entry.name != result.best else ""
            figures += [_interval(entry.metrics[name]), gap]
        sizes = f"{entry.parameters:,}", f"{entry.rows_per_second:,.0f}"
        rows.append([entry.name, str(len(entry.run_ids)), *figures, *sizes])
    best = result.entries[0]
    settings = [
        *overrides,
        f"model.type={best.model}",
        *(f"{k}={v}" for k, v in best.settings.items()),
    ]
    settings += [f"{key}=null" for key in best.ignored_keys]
    seeds = "the seeds and " * (len(best.run_ids) > 1)
    return "\n".join(
        [
            table(rows),
            "",
            f"The order is by validation. The intervals are 95%, over {seeds}the rows.",
            *(f"{title} failed: {reason}" for title, reason in result.failures.items()),
            f"Plot: {result.plot}",
            f"Train the best: {command('train', config, *settings)}",
        ]
    )


def of_tune(result: "TuneResult") -> str:
    keys = list(result.trials[-1].settings)
    rows = [["trial", "status", result.metric, *(key.partition(".")[2] for key in keys)]]
    for number, trial in enumerate(result.trials):
        status = "best" if trial is result.best else trial.status
        values = [trial.settings.get(key, "as it stands" * (key == keys[0])) for key in keys]
        rows.append([str(number), status, figure(trial.score), *values])
    gain = f"{figure(result.best.score)}, against {figure(result.trials[0].score)} as it stands"
    if result.best is result.trials[0]:
        gain = f"{figure(result.best.score)}. No trial beat the config as it stands"
    return (
        f"{table(rows)}\n\nWrote {result.config}: {result.metric} {gain}.\n"
        f"Next: {command('train', result.config)}"
    )


def of_explain(result: "ExplainResult") -> str:
    fields = [[name, f"{value:.4g}"] for name, value in result.importance.items()]
    pairs = [[f"{pair.first} × {pair.second}", f"{pair.strength:.4g}"] for pair in result.pairs]
    shares = (
        f"{title}  " + ", ".join(f"{name}: {share:.0%}" for name, share in parts.items())
        for title, parts in (("By order", result.orders), ("By tower", result.towers))
    )
    row = result.row
    largest = ", ".join(f"{name} {v:+.3g}" for name, v in [*row.contributions.items()][:5])
    return "\n\n".join(
        [
            table([["field", "importance"], *fields[:SHOWN]]),
            *[table([["pair", "strength"], *pairs[:SHOWN]])] * bool(pairs),
            "\n".join(shares),
            f"Row {row.number} scores {row.score:.4g}. Its largest contributions: {largest}.",
            f"Wrote {result.html} and {result.json}.",
        ]
    )


def _interval(interval: "Interval", sign: str = "") -> str:
    return f"{interval.value:{sign}.4f} ±{interval.reach:.4f}"
