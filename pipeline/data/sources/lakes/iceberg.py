"""An Iceberg table's files, through `pyiceberg`."""

import datetime as dt
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from crossfuse.pipeline.data.sources.lakes.table import LakeTable, as_folder_value, reading_with
from crossfuse.pipeline.data.sources.stored_file import StoredFile, TableColumn, identity_of
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import CATALOG_SCHEME, Folder, absolute, locate

METADATA_FILE = re.compile(r"\.metadata\.json$")
_EPOCH = dt.datetime(1970, 1, 1)


def iceberg_table(location: str) -> LakeTable:
    """`location` is the table's folder, one of its metadata files, or its name in a catalog."""
    with reading_with("pyiceberg", "iceberg", "an Iceberg", location):
        from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO, _read_deletes
        from pyiceberg.serializers import FromInputFile
        from pyiceberg.table import DataScan

        class Files(PyArrowFileIO):
            """Reads with the credentials that the workers will have."""

            def new_input(self, location: str) -> PyArrowFile:
                filesystem, path = locate(absolute(location))
                return PyArrowFile(location, path, filesystem)

        io, pin = Files(), _metadata_file(location)
        metadata = FromInputFile.table_metadata(io.new_input(pin))
        schema, specs = metadata.schema(), metadata.specs()
        columns = dict(_columns(location, schema.fields, metadata.name_mapping(), "", [""]))
        texts = frozenset(
            field.name for field in schema.fields if str(field.field_type) == "string"
        )
        deletes, files = cache(lambda file: _read_deletes(io, file)), []
        for task in DataScan(metadata, io).plan_files():
            file, spec = task.file, specs[task.file.spec_id]
            if file.file_format.name != "PARQUET":
                raise InputError(f"{location} has {file.file_format.name} files, not Parquet ones.")
            rows = [deletes(each).get(file.file_path, []) for each in task.delete_files]
            files.append(
                StoredFile(
                    absolute(file.file_path),
                    file.file_size_in_bytes,
                    f"{file.file_size_in_bytes} {metadata.table_uuid}",
                    identity_of(file.file_path.removeprefix(metadata.location)),
                    dict(_partitions(spec, schema, file.partition)),
                    columns=columns,
                    deleted=np.unique(np.concatenate([[], *rows])).astype(np.int64),
                    partition_path=_partition_path(spec, schema, file.partition),
                    text_partitions=texts,
                )
            )
        return LakeTable(pin, files)


def _metadata_file(location: str) -> str:
    if location.startswith(CATALOG_SCHEME):
        from pyiceberg.catalog import load_catalog

        catalog, _, name = location.removeprefix(CATALOG_SCHEME).partition("/")
        return absolute(load_catalog(catalog).load_table(name).metadata_location)
    if METADATA_FILE.search(location):
        return location
    # Without its catalog, a table's current version is the one with the highest number.
    folder, versions = Folder(location) / "metadata", defaultdict(list)
    for name in filter(METADATA_FILE.search, folder.names()):
        if number := re.match(r"v?(\d+)[-.]", name):
            versions[int(number[1])].append(name)
    # Two commits that raced leave two files of one number, and a table that was made anew two 0s.
    newest = versions[max(versions, default=0)]
    if len(newest) != 1 or len(versions[0]) > 1:
        raise InputError(
            f"{folder} doesn't show which version is current. Give that version's metadata file, "
            f"or {CATALOG_SCHEME}CATALOG/NAMESPACE.TABLE."
        )
    return f"{folder}/{newest[0]}"


def _columns(
    table: str, fields: Any, mapping: Any, parent: str, stored_parents: list[str]
) -> Iterator[tuple[str, TableColumn]]:
    """`mapping` has the fields' names in files that were written without ids."""
    mapped = {entry.field_id: entry for entry in mapping or ()}
    for field in fields:
        name, entry = parent + field.name, mapped.get(field.field_id)
        stored = [above + own for above in stored_parents for own in (entry.names if entry else ())]
        if field.initial_default is not None:
            raise InputError(f"{table}: {name!r} has an initial default, which can't be read.")
        if field.field_type.is_struct:
            inner, parents = entry and entry.fields, [f"{each}." for each in stored]
            yield from _columns(table, field.field_type.fields, inner, f"{name}.", parents)
        else:
            yield name, TableColumn(field.field_id, tuple(stored))


def _partitions(spec: Any, schema: Any, values: Any) -> Iterator[tuple[str, str | None]]:
    """The columns that a file need not store, since its partition has them unchanged."""
    for place, field in enumerate(spec.fields):
        if str(field.transform) == "identity" and (
            name := schema.find_column_name(field.source_id)
        ):
            value, kind = values[place], str(schema.find_type(field.source_id))
            if isinstance(value, int) and kind == "date":
                value = (_EPOCH + dt.timedelta(value)).date()
            elif isinstance(value, int) and kind in ("timestamp", "timestamptz"):
                value = _EPOCH + dt.timedelta(microseconds=value)
                value = value.replace(tzinfo=dt.UTC if kind == "timestamptz" else None)
            yield name, as_folder_value(value)


def _partition_path(spec: Any, schema: Any, values: Any) -> str:
    # An older partitioning may use a column that the table has since dropped.
    is_current = all(schema.find_column_name(field.source_id) for field in spec.fields)
    return str(spec.partition_to_path(values, schema)) if is_current else ""
