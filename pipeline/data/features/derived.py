"""Columns that are made from others before they are encoded, such as a text's words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.ids import GOLDEN, Keys, as_ids, mix, row_keys
from crossfuse.pipeline.data.features.lists import as_vectors, latest_items, matches, split_lists
from crossfuse.pipeline.data.features.numbers import as_floats, comparable, signed_log
from crossfuse.pipeline.data.features.roles import Role
from crossfuse.pipeline.data.features.text import Texts
from crossfuse.pipeline.data.features.times import as_timestamps

# Cutting a text takes about a hundred bytes for each character.
TEXT_ROWS = 1024
# In a cross, numbers that differ by less than about a fifth are one value.
CROSS_STEPS = 5

Form = Literal[
    "characters", "words", "tokens", "cross", "hour", "weekday", "items", "element", "latest",
    "sequence", "matches", "recency",
]  # fmt: skip
Columns: TypeAlias = pa.RecordBatch | Mapping[str, pa.Array]


@dataclass(frozen=True)
class Derived:
    """A column made from raw ones. `size` is an n-gram's length, the most items or an index.

    A `sequence` is attended over from its `target`.
    """

    column: str
    form: Form
    sources: dict[str, Role]
    size: int = 0
    separator: str = ""
    target: str = ""
    has_transformer: bool = False


def with_derived(raw: Columns, derived: Sequence[Derived]) -> Columns:
    if not derived:
        return raw
    columns = dict(raw if isinstance(raw, Mapping) else zip(raw.column_names, raw, strict=True))
    texts = cache(lambda source: Texts(source, raw[source]))
    times = cache(lambda source: as_timestamps(source, raw[source]))
    lengths = Counter(next(iter(made.sources)) for made in derived if made.form == "element")
    vectors = cache(lambda source: as_vectors(source, raw[source], lengths[source]))
    matched = cache(lambda source, target: matches(source, raw[source], target, raw[target]))
    for made in derived:
        source = next(iter(made.sources))
        match made.form:
            case "characters":
                columns[made.column] = texts(source).characters(made.size)
            case "words":
                columns[made.column] = texts(source).words()
            case "tokens":
                columns[made.column] = texts(source).tokens(made.size)
            case "hour":
                columns[made.column] = pc.hour(times(source))
            case "weekday":
                columns[made.column] = pc.day_of_week(times(source))
            case "items":
                columns[made.column] = split_lists(source, raw[source], made.separator)
            case "element":
                columns[made.column] = pa.array(vectors(source)[made.size])
            case "latest" | "sequence":
                columns[made.column] = latest_items(raw[source], made.size)
            case "matches" | "recency":
                columns[made.column] = matched(*made.sources)[made.form]
            case "cross":
                columns[made.column] = as_ids(_crossed(raw, made.sources))
    return columns


def sources_of(roles: Mapping[str, Role], derived: Sequence[Derived]) -> dict[str, Role]:
    """The raw columns, with their roles, that these raw or derived columns are read from."""
    made = {entry.column: entry.sources for entry in derived}
    return {k: v for c, role in roles.items() for k, v in made.get(c, {c: role}).items()}


def small_chunks(raw: pa.RecordBatch, derived: Sequence[Derived]) -> Iterator[pa.RecordBatch]:
    """Splits a chunk that has text, since making n-grams takes much memory for each row."""
    if not any("text" in made.sources.values() for made in derived):
        return iter([raw])
    return (raw[start : start + TEXT_ROWS] for start in range(0, len(raw), TEXT_ROWS))


def _crossed(raw: Columns, sources: Mapping[str, Role]) -> Keys:
    keys = np.zeros(1, np.uint64)
    for column, role in sources.items():
        if role == "number":
            steps = np.floor(CROSS_STEPS * signed_log(comparable(as_floats(column, raw[column]))))
            own = np.nan_to_num(steps, nan=2**20, posinf=2**19, neginf=-(2**19)).astype(np.int64)
            keys = mix(keys + GOLDEN + own.view(np.uint64))
        else:
            keys = mix(keys + GOLDEN + row_keys(column, raw[column]))
    return keys
