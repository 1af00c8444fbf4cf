"""`data.max_unusable`: finds the feature values that can't be encoded, and reads them as null."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

import pyarrow as pa

from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.watched_values import watched_values
from crossfuse.pipeline.data.sources.dataset import Dataset
from crossfuse.pipeline.data.sources.parquet_file import DataFile, RowGroup
from crossfuse.pipeline.data.sources.scans import scan
from crossfuse.pipeline.errors import InputError

log = logging.getLogger(__name__)


def with_unusable_as_null(
    dataset: Dataset, features: Mapping[str, FeatureConfig], most: int
) -> Dataset:
    """Reads all of the features once, so that the count is exact and known before training."""
    groups, question = dataset.groups(), f"unusable {most} {features}"
    found = scan(partial(_unusable, features, most), groups, lambda _: question)
    nulled: dict[DataFile, dict[int, dict[str, list[int]]]] = {}
    counts, examples = Counter[str](), dict[str, str]()
    for (file, group), cells in zip(groups, found, strict=True):
        for column, row, cause in cells:
            nulled.setdefault(file, {}).setdefault(group, {}).setdefault(column, []).append(row)
            examples.setdefault(column, f"{file.path}: {cause}")
            counts[column] += 1
    if counts.total() > most:
        raise InputError(
            f"{dataset.name} has more than data.max_unusable={most} unusable values. "
            f"{examples[counts.most_common(1)[0][0]]}"
        )
    for column, count in counts.items():
        log.warning(
            f"{count:,} value(s) of {column!r} count as null. The first: {examples[column]}"
        )
    files = (replace(f, nulled=nulled[f]) if f in nulled else f for f in dataset.files)
    return replace(dataset, files=tuple(files))


def _unusable(
    features: Mapping[str, FeatureConfig], most: int, rows: RowGroup
) -> list[tuple[str, int, str]]:
    """The column, the row and the cause of each, up to one more than are allowed."""
    file, columns = rows.file, [column for column in features if column in rows.file.columns]

    def check(column: str, values: pa.Array) -> None:
        parsed = file.parsed[column].read_all(values) if column in file.parsed else values
        watched_values(column, parsed, features[column])

    def cells() -> Iterator[tuple[str, int, str]]:
        first = 0
        for raw in replace(file, parsed={}).read(rows.group, columns):
            for column in columns:
                for row, cause in _refused(partial(check, column), raw[column], first):
                    yield column, row, cause
            first += len(raw)

    return [*islice(cells(), most + 1)] if columns else []


def _refused(
    check: Callable[[pa.Array], None], values: pa.Array, first: int
) -> Iterator[tuple[int, str]]:
    """Bisects for the rows that `check` refuses."""
    try:
        return check(values)
    except InputError as error:
        cause = str(error)
    if (half := len(values) // 2) == 0:
        yield first, cause
    else:
        yield from _refused(check, values[:half], first)
        yield from _refused(check, values[half:], first + half)
