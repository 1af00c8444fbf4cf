"""The command line. Each command parses its arguments, calls one function and prints the result."""

import logging
import os
import signal
import sys
from itertools import takewhile
from types import FrameType
from typing import Annotated

import typer
from typer import Argument, Context, Option

import crossfuse
from crossfuse.jobs.arguments import split_overrides
from crossfuse.jobs.cli import data_commands, study_commands, summaries
from crossfuse.jobs.cli.options import (
    CONFIG_HELP,
    Address,
    ConfigFile,
    Data,
    JobId,
    Json,
    Model,
    Name,
    Overrides,
    Word,
    Words,
    given,
    option,
    run,
)
from crossfuse.pipeline.errors import InputError, RunError, full_traceback
from crossfuse.pipeline.storage.credentials import redacted
from crossfuse.pipeline.system import limits
from crossfuse.pipeline.system.process import collect_garbage_rarely
from crossfuse.pipeline.tracking.nights import EXIT_STATUSES

app = typer.Typer(
    help="Train click-through and other tabular models on Parquet. Start with `crossfuse demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
job = typer.Typer(help="Follow, check or stop a submitted job.", no_args_is_help=True)
app.add_typer(job, name="job")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"crossfuse {crossfuse.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    debug: Annotated[bool, Option("--debug", help="Print tracebacks, in any command.")] = False,
) -> None:
    pass


@app.command()
def demo(
    week: Annotated[bool, Option("--nightly", help="Replay a week of nightly runs.")] = False,
    as_json: Json = False,
) -> None:
    """Train on bundled data, and rank a real customer's candidates."""
    if week:
        run(lambda: crossfuse.demo_nightly(), summaries.of_demo_nightly, as_json)
    else:
        run(lambda: crossfuse.demo(), summaries.of_demo, as_json)


app.command()(data_commands.convert)


@app.command()
def init(
    context: Context,
    data: Data,
    output: Annotated[str, Option("--output", "-o", metavar="CONFIG", help="The file to write.")],
    label: Annotated[Words, option("COL", "Two classes, or a number. Repeatable.")] = None,
    ignore: Annotated[Words, option("COL", "A column to leave out. Repeatable.")] = None,
    keep: Annotated[Words, option("COL", "A column to use, though it seems a leak.")] = None,
    text: Annotated[Words, option("COL", "A column of text. Repeatable.")] = None,
    task: Annotated[Words, option("TASK", "classification or regression, for each label.")] = None,
    positive: Annotated[Word, option("CLASS", "Default: 1, true or yes, else the rarer.")] = None,
    weight: Annotated[Word, option("COL", "Each row's weight.")] = None,
    time: Annotated[Word, option("COL", "Validate on the latest rows by this column.")] = None,
    group: Annotated[Word, option("COL", "The request, order or session of each row.")] = None,
    presets: Annotated[
        list[str] | None,
        Option(
            "--preset",
            metavar="NAME",
            help="criteo, avazu, credit, text, days, dcn-paper or drim-paper. Repeat to combine.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace CONFIG if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Profile a data set and write a config for it."""
    run(lambda: crossfuse.init(**given(context)), summaries.of_init, as_json)


@app.command()
def train(
    config: Annotated[str | None, Argument(metavar="CONFIG", help=CONFIG_HELP)] = None,
    overrides: Overrides = None,
    resume: Annotated[Word, option("RUN", "An MLflow run id or a run's folder, to finish.")] = None,
    profile: Annotated[bool, Option("--profile", help="Save a trace of five steps.")] = False,
    as_json: Json = False,
) -> None:
    """Train a model and register it in MLflow."""
    path, changes = split_overrides([config, *(overrides or ())] if config else [])
    changes = [*changes, "speed.profile=true"] if profile else changes
    run(lambda: crossfuse.train(path, changes, resume=resume), summaries.of_train, as_json)


@app.command()
def nightly(
    context: Context,
    config: ConfigFile,
    overrides: Overrides = None,
    date: Annotated[Word, option("DAY", "YYYY-MM-DD. Default: yesterday.")] = None,
    since: Annotated[Word, option("DAY", "Backfill: run each night from here to --date.")] = None,
    skip: Annotated[Words, option("DAY", "Never learn this day. It is remembered.")] = None,
    accept: Annotated[Words, option("DAY", "Learn this day despite its checks.")] = None,
    full: Annotated[bool, Option("--full", help="Retrain from the start tonight.")] = False,
    exit_zero: Annotated[
        bool, Option("--exit-zero", help="Also exit with 0 for rejected and bad_data.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Learn the new day, and promote the result unless it is shown to be worse.

    Exits with 0 for promoted and up_to_date, 3 for rejected, 4 for bad_data and 5 for waiting.
    """
    options = {key: value for key, value in given(context).items() if key != "exit_zero"}
    result = run(lambda: crossfuse.nightly(**options), summaries.of_nightly, as_json)
    raise typer.Exit(
        0 if exit_zero and result.status != "waiting" else EXIT_STATUSES[result.status]
    )


@app.command()
def status(
    name: Name,
    max_age_hours: Annotated[
        float | None, Option(min=0, help="Exit with 3 if the champion is older, or missing.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a model's champion, its age and the recent nights."""
    if run(lambda: crossfuse.status(name, max_age_hours), summaries.of_status, as_json).is_stale:
        raise typer.Exit(3)


@app.command()
def promote(
    model: Annotated[str, Argument(metavar="MODEL", help="Such as models:/ads/3.")],
    as_json: Json = False,
) -> None:
    """Make a registered version the champion, without the gate."""
    run(lambda: crossfuse.promote(model), summaries.of_aliases, as_json)


@app.command()
def rollback(name: Name, as_json: Json = False) -> None:
    """Go back to the previous champion."""
    run(lambda: crossfuse.rollback(name), summaries.of_aliases, as_json)


@app.command()
def plan(
    context: Context,
    config: ConfigFile,
    overrides: Overrides = None,
    hosts: Annotated[int | None, Option(min=1, help="Describe a cluster: its hosts,")] = None,
    host_gb: Annotated[float | None, Option(help="the memory of each,")] = None,
    gpu_gb: Annotated[float | None, Option(help="and the memory of each worker's GPU.")] = None,
    no_data: Annotated[bool, Option("--no-data", help="Give each table its full size.")] = False,
    as_json: Json = False,
) -> None:
    """Show each worker's shards and memory, without training."""
    options = given(context)
    options["read_data"] = not options.pop("no_data")
    run(lambda: crossfuse.plan(**options), summaries.of_plan, as_json)


@app.command()
def submit(
    context: Context,
    arguments: Annotated[list[str], Argument(metavar="-- COMMAND", help="Such as train CONFIG.")],
    address: Address = None,
    detach: Annotated[bool, Option("--detach", help="Return once the job is accepted.")] = False,
    env: Annotated[Words, option("NAME", "A variable to send. Repeatable.")] = None,
    credentials: Annotated[bool, Option(help="Send the S3, MLflow and webhook variables.")] = True,
    stop_on_interrupt: Annotated[
        bool, Option("--stop-on-interrupt", help="Stop the job on Ctrl-C or SIGTERM.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a command on a Ray cluster, and exit with its status."""
    result = run(lambda: crossfuse.submit(**given(context)), summaries.of_job, as_json)
    raise typer.Exit(result.exit_status or 0)


@job.command()
def follow(job_id: JobId, address: Address = None, as_json: Json = False) -> None:
    """Show a job's log until it ends, and exit with its status."""
    result = run(lambda: crossfuse.follow_job(job_id, address), summaries.of_job, as_json)
    raise typer.Exit(result.exit_status or 0)


@job.command("status")
def job_status(job_id: JobId, address: Address = None, as_json: Json = False) -> None:
    """Show whether a job is running, and its MLflow link."""
    run(lambda: crossfuse.job_status(job_id, address), summaries.of_job, as_json)


@job.command()
def stop(job_id: JobId, address: Address = None, as_json: Json = False) -> None:
    """Stop a job. `train --resume` can finish it later."""
    run(lambda: crossfuse.stop_job(job_id, address), summaries.of_job, as_json)


@app.command()
def evaluate(model: Model, data: Data, as_json: Json = False) -> None:
    """Measure a model on labelled rows."""
    run(lambda: crossfuse.evaluate(model, data), summaries.of_evaluate, as_json)


for command in (
    data_commands.predict,
    data_commands.export,
    data_commands.embeddings,
    study_commands.compare,
    study_commands.tune,
    study_commands.explain,
):
    app.command()(command)


@app.command()
def bench(
    context: Context,
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="SUITE|KEY=VALUE",
            help="towers, step, reader, job, workers or rows; by default, all but rows. "
            "The keys are train.precision and those of speed.",
        ),
    ] = None,
    repeats: Annotated[int, Option(help="Laps for each contender.")] = 3,
    batch_size: Annotated[int, Option(help="Rows in a step.")] = 4096,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    peers: Annotated[Word, option("PYTHON", "Of an environment with the peers installed.")] = None,
    fuxictr: Annotated[Word, option("DIR", "A checkout of FuxiCTR.")] = None,
    as_json: Json = False,
) -> None:
    """Measure this machine's training speed, beside plain forms and peers."""
    options = {key: value for key, value in given(context).items() if key != "words"}
    suites = [word for word in words or () if "=" not in word]
    overrides = [word for word in words or () if "=" in word]
    run(lambda: crossfuse.bench(suites, overrides, **options), summaries.of_bench, as_json)


@app.command()
def serve(
    context: Context,
    model: Model,
    host: Annotated[str, option("ADDRESS", "0.0.0.0 lets other hosts in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    workers: Annotated[int | None, Option(help="Processes. Default: one a core, up to 4.")] = None,
    max_bytes: Annotated[int, Option(help="In a request.")] = limits.REQUEST_BYTES,
    max_rows: Annotated[int, Option(help="In a request.")] = limits.REQUEST_ROWS,
    max_queue: Annotated[int, Option(help="Requests that a worker holds, before a 503.")] = 64,
    drain_seconds: Annotated[int, Option(help="How long to keep answering after SIGTERM.")] = 0,
) -> None:
    """Score over HTTP, and follow an alias such as models:/ads@champion.

    With CROSSFUSE_SERVE_TOKEN set, requests need it as their bearer token.
    """
    crossfuse.serve(**given(context))


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000) -> None:
    """Serve the MLflow UI for the local runs."""
    crossfuse.ui(port)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Report versions and devices, and how to fix a mismatch."""
    if run(lambda: crossfuse.doctor(), summaries.of_doctor, as_json).problems:
        raise typer.Exit(1)


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each line, since the progress bar swaps it to keep lines whole."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + redacted(record.getMessage()), file=sys.stderr)


def main() -> None:
    collect_garbage_rarely()
    logger = logging.getLogger("crossfuse")
    logger.handlers, logger.propagate = [_StandardError()], False
    # The words after `--` belong to the command that `submit` runs.
    own = list(takewhile(lambda word: word != "--", sys.argv[1:]))
    logger.setLevel(logging.DEBUG if "--debug" in own else logging.INFO)
    signal.signal(signal.SIGTERM, _treat_as_ctrl_c)
    # A notebook passes on a backend that only its own process has.
    os.environ["MPLBACKEND"] = "agg"
    try:
        app([word for word in own if word != "--debug"] + sys.argv[1 + len(own) :], "crossfuse")
    except (InputError, RunError, OSError) as error:
        logger.debug(full_traceback(error))
        print(f"error: {redacted(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _treat_as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """A scheduler's SIGTERM gets the same clean-up, by whichever handler Ctrl-C has."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)
