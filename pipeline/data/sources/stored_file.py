"""A data file as a folder or a lake table lists it, before anything of it is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableColumn(NamedTuple):
    """Where a lake table's files store a column: under its field's `id`, or else under a name."""

    id: int | None
    stored_names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class StoredFile:
    """`stamp` changes whenever the file does, and is None while that can't be relied on.

    `identity` is the same wherever the data set is moved. `outer` names the partitions that lie
    above the data set. Files of one `batch` are prepared by one process.

    A lake table gives its `columns`, the positions of the file's `deleted` rows, and its
    `partition_path`, which need not be a real folder.
    """

    path: str
    size: int
    stamp: str | None
    identity: str
    partitions: Mapping[str, str | None]
    outer: frozenset[str] = frozenset()
    batch: int = 0
    columns: Mapping[str, TableColumn] | None = None
    deleted: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    partition_path: str = ""
    text_partitions: frozenset[str] = frozenset()

    @property
    def is_in_table(self) -> bool:
        return self.columns is not None


def hive_partitions(path: str) -> dict[str, str | None]:
    """The values of a file's folders such as `country=de`."""
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(key): None if value == HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def identity_of(path: str) -> str:
    """A file's name, after its partition folders."""
    *folders, name = path.split("/")
    return "/".join([*(folder for folder in folders if "=" in folder), name])
