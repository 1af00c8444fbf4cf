"""Tells a lake table from a plain folder. Read as one, its dead files would train too."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from pyarrow import fs

from crossfuse.pipeline.data.sources.lakes.delta import DELTA_LOG, delta_table
from crossfuse.pipeline.data.sources.lakes.iceberg import METADATA_FILE, iceberg_table
from crossfuse.pipeline.data.sources.lakes.table import LakeTable
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.storage.locations import CATALOG_SCHEME, Folder, locate, located

_KINDS = {DELTA_LOG: "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_MARKED = re.compile(
    rf"(.*?)/({DELTA_LOG}|\.hoodie|metadata(?=/[^/]*{METADATA_FILE.pattern}))(/|$)"
)


def table_at(location: str) -> LakeTable | None:
    if location.startswith(CATALOG_SCHEME) or METADATA_FILE.search(location):
        return iceberg_table(location)
    if (pinned := re.fullmatch(r"(.+)@v(\d+)", location)) and _marker(pinned[1]) == DELTA_LOG:
        return delta_table(pinned[1], int(pinned[2]))
    if (marker := _marker(location)) == ".hoodie":
        raise _refusal(location, location, marker)
    if marker is None:
        return None
    return delta_table(location, None) if marker == DELTA_LOG else iceberg_table(location)


def refuse_tables(location: str, roots: Sequence[str], below: Iterable[str]) -> None:
    """Refuses plain files that lie in a table. `roots` are the paths that the location matched."""
    for path in below:
        if found := _MARKED.match(path):
            raise _refusal(location, located(location, found[1]), found[2])
    # A glob may match thousands of folders, which mostly lie alike.
    parents = {parent for root in (roots[0], roots[-1]) for parent in PurePosixPath(root).parents}
    for parent in sorted(parents - {PurePosixPath("."), PurePosixPath("/")}, reverse=True):
        if marker := _marker(folder := located(location, str(parent))):
            raise _refusal(location, folder, marker)


def _marker(folder: str) -> str | None:
    """The name of the subfolder that makes this one a table, if any."""
    filesystem, path = locate(folder)
    # A user may lack the right to look above their own folder.
    with suppress(OSError):
        for info in filesystem.get_file_info([f"{path}/{name}" for name in _KINDS]):
            if info.type == fs.FileType.Directory and (
                info.base_name != "metadata"
                or any(map(METADATA_FILE.search, (Folder(folder) / "metadata").names()))
            ):
                return str(info.base_name)
    return None


def _refusal(location: str, table: str, marker: str) -> InputError:
    if marker == ".hoodie":
        return InputError(
            f"{table} is a Hudi table, which can't be read. Write its rows as Parquet, Delta or "
            "Iceberg."
        )
    return InputError(
        f"{location} has files of {_KINDS[marker]} table, which alone knows the live ones. "
        f"Give its own path, {table}. To choose some rows, set data.filter."
    )
