"""A value may arrive as text though it was none in training, or as a number though it was text."""

import base64
import binascii
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.derived import Columns
from crossfuse.pipeline.data.features.ids import canonical_ids
from crossfuse.pipeline.data.features.roles import Role
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.schema import column_families, family

# Stored models have these names. A column whose ids all have N bytes is `bytes:N`, and one whose
# ids are padded with zeros to N digits is `digits:N`.
NUMBER, BYTES, DIGITS, DECIMAL_COMMA = "number", "bytes", "digits", "decimal comma"
_BOOLEAN = "(?i:true|false)"
_WHOLE = r"(-?)0*(\d+?)(\.0*)?"
_WITH_COMMA = r"^-?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d*,\d+)$"


def find_spellings(dataset: Dataset, roles: Mapping[str, Role]) -> dict[str, str]:
    """The columns in which text stands for something else, each with what that is."""
    found, texts = dict[str, str](), []
    for column in (column for column, role in roles.items() if role in ("id", "ids", "number")):
        stored = {name.removeprefix("list of ") for name in column_families(dataset, column)}
        folders = pa.array([*{file.partitions.get(column) for file in dataset.files}], pa.string())
        if stored == {"text"}:
            texts.append(column)
        elif roles[column] == "number":
            found |= {column: NUMBER} if "boolean" in stored or _all(folders, _BOOLEAN) else {}
            parsed = (file.parsed[column] for file in dataset.files if column in file.parsed)
            if any(each.conventions == {","} for each in parsed):
                found[column] = DECIMAL_COMMA
        elif stored <= {"integer", "float", "boolean"} and (
            _are_numbers(folders) or (stored and folders.null_count == len(folders))
        ):
            found[column] = NUMBER
    groups = dataset.groups()
    chunks = [next(group.chunks(texts)) for group in (groups[0], groups[-1]) if texts]
    for column in texts:
        if spelling := _of_text([raw[column] for raw in chunks]):
            found[column] = spelling
    return found


def respelled(raw: Columns, spellings: Mapping[str, str]) -> Columns:
    changed = {
        column: _respelled(column, raw[column], spelling)
        for column, spelling in spellings.items()
        if _is_string(raw[column].type) != spelling.startswith(DIGITS)
    }
    if not changed:
        return raw
    return (
        dict(raw if isinstance(raw, Mapping) else zip(raw.column_names, raw, strict=True)) | changed
    )


def _is_string(dtype: pa.DataType) -> bool:
    while hasattr(dtype, "value_type"):
        dtype = dtype.value_type
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def _all(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, f"^({pattern})$")).as_py())


def _are_numbers(folders: pa.Array) -> bool:
    """Whether all are, or some are beside names such as `unknown` and no two would become one."""
    fitting = folders.filter(pc.match_substring_regex(folders, f"^({_BOOLEAN}|{_WHOLE})$"))
    is_clear = len(_respelled("", fitting, NUMBER).unique()) == len(fitting)
    return len(fitting) > 0 and (is_clear or len(fitting) == len(folders.drop_null()))


def _of_text(pieces: Sequence[pa.Array]) -> str | None:
    pieces = [p.flatten() if family(p.type).startswith("list") else p for p in pieces]
    pieces = [piece for piece in pieces if piece.null_count < len(piece)]
    values = pa.chunked_array([p.cast(pa.large_binary()) for p in pieces], pa.large_binary())
    lengths = pc.binary_length(values).unique().drop_null()
    if all(_is_string(piece.type) for piece in pieces):
        if len(lengths) == 1 and _all(values, r"\d+") and not _all(values, r"0|[1-9]\d*"):
            return f"{DIGITS}:{lengths[0]}"
        return NUMBER if _all(values, _BOOLEAN) else None
    # Some writers store text as binary, and a request's text may then look like base64 by chance.
    if len(lengths) == 1:
        return f"{BYTES}:{lengths[0]}"
    with suppress(pa.ArrowInvalid):
        values.cast(pa.large_string())
        return None
    return BYTES


def _respelled(column: str, values: pa.Array, spelling: str) -> pa.Array:
    if family(values.type).startswith("list"):
        lists = values.cast(pa.large_list(values.type.value_type))
        items = _respelled(column, lists.values, spelling)
        return pa.LargeListArray.from_arrays(
            pa.array(lists.offsets.to_numpy()), items, mask=lists.is_null()
        )
    length = int(spelling.partition(":")[2] or 0)
    if spelling.startswith(DIGITS):
        if family(values.type) not in ("integer", "float"):
            return values
        return pc.utf8_lpad(canonical_ids(column, values).view(pa.large_string()), length, "0")
    coded = values.cast(pa.large_string()).dictionary_encode()
    texts = coded.dictionary
    if spelling == NUMBER:
        for pattern, plain in {_WHOLE: r"\1\2", "(?i:true)": "1", "(?i:false)": "0"}.items():
            texts = pc.replace_substring_regex(texts, f"^{pattern}$", plain)
    elif spelling == DECIMAL_COMMA:
        pointed = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
        texts = pc.if_else(pc.match_substring_regex(texts, _WITH_COMMA), pointed, texts)
    else:
        texts = pa.array([_decoded(text, length) for text in texts.to_pylist()], pa.large_binary())
    return texts.take(coded.indices)


def _decoded(text: str, length: int) -> bytes:
    """Base64 in either alphabet. MLflow's client ends it with a line break."""
    plain = "".join(text.split()).rstrip("=")
    with suppress(binascii.Error, ValueError):
        decoded = base64.b64decode(plain + "=" * (-len(plain) % 4), b"-_", validate=True)
        if length in (0, len(decoded)):
            return decoded
    return text.encode()
