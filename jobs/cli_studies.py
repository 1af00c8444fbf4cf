"""The commands that find out which model serves the data, and why."""

from typing import Annotated

from typer import Option

import crossfuse
from crossfuse.jobs import study_summaries
from crossfuse.jobs.cli_options import ConfigFile, Data, Json, Model, Overrides, run

Sweep = Annotated[
    list[str] | None, Option(metavar="KEY=A,B", help="A key's values to try. Repeat for more keys.")
]
Parallel = Annotated[int | None, Option(help="Runs at a time. Default: by the cores and memory.")]
Restart = Annotated[bool, Option("--restart", help="Forget the runs that have ended.")]


def compare(
    config: ConfigFile,
    overrides: Overrides = None,
    models: Annotated[str, Option(metavar="A,B", help="Default: the config's model.")] = "",
    seeds: Annotated[int, Option(help="Runs of each model.")] = 3,
    sweep: Sweep = None,
    parallel: Parallel = None,
    restart: Restart = False,
    as_json: Json = False,
) -> None:
    """Train several models and seeds on one split, and rank them."""
    run(
        lambda: crossfuse.compare(
            config,
            overrides or (),
            models=models.replace(",", " ").split(),
            seeds=seeds,
            sweep=sweep or (),
            parallel=parallel,
            restart=restart,
        ),
        lambda result: study_summaries.of_compare(result, config, overrides or ()),
        as_json,
    )


def tune(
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
    run(
        lambda: crossfuse.tune(
            config,
            overrides or (),
            output=output,
            trials=trials,
            minutes=minutes,
            sweep=sweep or (),
            parallel=parallel,
            restart=restart,
        ),
        study_summaries.of_tune,
        as_json,
    )


def explain(
    model: Model,
    data: Data,
    output: Annotated[
        str, Option("--output", "-o", metavar="PAGE", help="The JSON goes beside it.")
    ] = "explanation.html",
    row: Annotated[int, Option(help="The row whose score is explained, from 0.")] = 0,
    rows: Annotated[int, Option(help="The size of the sample.")] = 500,
    label: Annotated[str | None, Option(metavar="COL", help="Default: the first.")] = None,
    as_json: Json = False,
) -> None:
    """Show which fields, pairs and towers a model's scores come from."""
    run(
        lambda: crossfuse.explain(model, data, output, row=row, rows=rows, label=label),
        study_summaries.of_explain,
        as_json,
    )
