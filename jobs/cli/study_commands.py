"""The commands that find out which model serves the data, and why."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import crossfuse
from crossfuse.jobs.cli.options import (
    ConfigFile,
    Data,
    Json,
    Model,
    Overrides,
    Word,
    given,
    option,
    run,
)
from crossfuse.jobs.cli.summaries import command
from crossfuse.pipeline.reports.text import figure, table

if TYPE_CHECKING:
    from crossfuse.jobs.compare import CompareResult
    from crossfuse.jobs.explain import ExplainResult
    from crossfuse.jobs.tune import TuneResult
    from crossfuse.pipeline.metrics.intervals import Interval

SHOWN = 8

Sweep = Annotated[list[str] | None, option("KEY=A,B", "A key's values to try. Repeatable.")]
Parallel = Annotated[int | None, Option(help="Runs at a time. Default: by the cores and memory.")]
Restart = Annotated[bool, Option("--restart", help="Forget the runs that have ended.")]


def compare(
    context: Context,
    config: ConfigFile,
    overrides: Overrides = None,
    models: Annotated[str, Option(metavar="A,B", help="Default: the config's, and trees.")] = "",
    seeds: Annotated[int, Option(help="Runs of each model.")] = 3,
    sweep: Sweep = None,
    parallel: Parallel = None,
    restart: Restart = False,
    as_json: Json = False,
) -> None:
    """Train several models and seeds on one split, and rank them."""
    options = given(context)
    options["models"] = models.replace(",", " ").split()
    summary = partial(of_compare, config=config, overrides=overrides or ())
    run(lambda: crossfuse.compare(**options), summary, as_json)


def tune(
    context: Context,
    config: ConfigFile,
    overrides: Overrides = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Default: CONFIG-tuned.yaml.")
    ] = None,
    trials: Annotated[int, Option(help="The most settings to try.")] = 16,
    minutes: Annotated[float | None, Option(help="Start no trial after this long.")] = None,
    sweep: Sweep = None,
    parallel: Parallel = None,
    restart: Restart = False,
    as_json: Json = False,
) -> None:
    """Search for better settings on the validation rows, and write the best config."""
    run(lambda: crossfuse.tune(**given(context)), of_tune, as_json)


def explain(
    context: Context,
    model: Model,
    data: Data,
    output: Annotated[
        str, Option("--output", "-o", metavar="PAGE", help="The JSON goes beside it.")
    ] = "explanation.html",
    row: Annotated[int, Option(help="The row whose score is explained, from 0.")] = 0,
    rows: Annotated[int, Option(help="The size of the sample.")] = 500,
    label: Annotated[Word, option("COL", "Default: the first.")] = None,
    as_json: Json = False,
) -> None:
    """Show which fields, pairs and towers a model's scores come from."""
    run(lambda: crossfuse.explain(**given(context)), of_explain, as_json)


def of_compare(result: "CompareResult", config: str, overrides: Sequence[str]) -> str:
    metrics = list(result.entries[0].metrics)
    metrics = metrics[:2] + [name for name in metrics if name == "group_auc"]
    titles = [title for name in metrics for title in (f"{result.split} {name}", "less the best's")]
    rows = [["model", "seeds", *titles, "parameters", "rows/s"]]
    for entry in result.entries:
        figures = []
        for name in metrics:
            gap = _interval(entry.differences[name], "+") if entry.name != result.best else ""
            figures += [_interval(entry.metrics[name]), gap]
        sizes = f"{entry.parameters:,}", f"{entry.rows_per_second:,.0f}"
        rows.append([entry.name, str(len(entry.run_ids)), *figures, *sizes])
    best = next((entry for entry in result.entries if entry.model != "trees"), result.entries[0])
    advice = "Train the best" if best.name == result.best else "Train the best network"
    settings = [
        *overrides,
        f"model.type={best.model}",
        *(f"{k}={v}" for k, v in best.settings.items()),
    ]
    settings += [f"{key}=null" for key in best.ignored_keys]
    seeds = "the seeds and " if len(best.run_ids) > 1 else ""
    return "\n".join(
        [
            table(rows),
            "",
            f"The order is by validation. The intervals are 95%, over {seeds}the rows.",
            *(f"{title} failed: {reason}" for title, reason in result.failures.items()),
            f"Plot: {result.plot or 'none'}",
            *(
                []
                if best.model == "trees"
                else [f"{advice}: {command('train', config, *settings)}"]
            ),
        ]
    )


def of_tune(result: "TuneResult") -> str:
    keys = list(result.trials[-1].settings)
    rows = [["trial", "status", result.metric, *(key.partition(".")[2] for key in keys)]]
    for number, trial in enumerate(result.trials):
        status = "best" if trial is result.best else trial.status
        values = [trial.settings.get(key, "as it stands" if key == keys[0] else "") for key in keys]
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
            *([table([["pair", "strength"], *pairs[:SHOWN]])] if pairs else []),
            "\n".join(shares),
            f"Row {row.number} scores {row.score:.4g}. Its largest contributions: {largest}.",
            f"Wrote {result.html} and {result.json}.",
        ]
    )


def _interval(interval: "Interval", sign: str = "") -> str:
    return f"{interval.value:{sign}.4f} ±{interval.reach:.4f}"
