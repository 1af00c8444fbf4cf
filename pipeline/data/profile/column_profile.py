"""Guesses one column's kind and table size from a sample, or finds why to leave it out."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.ids import distinct_ids
from crossfuse.pipeline.data.features.lists import list_items, split_lists
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.features.roles import Role, check_columns
from crossfuse.pipeline.data.features.times import are_compact_times, as_timestamps, unix_seconds
from crossfuse.pipeline.data.profile.integer_ids import integer_kind
from crossfuse.pipeline.data.profile.leaks import LEAST_ROWS, leak
from crossfuse.pipeline.data.profile.text_kinds import are_times, is_prose, list_separator
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.schema import type_change_error
from crossfuse.pipeline.system import limits

MAX_VOCABULARY = 1 << 21
MAX_HASHED = 1 << 22
# A column is taken for constant only after all of it is read, and so only up to this size.
CONSTANT_ROWS = 50_000_000
SIX_DAYS = 6 * 86_400e6
_ID_NAME = re.compile(r"(^|[^a-zA-Z])(?i:id|uid|uuid|key|code|zip|sku)$|[a-z](Id|ID)$")
_TIME_NAME = re.compile(
    r"(^|[^a-zA-Z])(?i:time|timestamp|ts|at|date|epoch)(_[mun]?s)?$|[a-z](Time|At)$"
)
DATE_FOLDER = r"^(\d{4}-\d\d-\d\d([T ]\d\d:.*)?|(19|20)\d\d[01]\d[0-3]\d)$"


Entry = dict[str, str | int]


@dataclass(frozen=True)
class ColumnProfile:
    """`feature` is the column's entry in the config, or None to leave it out. `note` says why."""

    column: str
    feature: Entry | None
    note: str
    is_time: bool = False


@dataclass(frozen=True)
class SampledColumn:
    dataset: Dataset
    name: str
    families: dict[str, DataFile]
    sample: list[tuple[DataFile, pa.RecordBatch]]
    # Booleans, or numbers.
    labels: np.ndarray
    is_kept: bool

    def profile(self, kind: Role | None) -> ColumnProfile:
        if kind == "id":
            return self._as_ids(kind, self._ids())
        if kind is not None:
            return ColumnProfile(self.name, {"kind": kind}, "as chosen")
        stored = set(self.families)
        if stored & {"timestamp", "date"}:
            check_columns(self.dataset, {self.name: "time"})
            return self._as_time()
        if not stored and any(pa.types.is_nested(raw[self.name].type) for _, raw in self.sample):
            return ColumnProfile(self.name, None, "lists with nothing in them")
        if any(family.startswith("list") for family in stored):
            return self._as_lists(stored)
        named_as_id = bool(_ID_NAME.search(self.name))
        if stored and stored <= {"integer", "float", "boolean"}:
            return self._as_numeric(named_as_id and "boolean" not in stored)
        if len(stored) > 1 and not named_as_id:
            raise type_change_error(self.name, self.families)
        check_columns(self.dataset, {self.name: "id"})
        return self._as_strings()

    def _as_numeric(self, named_as_id: bool) -> ColumnProfile:
        numbers = self._numbers()
        present = numbers[~np.isnan(numbers)]
        # No measure is so large, and floats can't tell such neighbours apart.
        is_huge = (np.abs(present) >= 2**53).sum() > len(present) / 2
        if is_huge and set(self.families) == {"integer"} and not _TIME_NAME.search(self.name):
            ids = self._ids()
            codes = as_floats(self.name, ids.dictionary_encode().indices)
            return self._unless_leaking(self._as_ids("id", ids), codes)
        if len(present) == 0 or (len(present) == len(numbers) and present.min() == present.max()):
            return self._constant({"kind": "number"})
        times = present[present != 0]
        is_time = _TIME_NAME.search(self.name) and not np.isnan(unix_seconds(times)).any()
        if is_time and not are_compact_times(pa.array(times.astype(np.int64))):
            return self._as_time()
        guess = "number"
        classes = self.labels if self.labels.dtype == bool else self.labels > np.median(self.labels)
        if np.isfinite(present).all() and (present == np.trunc(present)).all():
            is_counter = np.ptp(present) < 2 * self.dataset.rows and len(present) >= LEAST_ROWS
            if is_counter and self._is_row_id(len(np.unique(present))):
                return ColumnProfile(self.name, None, "a row's number")
            if (guess := "id" if named_as_id else integer_kind(numbers, classes)) == "id":
                return self._unless_leaking(self._as_ids("id", self._ids()), numbers)
        note = f"{present.min():.6g} to {present.max():.6g}"
        note += _nulls(len(numbers) - len(present), len(numbers))
        found = ColumnProfile(self.name, {"kind": "number"}, note)
        if guess == "either":
            note += ". They may be ids, so any value that repeats also gets a row of its own"
            found = ColumnProfile(self.name, {"kind": "number", "min_count": 2}, note)
        return self._unless_leaking(found, numbers, is_ordered=True)

    def _as_time(self) -> ColumnProfile:
        times = self.read(lambda values: as_timestamps(self.name, values))
        if times.null_count == len(times):
            return self._constant({"kind": "time"})
        numbers = as_floats(self.name, times.cast(pa.int64()))
        if len(times.cast(pa.timestamp("s"), safe=False).unique()) == 1:
            return self._constant({"kind": "time"})
        folders = self.dataset.files[0].partitions.values()
        is_daily = any(re.match(DATE_FOLDER, value or "") for value in folders)
        if is_daily and np.nanmax(numbers) - np.nanmin(numbers) < SIX_DAYS and not self.is_kept:
            note = "a time within one week, so the next days would bring weekdays never learnt"
            return ColumnProfile(self.name, None, note, is_time=True)
        found = ColumnProfile(self.name, {"kind": "time"}, "read as its hour and its weekday", True)
        return self._unless_leaking(found, numbers * 0)

    def _as_lists(self, stored: set[str]) -> ColumnProfile:
        if not all(family.startswith("list") for family in stored):
            raise type_change_error(self.name, self.families)
        if stored & {"list of timestamp"} or "list of list" in str(stored):
            return ColumnProfile(self.name, None, "a list of something other than ids or numbers")
        lengths = np.concatenate([list_items(raw[self.name])[1] for _, raw in self.sample])
        sizes = np.unique(lengths[lengths > 0])
        is_fixed = pa.types.is_fixed_size_list(
            next(iter(self.families.values())).layout.types[self.name]
        )
        is_whole = stored <= {"list of integer", "list of boolean"}
        named_as_ids = _ID_NAME.search(self.name.removesuffix("s"))
        if stored <= {"list of float"} or (is_fixed and is_whole and not named_as_ids):
            if len(sizes) == 1 and sizes[0] <= limits.VECTOR_LENGTH:
                vector: Entry = {"kind": "vector", "length": int(sizes[0])}
                return ColumnProfile(self.name, vector, "each number is an input")
            items = self.read(
                lambda values: pa.array(
                    as_floats(self.name, list_items(values)[0]), from_pandas=True
                )
            )
            # A null among whole numbers makes pandas store them as floats.
            if not pc.all(pc.equal(items, pc.floor(items))).as_py():
                return ColumnProfile(self.name, None, "lists of numbers that are no vectors")
        check_columns(self.dataset, {self.name: "ids"})
        found = self._as_ids("ids", self._ids(lambda values: list_items(values)[0]))
        return self._unless_leaking(found, np.where(lengths > 0, 0, np.nan))

    def _as_strings(self) -> ColumnProfile:
        ids = self._ids()
        distinct = ids.unique().drop_null()
        codes = as_floats(self.name, ids.dictionary_encode().indices)
        found = self._as_ids("id", ids)
        if not len(distinct):
            return found
        if self.name in self.dataset.files[0].partitions:
            if pc.all(pc.match_substring_regex(distinct, DATE_FOLDER)).as_py():
                return ColumnProfile(self.name, None, "a folder's date, which new rows won't have")
        elif are_times(distinct):
            return self._as_time()
        elif separator := list_separator(distinct):
            found = self._as_ids("ids", split_lists(self.name, ids, separator).flatten())
            entry = found.feature and found.feature | {"separator": separator}
            found = replace(found, feature=entry)
        elif is_prose(distinct, len(ids) - ids.null_count):
            found = ColumnProfile(
                self.name, {"kind": "text"}, "free text" + _nulls(ids.null_count, len(ids))
            )
        return self._unless_leaking(found, codes)

    def _as_ids(self, kind: str, ids: pa.Array) -> ColumnProfile:
        counts = pc.value_counts(ids.drop_null()).field("counts").to_numpy()
        seen, once = len(counts), int((counts == 1).sum())
        if seen == 0 or (kind == "id" and seen + bool(ids.null_count) == 1):
            return self._constant({"kind": kind})
        if kind == "id" and self._is_row_id(seen):
            return ColumnProfile(self.name, None, "different in every row")

        # The share of ids seen once is the chance that a further row brings a new one.
        expected = seen + once * (self.dataset.rows / self._sampled_rows - 1)
        size = max(1 << int(np.ceil(np.log2(2 * expected))), 1024)
        note = f"{seen:,} ids in the sample{_nulls(ids.null_count, len(ids))}"
        if expected > MAX_VOCABULARY:
            hashed: Entry = {"kind": kind, "encoding": "hash", "size": min(size, MAX_HASHED)}
            return ColumnProfile(self.name, hashed, note)
        return ColumnProfile(self.name, {"kind": kind, "size": size}, note)

    def _is_row_id(self, distinct: int) -> bool:
        """Whether every row has its own id, by a sample large enough to have shown repeats."""
        rows = self._sampled_rows
        is_enough = rows == self.dataset.rows or rows**2 >= 10 * self.dataset.rows
        return distinct == rows and is_enough and not self.is_kept

    def _unless_leaking(
        self, found: ColumnProfile, values: np.ndarray, is_ordered: bool = False
    ) -> ColumnProfile:
        if found.feature and not self.is_kept and (how := leak(values, self.labels, is_ordered)):
            note = f"a likely leak of the label, since {how}. If it is known earlier, add --keep"
            return ColumnProfile(self.name, None, note)
        return found

    def _constant(self, feature: Entry) -> ColumnProfile:
        """Profiles a column that is constant in the sample. A rare flag may vary elsewhere."""
        if self._sampled_rows == self.dataset.rows or (
            self.dataset.rows <= CONSTANT_ROWS and not self._varies()
        ):
            return ColumnProfile(self.name, None, "the same in every row")
        return ColumnProfile(self.name, feature, "the same in every sampled row")

    def _varies(self) -> bool:
        seen: set[str] = set()
        for _, raw in self.dataset.chunks([self.name]):
            values = raw[self.name]
            values = values.flatten() if pa.types.is_nested(values.type) else values
            seen |= set(map(str, values.unique()[:2].to_pylist()))
            if len(seen) > 1:
                return True
        return False

    def _numbers(self) -> NDArray[np.float64]:
        return self.read(lambda values: pa.array(as_floats(self.name, values))).to_numpy()

    def _ids(self, items: Callable[[pa.Array], pa.Array] = lambda values: values) -> pa.Array:
        return self.read(lambda values: pa.Array.take(*distinct_ids(self.name, items(values))))

    def read(self, reader: Callable[[pa.Array], pa.Array]) -> pa.Array:
        pieces = []
        for file, raw in self.sample:
            with file.named_in_errors():
                pieces.append(reader(raw[self.name]))
        return pa.concat_arrays(pieces)

    @property
    def _sampled_rows(self) -> int:
        return sum(len(raw) for _, raw in self.sample)


def _nulls(nulls: int, rows: int) -> str:
    return f", {max(nulls / rows, 0.001):.1%} null" if nulls else ""
