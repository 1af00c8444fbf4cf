"""Turns the types that writers differ on into plain ones, and a struct's fields into columns."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_UUID_GROUPS = (0, 8), (8, 12), (12, 16), (16, 20), (20, 32)


def flat_schema(schema: pa.Schema) -> pa.Schema:
    if all(map(is_plain, schema.types)):
        return schema
    return flat_batch(pa.record_batch([pa.nulls(0, t) for t in schema.types], schema.names)).schema


def flat_batch(rows: pa.RecordBatch) -> pa.RecordBatch:
    if all(map(is_plain, rows.schema.types)):
        return rows
    pairs = zip(rows.column_names, rows.columns, strict=True)
    columns = [column for name, values in pairs for column in flat_columns(name, values)]
    return pa.record_batch([values for _, values in columns], [name for name, _ in columns])


def flat_columns(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """The field `age` of the struct `user` is `user.age`, and is null where `user` is."""
    if pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            yield from flat_columns(f"{name}.{field.name}", inner)
    else:
        yield name, _plain(values)


def parents(column: str) -> list[str]:
    """The structs that a column may be a field of, the nearest first."""
    return [column[:end] for end in range(len(column) - 1, 0, -1) if column[end] == "."]


def is_plain(dtype: pa.DataType) -> bool:
    is_unusual = dtype.id in _UNUSUAL or isinstance(dtype, pa.BaseExtensionType)
    return not is_unusual and (not dtype.num_fields or _without_views(dtype) == dtype)


def _without_views(dtype: pa.DataType) -> pa.DataType:
    """The type with plain text at every depth. `deltalake` rewrites a list's texts as views."""
    fields = [dtype.field(place) for place in range(dtype.num_fields)]
    plain = [field.with_type(_without_views(field.type)) for field in fields]
    if plain == fields:
        return _VIEWS.get(dtype.id, dtype)
    if pa.types.is_struct(dtype):
        return pa.struct(plain)
    if pa.types.is_map(dtype):
        return pa.map_(*plain[0].type)
    if pa.types.is_fixed_size_list(dtype):
        return pa.list_(plain[0], dtype.list_size)
    return pa.list_(plain[0]) if pa.types.is_list(dtype) else pa.large_list(plain[0])


def _plain(values: pa.Array) -> pa.Array:
    if values.type == pa.uuid():
        return _uuid_texts(values.storage)
    if isinstance(values.type, pa.BaseExtensionType):
        return _plain(values.storage)
    if pa.types.is_list_view(values.type) or pa.types.is_large_list_view(values.type):
        ends = np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy(), dtype=np.int64)
        offsets = np.append(0, ends)
        values = pa.LargeListArray.from_arrays(offsets, values.flatten(), mask=values.is_null())
    return values.cast(_UNUSUAL.get(values.type.id) or _without_views(values.type))


def _uuid_texts(raw: pa.Array) -> pa.Array:
    """UUIDs as JSON and CSV write them, so that a served id equals the trained one."""
    whole = raw.fill_null(bytes(16))
    digits = (whole.buffers()[1] or pa.py_buffer(b""))[16 * whole.offset :][: 16 * len(whole)]
    hexes = pa.Array.from_buffers(
        pa.binary(32), len(raw), [None, pa.py_buffer(digits.to_pybytes().hex().encode())]
    ).cast(pa.string())
    groups = (pc.utf8_slice_codeunits(hexes, start, stop) for start, stop in _UUID_GROUPS)
    return pc.if_else(raw.is_valid(), pc.binary_join_element_wise(*groups, "-"), None)


_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
# Arrow can neither filter nor hash most of these.
_UNUSUAL = {
    **_VIEWS,
    pa.float16().id: pa.float32(),
    **dict.fromkeys(
        t.id for t in (pa.struct([]), pa.list_view(pa.null()), pa.large_list_view(pa.null()))
    ),
}
