"""Guesses each column's kind and table size from a sample."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.encoders import list_items
from crossfuse.pipeline.data.ids import distinct_ids
from crossfuse.pipeline.data.integer_ids import look_like_ids
from crossfuse.pipeline.data.numbers import as_floats
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.data.sample import sample_rows
from crossfuse.pipeline.data.schema import Role, check_columns, column_families, type_change_error
from crossfuse.pipeline.data.target import Target
from crossfuse.pipeline.errors import InputError, did_you_mean

SAMPLE_ROWS = 200_000
MAX_VOCABULARY = 1 << 21
MAX_HASHED = 1 << 22
LONGEST_ID = 64
_ID_NAME = re.compile(r"(^|[^a-zA-Z])(?i:id|uid|uuid|key|code|zip|sku)$|[a-z](Id|ID)$")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_DATE_TEXT = r"^\d{4}-\d\d-\d\d([T ]\d\d:.*)?$"
_DATE_FOLDER = _DATE_TEXT + r"|^(19|20)\d\d[01]\d[0-3]\d$"
_TIME_NOTE = "a time, which can serve only as data.time"

log = logging.getLogger(__name__)

Entry = dict[str, str | int]


@dataclass(frozen=True)
class ColumnProfile:
    """`feature` is the column's entry in the config, or None to leave it out. `note` says why."""

    column: str
    feature: Entry | None
    note: str


def profile_columns(
    dataset: Dataset, target: Target, ignore: Sequence[str], kinds: Mapping[str, Role] = {}
) -> list[ColumnProfile]:
    """`kinds` has those that the user chose."""
    for column in (*ignore, *kinds):
        if column not in dataset.columns:
            hint = did_you_mean(column, dataset.columns)
            raise InputError(f"{dataset.name} has no column {column!r}.{hint}")
    for column in set(kinds) & {*ignore, *target.roles}:
        raise InputError(f"{column!r} can't be a feature, as it is a label or is left out.")
    check_columns(dataset, kinds)
    # pandas stores a shuffled frame's index, which gives away how the rows were once sorted.
    indexes = [name for name in dataset.columns if _PANDAS_INDEX.fullmatch(name)]
    columns = [name for name in dataset.columns if name not in (*target.roles, *ignore, *indexes)]
    families = {column: column_families(dataset, column) for column in columns}
    usable = [c for c in columns if not any(f.endswith("other") for f in families[c])]
    sample = list(sample_rows(dataset, [target.label, *usable], SAMPLE_ROWS))
    labels = np.concatenate([target.labels(chunk) for _, chunk in sample])
    labels = labels > np.median(labels) if target.is_regression else labels

    profiles = [
        _Column(dataset, column, families[column], sample).profile(labels, kinds.get(column))
        if column in usable
        else ColumnProfile(column, None, "of a type that can't be a feature")
        for column in columns
    ]
    profiles += [ColumnProfile(name, None, "pandas' row numbers") for name in indexes]
    if not any(profile.feature for profile in profiles):
        reasons = "".join(f"; {profile.column!r} is {profile.note}" for profile in profiles[:5])
        raise InputError(f"{dataset.name} has no column to learn from{reasons}. Add some.")
    return profiles


@dataclass(frozen=True)
class _Column:
    dataset: Dataset
    name: str
    families: dict[str, DataFile]
    sample: list[tuple[DataFile, pa.RecordBatch]]

    def profile(self, labels: NDArray[np.bool_], kind: Role | None) -> ColumnProfile:
        if kind == "id":
            return self._as_ids(kind)
        if kind is not None:
            return ColumnProfile(self.name, {"kind": kind}, "as chosen")
        stored = set(self.families)
        if stored and stored <= {"timestamp", "date"}:
            return ColumnProfile(self.name, None, _TIME_NOTE)
        if any(family.startswith("list") for family in stored):
            if stored <= {"list of float", "list of timestamp"} or "list of list" in str(stored):
                return ColumnProfile(self.name, None, "a list of something other than ids")
            check_columns(self.dataset, {self.name: "ids"})
            return self._as_ids("ids")
        named_as_id = bool(_ID_NAME.search(self.name))
        if stored and stored <= {"integer", "float", "boolean"}:
            return self._as_numeric(labels, named_as_id and "boolean" not in stored)
        if len(stored) > 1 and not named_as_id:
            raise type_change_error(self.name, self.families)
        check_columns(self.dataset, {self.name: "id"})
        return self._as_ids("id")

    def _as_numeric(self, labels: NDArray[np.bool_], named_as_id: bool) -> ColumnProfile:
        numbers = np.concatenate([as_floats(self.name, raw[self.name]) for _, raw in self.sample])
        present = numbers[~np.isnan(numbers)]
        if len(present) == 0 or (len(present) == len(numbers) and present.min() == present.max()):
            return self._constant({"kind": "number"})
        whole = np.isfinite(present).all() and (present == np.trunc(present)).all()
        if whole and (named_as_id or look_like_ids(numbers, labels)):
            return self._as_ids("id")
        note = f"{present.min():.6g} to {present.max():.6g}"
        return ColumnProfile(
            self.name, {"kind": "number"}, note + _nulls(len(numbers) - len(present), len(numbers))
        )

    def _as_ids(self, kind: str) -> ColumnProfile:
        pieces = []
        for file, raw in self.sample:
            with file.named_in_errors():
                values = list_items(raw[self.name])[0] if kind == "ids" else raw[self.name]
                ids, places = distinct_ids(self.name, values)
                pieces.append(ids.take(places))
        ids = pa.chunked_array(pieces)
        distinct, counts = pc.value_counts(ids.drop_null()).flatten()
        seen, once = len(counts), int((counts.to_numpy() == 1).sum())
        if seen == 0 or (kind == "id" and seen + bool(ids.null_count) == 1):
            return self._constant({"kind": kind})
        dates = _DATE_FOLDER if self.name in self.dataset.files[0].partitions else _DATE_TEXT
        if kind == "id" and pc.all(pc.match_substring_regex(distinct, dates)).as_py():
            return ColumnProfile(self.name, None, _TIME_NOTE)
        if (
            kind == "id"
            and once > seen / 2
            and pc.mean(pc.binary_length(distinct)).as_py() > LONGEST_ID
        ):
            log.warning(
                f"{self.name!r} looks like text. To read it as that, add --text {self.name}."
            )
        if once == len(ids) == self.dataset.rows:
            return ColumnProfile(self.name, None, "different in every row")

        # The share of ids seen once is the chance that a further row brings a new one.
        expected = seen + once * (self.dataset.rows / self._sampled_rows - 1)
        size = max(1 << int(np.ceil(np.log2(2 * expected))), 1024)
        note = f"{seen:,} ids in the sample{_nulls(ids.null_count, len(ids))}"
        if expected > MAX_VOCABULARY:
            hashed: Entry = {"kind": kind, "encoding": "hash", "size": min(size, MAX_HASHED)}
            return ColumnProfile(self.name, hashed, note)
        return ColumnProfile(self.name, {"kind": kind, "size": size}, note)

    def _constant(self, feature: Entry) -> ColumnProfile:
        if self._sampled_rows == self.dataset.rows:
            return ColumnProfile(self.name, None, "the same in every row")
        return ColumnProfile(self.name, feature, "the same in every sampled row")

    @property
    def _sampled_rows(self) -> int:
        return sum(len(raw) for _, raw in self.sample)


def _nulls(nulls: int, rows: int) -> str:
    return f", {max(nulls / rows, 0.001):.1%} null" if nulls else ""
