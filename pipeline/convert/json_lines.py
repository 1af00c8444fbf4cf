"""The rows of a JSON Lines file, with every value as text or a list of texts."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.sources.column_type import mixed_shapes_error
from crossfuse.pipeline.data.sources.sql import database
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system import limits

Keys = tuple[str, ...]
_TOO_DEEP = f"its objects are nested deeper than the limit of {limits.NESTING}."
# The parser would run out of memory or of stack before the nesting could be counted.
_FAR_TOO_DEEP = r'^\s*(\{\s*"[^"]*"\s*:\s*|\[\s*){100}'


def json_rows(blocks: Iterable[str]) -> Iterator[pa.Table]:
    """A nested object's keys become columns such as `user.age`."""
    first = 1
    with database() as parser:
        for block in blocks:
            texts = block.removesuffix("\n").split("\n")
            lines = pa.table({"line": texts, "number": range(first, first + len(texts))})
            first += len(texts)
            lines = lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines["line"]), ""))
            if pc.any(pc.match_substring_regex(lines["line"], _FAR_TOO_DEEP)).as_py():
                raise InputError(_TOO_DEEP)
            if len(lines):
                parser.register("lines", lines)
                try:
                    yield _columns(parser)
                except RecursionError:
                    raise InputError(_TOO_DEEP) from None
                except duckdb.Error as error:
                    raise InputError(f"lines 1 to {first - 1:,} can't be read: {error}") from None


def _columns(parser: duckdb.DuckDBPyConnection) -> pa.Table:
    faulty = "from lines where not (json_valid(line) and line similar to '\\s*\\{.*') limit 1"
    for line, number in parser.sql(faulty).fetchall():
        raise InputError(
            f"line {number:,} ({line[:80]!r}) is not one whole JSON object. Write one on each "
            "line, as `jq -c` does."
        )
    ((structure,),) = parser.sql("select json_group_structure(line::json) from lines").fetchall()
    leaves = dict(_leaves(json.loads(structure), ()))
    names = [".".join(keys) for keys in leaves]
    if not 0 < len(names) <= limits.COLUMNS:
        raise InputError(f"it has {len(names):,} keys, and needs 1 to {limits.COLUMNS:,}.")
    if len(set(names)) < len(names):
        raise InputError("a key with a dot in it has the name of a nested one. Rename it.")
    for keys in (keys for keys, form in leaves.items() if form == "JSON"):
        nested = (
            "select number from lines where json_type(line, $1) in ('ARRAY', 'OBJECT') "
            "and json_extract_string(line, $1) != '{}' limit 1"
        )
        if parser.execute(nested, [_pointer(keys)]).fetchall():
            raise mixed_shapes_error(".".join(keys))
    columns = ", ".join(_cells(f"found[{n}]", form) for n, form in enumerate(leaves.values(), 1))
    query = f"select {columns} from (select json_extract_string(line, ?) as found from lines)"
    rows = parser.sql(query, params=[[*map(_pointer, leaves)]]).to_arrow_table()
    return rows.rename_columns(names)


def _cells(found: str, form: Any) -> str:
    if isinstance(form, list):
        return f"""from_json({found}, '["VARCHAR"]')"""
    # DuckDB gives an object without keys no structure.
    return f"nullif({found}, '{{}}')" if form == "JSON" else found


def _leaves(form: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if len(keys) > limits.NESTING:
        raise InputError(_TOO_DEEP)
    if not isinstance(form, dict):
        yield keys, form
        return
    for key, inner in form.items():
        yield from _leaves(inner, (*keys, key))


def _pointer(keys: Keys) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
