"""DuckDB, for parsing text and evaluating conditions. Scoring a frame never imports it."""

from functools import cache

import duckdb
import pyarrow as pa


def database() -> duckdb.DuckDBPyConnection:
    """A connection that downloads no extension. More threads would gain little."""
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline, "threads": 1})
    connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false")
    return connection


shared_database = cache(database)


def evaluated(expression: str, rows: pa.Table) -> pa.Array:
    """The expression's value for each row. Any thread may call this."""
    with shared_database().cursor() as cursor:
        cursor.execute("set TimeZone = 'UTC'")
        found = cursor.from_arrow(rows).project(expression)
        return found.to_arrow_table().column(0).combine_chunks()


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
