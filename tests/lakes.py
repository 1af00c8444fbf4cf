"""Lake tables for the tests, with what their Python libraries read but can't write."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from pyroaring import BitMap

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def delta_actions(root, kind):
    lines = (
        line for path in sorted(Path(root, "_delta_log").glob("*.json")) for line in path.open()
    )
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def delta_commit(root, *actions):
    path = Path(root, "_delta_log", f"{DeltaTable(root).version() + 1:020}.json")
    path.write_text("".join(json.dumps(action) + "\n" for action in actions))


def delete_by_vector(root, positions):
    """Marks rows of the file that was added last as deleted, as Spark does."""
    added, name = delta_actions(root, "add")[-1], uuid.UUID(int=len(positions))
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()
    contents = (
        b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    Path(root, f"deletion_vector_{name}.bin").write_bytes(contents)
    words = struct.unpack(">4I", name.bytes)
    coded = "".join(_Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    vector = {"storageType": "u", "pathOrInlineDv": coded, "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(positions)}
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 1}
    delta_commit(root, {"remove": removed}, {"add": added | {"deletionVector": vector}})


def rename_in_delta(root, names):
    metadata = delta_actions(root, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    for field in schema["fields"]:
        field["name"] = names.get(field["name"], field["name"])
    delta_commit(root, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def delta_rows(root):
    return pa.table(DeltaTable(root).scan())


def iceberg_catalog(folder):
    from pyiceberg.catalog.sql import SqlCatalog

    folder.mkdir(parents=True, exist_ok=True)
    catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}")
    catalog.create_namespace("ads")
    return catalog


def delete_by_position(table, positions, content="POSITION_DELETES"):
    """Adds a delete file for rows of the table's first data file, as merge-on-read does."""
    from pyiceberg.manifest import DataFile, DataFileContent, FileFormat

    target = next(iter(table.scan().plan_files())).file
    path = Path(table.location().removeprefix("file://"), "data", "deletes.parquet")
    pq.write_table(
        pa.table({"file_path": [target.file_path] * len(positions), "pos": positions}), path
    )
    deletes = DataFile.from_args(
        content=DataFileContent[content],
        file_path=f"file://{path}",
        file_format=FileFormat.PARQUET,
        partition=target.partition,
        record_count=len(positions),
        file_size_in_bytes=path.stat().st_size,
        spec_id=target.spec_id,
    )
    deletes.spec_id = target.spec_id
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
