"""A data set: its files, with their footers read and their live rows counted."""

import hashlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.data.sources.decoding import checked_footer, group_starts
from crossfuse.pipeline.data.sources.file_bytes import open_file
from crossfuse.pipeline.data.sources.flat import parents
from crossfuse.pipeline.data.sources.footer import Footer, read_footers
from crossfuse.pipeline.data.sources.listing import Location, list_files, location_names
from crossfuse.pipeline.data.sources.parquet_file import DataFile, RowGroup
from crossfuse.pipeline.data.sources.scans import scan
from crossfuse.pipeline.data.sources.spark_vectors import vector_fields
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import NoRowsError

# The rows in each group, by a file's path.
RowGroups = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Dataset:
    """The files that hold rows, in the order of their paths. `pins` are its lake tables'."""

    name: str
    files: tuple[DataFile, ...]
    pins: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def rows(self) -> int:
        return sum(sum(file.group_rows) for file in self.files)

    @cached_property
    def unlike_files(self) -> list[DataFile]:
        """The first file of each kind. Files of one kind have the same columns and types."""
        kinds = {(id(file.layout), *file.partitions): file for file in reversed(self.files)}
        firsts = {*map(id, kinds.values())}
        return [file for file in self.files if id(file) in firsts]

    @cached_property
    def columns(self) -> Mapping[str, None]:
        """The names, in order."""
        return dict.fromkeys(name for file in self.unlike_files for name in file.columns)

    @property
    def own_columns(self) -> list[str]:
        """The columns to choose features from: no folder above the data, nor a vector's field."""
        hidden = {name for f in self.unlike_files for name in f.stored.outer & {*f.partitions}}
        for file in self.unlike_files:
            hidden.update(*map(vector_fields, file.layout.vectors))
        # A struct that was null throughout one file is a column there.
        structs = {struct for name in self.columns for struct in parents(name)}
        for name in structs & self.columns.keys():
            holders = (file for file in self.unlike_files if name in file.layout.types)
            if all(name not in f.layout.vectors and f.is_empty(name) for f in holders):
                hidden.add(name)
        return [name for name in self.columns if name not in hidden]

    @property
    def fingerprint(self) -> str:
        """A hash that changes when a file is added, removed, renamed or gets another footer."""
        listing = "\n".join(f"{file.identity} {file.contents}" for file in self.files)
        return hashlib.sha256(listing.encode()).hexdigest()[:32]

    @property
    def key(self) -> str | None:
        """Changes whenever any row may have, and is None if that can't be told."""
        keys = [group.key for group in self.groups()]
        return None if None in keys else hashlib.sha256(str(keys).encode()).hexdigest()

    def with_nulls_for(self, columns: Iterable[str]) -> "Dataset":
        """Reads these columns as null in the files that lack them."""
        wanted = dict.fromkeys(columns).keys()
        absent = (sorted(wanted - f.layout.types.keys() - f.partitions.keys()) for f in self.files)
        return replace(self, files=tuple(map(DataFile.with_nulls_for, self.files, absent)))

    def with_null_structs(self, columns: Collection[str]) -> "Dataset":
        """A struct that is null in all of a file's rows may be stored without its fields."""

        def completed(file: DataFile) -> DataFile:
            stored = file.layout.types
            absent = [c for c in fields if c not in stored and c not in file.partitions]
            empty = {*filter(file.is_empty, {p for c in absent for p in parents(c) if p in stored})}
            nulls = [column for column in absent if empty & {*parents(column)}]
            return file.with_nulls_for([*sorted(empty), *nulls])

        fields = [column for column in columns if "." in column]
        fields = [c for c in fields if not all(c in f.layout.types for f in self.unlike_files)]
        return replace(self, files=tuple(map(completed, self.files))) if fields else self

    def row(self, number: int, columns: Sequence[str]) -> tuple[DataFile, pa.RecordBatch]:
        for file, group in self.groups():
            if number >= file.group_rows[group]:
                number -= file.group_rows[group]
                continue
            for chunk in file.read(group, columns):
                if number < len(chunk):
                    return file, chunk.slice(number, 1)
                number -= len(chunk)
        raise IndexError(number)

    def chunks(self, columns: Sequence[str]) -> Iterator[tuple[DataFile, pa.RecordBatch]]:
        """These columns of every row, in order."""
        return ((file, raw) for file, group in self.groups() for raw in file.read(group, columns))

    def groups(self) -> list[RowGroup]:
        """Every row group that holds rows."""
        return [RowGroup(f, n) for f in self.files for n, rows in enumerate(f.group_rows) if rows]


def open_dataset(
    locations: Location | Sequence[Location],
    where: str | None = None,
    named: Container[str] | None = (),
    row_groups: Mapping[str, Sequence[int]] = {},
) -> Dataset:
    """The rows that pass `where`. `named` is as for `list_files`.

    A file with as many rows as its `row_groups` is read in those, however it is stored.
    """
    listing = list_files(locations, named)
    dataset = dataset_of(", ".join(location_names(locations)), listing.files, where, row_groups)
    return replace(dataset, pins=listing.pins)


def dataset_of(
    name: str,
    listed: Sequence[StoredFile],
    where: str | None = None,
    row_groups: Mapping[str, Sequence[int]] = {},
) -> Dataset:
    def opened(chosen: Sequence[StoredFile]) -> list[DataFile]:
        return [*map(partial(_data_file, row_groups), chosen, read_footers(chosen))]

    files = opened(listed) if where is None else _filtered(listed, where, opened)
    if not (files := [file for file in files if any(file.group_rows)]):
        if where is not None:
            raise NoRowsError(f"No row of {name} passes data.filter, {where}.")
        raise NoRowsError(f"{name} holds no rows. Point at Parquet files that have some.")
    return Dataset(name, tuple(files))


def _data_file(row_groups: RowGroups, stored: StoredFile, footer: Footer) -> DataFile:
    layout, rows, digest = footer
    earlier = row_groups.get(stored.path, rows)
    rows = tuple(earlier) if sum(earlier) == sum(rows) else rows
    # A table's column that is newer than this file is null in it.
    given = dict.fromkeys(stored.columns or ()) | dict(stored.partitions)
    partitions = {name: value for name, value in given.items() if name not in layout.types}
    gone = np.diff(stored.deleted.searchsorted(np.cumsum([0, *rows])))
    return DataFile(stored, layout, partitions, rows, tuple((rows - gone).tolist()), digest)


def _filtered(
    listed: Sequence[StoredFile],
    where: str,
    opened: Callable[[Sequence[StoredFile]], list[DataFile]],
) -> list[DataFile]:
    from crossfuse.pipeline.data.sources.row_filter import RowFilter

    condition = RowFilter.parse(where, listed)
    files = opened(chosen := condition.in_chosen_folders(listed))
    # A file's own column is the one that is read, and only a table keeps it equal to the folder's.
    plain = [file for file in files or opened(listed[:1]) if not file.stored.is_in_table]
    own = {name for file in plain for name in file.stored.partitions if name in file.layout.types}
    if own and len(wider := condition.in_chosen_folders(listed, own)) > len(chosen):
        files = opened(wider)
    complete = Dataset("", tuple(files)).with_null_structs(condition.names)
    files = [replace(file, where=condition) for file in complete.files]
    groups = Dataset("", tuple(files)).groups()
    counts = dict(zip(groups, scan(_passing_rows, groups, lambda _: "filter"), strict=True))
    return [
        replace(
            f, group_rows=tuple(counts.get(RowGroup(f, n), 0) for n in range(len(f.group_rows)))
        )
        for f in files
    ]


def _passing_rows(rows: RowGroup) -> int:
    file, group = rows
    assert file.where is not None
    with file.named_in_errors():
        columns = file.where.columns_in(file.columns)
        with open_file(file.stored) as opened:
            metadata = checked_footer(file.stored, opened, file.footer_digest)
            is_as_stored = np.array_equal(np.diff(group_starts(opened.footer)), file.stored_rows)
        if is_as_stored and not file.where.may_hold_in(
            metadata.row_group(group), file.layout, file.partitions
        ):
            return 0
        chunks = filter(len, replace(file, where=None).live_chunks(group, columns))
        return sum(int(file.where.holds(chunk, file.partitions).sum()) for chunk in chunks)
