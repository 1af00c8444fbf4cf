"""A Delta table's files, through `deltalake`."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.sources.lakes.table import LakeTable, as_folder_value, reading_with
from crossfuse.pipeline.data.sources.stored_file import StoredFile, TableColumn, identity_of
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import absolute
from crossfuse.pipeline.storage.stores import object_store_options

DELTA_LOG = "_delta_log"
# The protocol's reader features that are honoured, or that change nothing in a data file.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def delta_table(root: str, version: int | None) -> LakeTable:
    with reading_with("deltalake", "delta", "a Delta", root):
        table = _opened(root, version)
        if unknown := {*(table.protocol().reader_features or ())} - _READER_FEATURES:
            raise InputError(
                f"{root} uses Delta's {', '.join(sorted(unknown))}, which can't be read."
            )
        fields = json.loads(table.schema().to_json())["fields"]
        mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        columns = dict(_columns(fields, mode, "", ""))
        texts = frozenset(field["name"] for field in fields if field["type"] == "string")
        actions = pa.table(table.get_add_actions())
        kept = {"path", "size_bytes", "modification_time", "partition"} & {*actions.column_names}
        deleted, files = dict(_deleted_rows(table)), []
        prefix = unquote(table.table_uri).rstrip("/") + "/"
        for action in actions.select([*kept]).to_pylist():
            name = unquote(action["path"])
            is_elsewhere = "://" in name or name.startswith(("/", "file:"))
            values = {k: as_folder_value(v) for k, v in (action.get("partition") or {}).items()}
            files.append(
                StoredFile(
                    absolute(name) if is_elsewhere else f"{root}/{name}",
                    action["size_bytes"],
                    f"{action['size_bytes']} {action['modification_time']}",
                    identity_of(name),
                    values,
                    columns=columns,
                    deleted=deleted.pop(name if is_elsewhere else prefix + name, _NO_ROWS),
                    partition_path="/".join(f"{k}={quote(str(v), '')}" for k, v in values.items()),
                    text_partitions=texts,
                )
            )
        if deleted:
            raise InputError(f"{root} has a deletion vector for an unlisted file, {min(deleted)}.")
        return LakeTable(f"{root}@v{table.version()}", files)


_NO_ROWS = np.empty(0, np.int64)


def _opened(root: str, version: int | None) -> Any:
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    options = object_store_options(root)
    try:
        return DeltaTable(root, version, options)
    except DeltaError:
        if version and version > (latest := DeltaTable(root, None, options).version()):
            raise InputError(f"{root} has no version {version}. Its latest is {latest}.") from None
        raise


def _columns(
    fields: list[dict[str, Any]], mode: str, parent: str, stored_parent: str
) -> Iterator[tuple[str, TableColumn]]:
    for field in fields:
        mapping = field["metadata"] if mode != "none" else {}
        name = parent + field["name"]
        stored = stored_parent + mapping.get("delta.columnMapping.physicalName", field["name"])
        if isinstance(field["type"], dict) and field["type"]["type"] == "struct":
            yield from _columns(field["type"]["fields"], mode, f"{name}.", f"{stored}.")
        else:
            number = mapping["delta.columnMapping.id"] if mode == "id" else None
            yield name, TableColumn(number, (stored,))


def _deleted_rows(table: Any) -> Iterator[tuple[str, np.ndarray]]:
    for batch in map(pa.record_batch, table.deletion_vectors()):
        for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            yield unquote(path.as_py()), np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
