"""The commands that take users' files in, and give scores and models out."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import crossfuse
from crossfuse.jobs.cli.options import Data, Json, Model, Word, Words, given, option, run
from crossfuse.jobs.cli.summaries import command
from crossfuse.pipeline.reports.text import counted, size, table

if TYPE_CHECKING:
    from crossfuse.jobs.convert import ConvertResult
    from crossfuse.jobs.embeddings import EmbeddingsResult
    from crossfuse.jobs.export import ExportResult
    from crossfuse.jobs.predict import PredictResult

LISTED_COLUMNS = 50

AnyData = Annotated[
    str,
    Argument(
        metavar="DATA", help="A file, folder or quoted glob: Parquet, CSV, TSV or JSON Lines."
    ),
]
Encoding = Annotated[str, Option(metavar="NAME", help="Of text files, such as cp1252 or utf-16.")]
Delimiter = Annotated[Word, option("CHAR", "Default: found from the file.")]
Quotes = Annotated[bool, Option(help="Whether a quote can enclose a cell.")]
HeaderLine = Annotated[int | None, Option(metavar="N", help="The line that names the columns.")]
Columns = Annotated[str, Option(metavar="A,B", help="The names, for a file with no header.")]
Decimal = Annotated[Word, option("MARK", "The decimal mark: . or ,")]
DateFormat = Annotated[Word, option("FORMAT", "Such as %d/%m/%Y.")]


def convert(
    context: Context,
    source: Annotated[str, Argument(metavar="SRC", help="A file, folder or quoted glob.")],
    output: Annotated[str, Argument(metavar="DST", help="A folder, or a name ending in .parquet.")],
    time: Annotated[Word, option("COL", "Write a folder for each day, for `nightly`.")] = None,
    time_zone: Annotated[str, Option(metavar="ZONE", help="Where a day begins and ends.")] = "UTC",
    text: Annotated[Words, option("COL", "Keep it as text. Repeatable.")] = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    quotes: Quotes = True,
    header_line: HeaderLine = None,
    columns: Columns = "",
    decimal: Decimal = None,
    date_format: DateFormat = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier conversion.")] = False,
    as_json: Json = False,
) -> None:
    """Turn CSV, TSV or JSON Lines into a Parquet data set."""
    run(lambda: crossfuse.convert(**_with_columns(context)), of_convert, as_json)


def predict(
    context: Context,
    model: Model,
    data: AnyData,
    output: Annotated[
        str, Option("--output", "-o", metavar="OUT", help="A file, or a new folder/.")
    ],
    keep: Annotated[Words, option("COL", "A column to copy over. Repeatable.")] = None,
    workers: Annotated[int | None, Option(help="Score on so many Ray workers.")] = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    quotes: Quotes = True,
    header_line: HeaderLine = None,
    columns: Columns = "",
    decimal: Decimal = None,
    date_format: DateFormat = None,
    as_json: Json = False,
) -> None:
    """Write each row's score to Parquet, in input order."""
    run(lambda: crossfuse.predict(**_with_columns(context)), of_predict, as_json)


def export(
    context: Context,
    model: Model,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    onnx: Annotated[bool, Option(help="Add an ONNX graph.")] = True,
    int8: Annotated[bool, Option("--int8", help="Store the tables in one byte a value.")] = False,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Labelled rows, to measure --int8 on.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
    as_json: Json = False,
) -> None:
    """Write a model as a self-contained folder, with ONNX."""
    run(lambda: crossfuse.export(**given(context)), of_export, as_json)


def embeddings(
    context: Context,
    model: Model,
    data: Data,
    column: Annotated[str, option("COL", "A feature of ids.")],
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="The file to write.")],
    force: Annotated[bool, Option("--force", help="Replace OUT if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write each distinct id of a column with its vector, as Parquet."""
    run(lambda: crossfuse.embeddings(**given(context)), of_embeddings, as_json)


def _with_columns(context: Context) -> dict[str, Any]:
    names = context.params["columns"]
    return given(context) | {"columns": [n.strip() for n in names.split(",")] if names else ()}


def of_convert(result: "ConvertResult") -> str:
    days = f" for {counted(len(result.days), 'day')}" if result.days else ""
    lines = [table([*result.columns.items()][:LISTED_COLUMNS])]
    if (more := len(result.columns) - LISTED_COLUMNS) > 0:
        lines.append(f"and {more:,} more")
    lines += ["", f"Wrote {counted(result.rows, 'row')}{days} to {result.output}."]
    if idle := result.skipped["empty_or_header"]:
        lines.append(f"Skipped {counted(idle, 'line')} with no values, or the header again.")
    then = command("init", result.output, "--label", "COLUMN", "-o", "config.yaml")
    return "\n".join([*lines, f"Next: {then}"])


def of_predict(result: "PredictResult") -> str:
    return f"Wrote {counted(result.rows, 'score')} to {result.output}."


def of_embeddings(result: "EmbeddingsResult") -> str:
    wrote = f"Wrote {counted(result.ids, 'vector')} of {result.width} numbers to {result.output}."
    return wrote + (
        f" The model doesn't know {result.unseen:,} of the ids." if result.unseen else ""
    )


def of_export(result: "ExportResult") -> str:
    lines = [f"Wrote {result.output}{', with an ONNX graph' if result.onnx else ''}."]
    if result.table_bytes != result.original_table_bytes:
        share = result.table_bytes / result.original_table_bytes
        lines.append(
            f"Its tables take {size(result.table_bytes)}, or {share:.0%} of what they did."
        )
        if result.changes is None:
            lines.append("To measure what that costs, add --data with some labelled rows.")
    for name in ("auc", "logloss", "rmse"):
        if name in (changes := result.changes or {}):
            lines.append(f"The {name} changes by {changes[name]:+.6f}.")
    return "\n".join(lines)
