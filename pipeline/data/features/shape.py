"""Tells the network which of a row's fields are what."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from crossfuse.models.options import Field, Group, History, RowShape
from crossfuse.pipeline.data.features.derived import Derived

_GROUPS: dict[str | None, Group] = {
    "cross": "crosses",
    "tokens": "sequences",
    "sequence": "sequences",
}


def row_shape(
    lookups: Sequence[str],
    numbers: Sequence[str],
    derived: Sequence[Derived],
    piecewise: Collection[str] = (),
) -> RowShape:
    forms = {made.column: made.form for made in derived}
    sources = {made.column: next(iter(made.sources)) for made in derived if made.form != "cross"}
    groups = {name: _GROUPS.get(forms.get(name), "lookups") for name in lookups}
    groups |= dict.fromkeys(numbers, "numbers")
    named = tuple(Field(name, group, sources.get(name, name)) for name, group in groups.items())
    texts = [n for n, column in enumerate(lookups) if forms.get(column) in ("characters", "words")]
    ramps = [n for n, column in enumerate(lookups) if column in piecewise]
    latest = {sources[c]: n for n, c in enumerate(lookups) if forms.get(c) == "latest"}
    histories = tuple(
        History(latest[sources[s.column]], lookups.index(s.target), s.size, s.has_transformer)
        for s in derived
        if s.form == "sequence"
    )
    counts: Any = {group: [*groups.values()].count(group) for group in get_args(Group)}
    return RowShape(
        **counts, texts=tuple(texts), named=named, ramps=tuple(ramps), histories=histories
    )
