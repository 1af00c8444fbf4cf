"""The results of `convert`, `predict` and `export` as text for a person."""

from typing import TYPE_CHECKING

from crossfuse.jobs.summaries import command, counted, size, table

if TYPE_CHECKING:
    from crossfuse.jobs.convert import ConvertResult
    from crossfuse.jobs.export import ExportResult
    from crossfuse.jobs.predict import PredictResult

LISTED_COLUMNS = 50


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


def of_export(result: "ExportResult") -> str:
    lines = [f"Wrote {result.output}{', with an ONNX graph' * bool(result.onnx)}."]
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
