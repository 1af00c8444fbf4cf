"""Finds a data set's Parquet files and reads their footers."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pyarrow as pa
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs

from crossfuse.pipeline.data.sources.parquet_file import DataFile, read_footer
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.local_files import in_ray_job
from crossfuse.pipeline.storage.locations import absolute, is_remote, locate, s3_errors

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Dataset:
    """A data set's files that hold rows, in the order of their paths."""

    name: str
    files: tuple[DataFile, ...]

    @property
    def rows(self) -> int:
        return sum(sum(file.group_rows) for file in self.files)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for file in self.files for name in file.columns))

    @property
    def fingerprint(self) -> str:
        """A hash that changes when a file is added, removed, renamed or gets another footer."""
        listing = "\n".join(f"{file.identity} {file.footer_digest}" for file in self.files)
        return hashlib.sha256(listing.encode()).hexdigest()[:32]

    def with_nulls_for(self, columns: Iterable[str]) -> "Dataset":
        """Reads these columns as null in the files that lack them."""
        wanted, files = set(columns), []
        for file in self.files:
            absent = dict.fromkeys(wanted - set(file.columns))
            files.append(replace(file, partitions=file.partitions | absent) if absent else file)
        return Dataset(self.name, tuple(files))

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

    def groups(self) -> list[tuple[DataFile, int]]:
        """Every row group that holds rows."""
        return [(f, group) for f in self.files for group, rows in enumerate(f.group_rows) if rows]


def open_dataset(locations: Location | Sequence[Location]) -> Dataset:
    with ThreadPoolExecutor(16) as pool:
        files = list(pool.map(read_footer, find_files(locations)))
    name = ", ".join(_names(locations))
    dataset = Dataset(name, tuple(file for file in files if any(file.group_rows)))
    if not dataset.files:
        raise InputError(f"{dataset.name} holds no rows. Point at Parquet files that have some.")
    return dataset


def find_files(locations: Location | Sequence[Location]) -> list[str]:
    """The files under these paths, folders and globs. One that several match is listed once."""
    found: dict[str, str] = {}
    for name in _names(locations):
        try:
            with s3_errors(name):
                paths = _find_files(name)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{name} can't be listed: {error}") from None
        for path in paths:
            found.setdefault(path if is_remote(path) else os.path.realpath(path), path)
    return [*found.values()]


def refuse_as_output(inputs: Iterable[str], output: Location) -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise InputError(f"{output} is one of the input files. Choose another output path.")


def _names(locations: Location | Sequence[Location]) -> list[str]:
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations]


def _find_files(location: str) -> list[str]:
    filesystem, path = locate(absolute(location))
    roots = [filesystem.get_file_info(path)]
    if roots[0].type == fs.FileType.NotFound:
        fixed, *wild = re.split(r"/(?=[^/]*[*?\[])", path, maxsplit=1)
        matches = ArrowFSWrapper(filesystem).glob(path) if wild else []
        roots = filesystem.get_file_info(
            [match for match in matches if not is_hidden(match.removeprefix(fixed))]
        )
    if not roots and in_ray_job() and not is_remote(location):
        raise InputError(
            f"{location}: the cluster has no such file or folder. It can't see the machine that "
            "submitted the job: put the data on S3, or on a disk that every node mounts."
        )
    if not roots:
        raise InputError(f"{location}: no such file or folder. Check the path.")

    files = [root for root in roots if root.is_file]
    for folder in (root.path for root in roots if not root.is_file):
        for info in filesystem.get_file_info(fs.FileSelector(folder, recursive=True)):
            if info.type != fs.FileType.Directory and not is_hidden(info.path[len(folder) :]):
                files.append(info)
    if not files:
        raise InputError(f"{location} holds no data files. Check the path.")
    return sorted(f"s3://{info.path}" if is_remote(location) else info.path for info in files)


def is_hidden(relative_path: str) -> bool:
    """Whether Spark and Hive would skip this path: a marker, a checksum or a partial file."""
    return any(
        name.startswith(".") or (name.startswith("_") and "=" not in name)
        for name in relative_path.split("/")
    )
