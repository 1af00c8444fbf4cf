"""Lists the data files under paths, folders and globs, or those that a lake table holds."""

import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.utils import glob_translate
from pyarrow import fs

from crossfuse.pipeline.data.sources.lakes.detection import refuse_tables, table_at
from crossfuse.pipeline.data.sources.stored_file import StoredFile, hive_partitions, identity_of
from crossfuse.pipeline.errors import InputError, NoRowsError
from crossfuse.pipeline.storage.local_files import in_ray_job
from crossfuse.pipeline.storage.locations import (
    absolute,
    is_remote,
    lists_subfolders,
    locate,
    located,
    store_errors,
)

BATCH_FILES, BATCH_BYTES = 64, 32 << 20
# A bucket gives times in whole seconds, so a newer file could change again unnoticed.
SETTLED_SECONDS = 5
_BEFORE_GLOB = re.compile(r"/(?=[^/]*[*?\[])")

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Listing:
    """`pins` has, for each lake table, a location that means the version that was listed."""

    files: list[StoredFile]
    pins: dict[str, str]


def list_files(
    locations: Location | Sequence[Location], named: Container[str] | None = ()
) -> Listing:
    """A file that several locations match is listed once.

    Partition folders that a location spells out are part of a file's identity only if they are
    `named`, or if that is None. So neither a move nor a further location changes it.
    """
    names, found, pins = location_names(locations), dict[str, StoredFile](), dict[str, str]()
    levels = zip(*(_fixed(absolute(name)).split("/") for name in names), strict=False)
    above = len([*takewhile(lambda level: len({*level}) == 1, levels)])
    for name in names:
        if table := list_table(name):
            files, pins = table.files, pins | table.pins
        else:
            with _listing(name):
                files = [_in_folders(info, name, above, named) for info in _find_files(name)]
        for file in files:
            found.setdefault(
                file.path if is_remote(file.path) else os.path.realpath(file.path), file
            )
    return Listing([*_in_batches(found.values())], pins)


def list_table(location: str) -> Listing | None:
    """None if it is no lake table."""
    with _listing(location):
        table = table_at(absolute(location))
    if table is None:
        return None
    files = sorted(table.files, key=lambda file: file.path)
    return Listing([*_in_batches(files)], {location: table.pin})


def find_files(locations: Location | Sequence[Location]) -> list[str]:
    return [file.path for file in list_files(locations).files]


def refuse_as_output(inputs: Iterable[str], output: Location) -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise InputError(f"{output} is one of the input files. Choose another output path.")


def location_names(locations: Location | Sequence[Location]) -> list[str]:
    if isinstance(locations, str | os.PathLike):
        return [os.fspath(locations)]
    return [os.fspath(location) for location in locations]


def is_hidden(relative_path: str) -> bool:
    """Whether Spark and Hive would skip this path: a marker, a checksum or a partial file."""
    return any(
        name.startswith(".")
        or (name.startswith("_") and "=" not in name)
        or name.endswith(("_$folder$", "._COPYING_"))
        for name in relative_path.split("/")
    )


@contextmanager
def _listing(name: str) -> Iterator[None]:
    try:
        with store_errors(name):
            yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{name} can't be listed: {error}") from None


def _fixed(location: str) -> str:
    """A glob's part before any wildcard."""
    return _BEFORE_GLOB.split(location, maxsplit=1)[0]


def _find_files(location: str) -> list[fs.FileInfo]:
    filesystem, path = locate(absolute(location))
    roots, fixed = [filesystem.get_file_info(path)], path
    if roots[0].type == fs.FileType.NotFound:
        fixed = _fixed(path)
        matches = _matches(filesystem, fixed, path) if fixed != path else []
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

    files, seen = [root for root in roots if root.is_file], []
    for folder in (root.path for root in roots if not root.is_file):
        for info in filesystem.get_file_info(fs.FileSelector(folder, recursive=True)):
            seen.append(info.path)
            if info.type != fs.FileType.Directory and not is_hidden(info.path[len(folder) :]):
                files.append(info)
    if roots[0].path != path or not roots[0].is_file:
        refuse_tables(absolute(location), [root.path for root in roots], seen)
    # Some tools mark a bucket's folder with an empty object of the same name.
    folders = {info.path.rpartition("/")[0] for info in files}
    if not (files := [info for info in files if info.size or info.path not in folders]):
        raise NoRowsError(f"{location} holds no data files. Check the path.")
    return sorted(files, key=lambda info: info.path)


def _matches(filesystem: fs.FileSystem, fixed: str, glob: str) -> list[str]:
    if lists_subfolders(filesystem):
        return [*ArrowFSWrapper(filesystem).glob(glob)]
    files = filesystem.get_file_info(fs.FileSelector(fixed, True, recursive=True))
    paths = {str(path) for file in files for path in PurePosixPath(file.path, "_").parents}
    return sorted(filter(re.compile(glob_translate(glob)).match, paths))


def _in_folders(
    info: fs.FileInfo, location: str, above: int, named: Container[str] | None
) -> StoredFile:
    path = located(absolute(location), info.path) if is_remote(location) else info.path
    names = path.split("/")
    own, shared = (
        min(n, len(names) - 1) for n in (_fixed(absolute(location)).count("/") + 1, above)
    )
    counted = [n for n in names[:own] if named is None or unquote(n.partition("=")[0]) in named]
    identity = identity_of("/".join([*counted, *names[own:]]))
    inner = hive_partitions("/".join(names[shared:]))
    hidden = hive_partitions("/".join([*names[:shared], ""])).keys() - inner
    return StoredFile(
        path, info.size or 0, _stamp(path, info), identity, hive_partitions(path), frozenset(hidden)
    )


def _stamp(path: str, info: fs.FileInfo) -> str | None:
    if not info.is_file:
        return None
    if not is_remote(path):
        # A copy can keep its size and its time, but not these.
        found = Path(path).stat()
        return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
    is_settled = info.mtime_ns and time.time() - info.mtime_ns / 1e9 > SETTLED_SECONDS
    return f"{info.size} {info.mtime_ns}" if is_settled else None


def _in_batches(files: Iterable[StoredFile]) -> Iterator[StoredFile]:
    batch = count = size = 0
    for file in files:
        if count == BATCH_FILES or size >= BATCH_BYTES:
            batch, count, size = batch + 1, 0, 0
        count, size = count + 1, size + file.size
        yield replace(file, batch=batch)
