"""Fits the encoders in one pass, as tasks whose results merge in a fixed order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features import encoders
from crossfuse.pipeline.data.features.derived import Derived, small_chunks, sources_of, with_derived
from crossfuse.pipeline.data.features.fitters import Fitter, Marks, fitters_for
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.spellings import respelled
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.sources.chunk_size import CHUNK_BYTES, CHUNK_ROWS
from crossfuse.pipeline.data.sources.parquet_file import DataFile
from crossfuse.pipeline.data.sources.scans import scan_tasks
from crossfuse.pipeline.data.sources.stored_file import StoredFile
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.intervals import numbered_groups

NUMBER_SAMPLE_ROWS = 1 << 18


class TrainingRows(Protocol):
    """What fitting needs of the loader's `Split`."""

    @property
    def rows(self) -> int: ...
    @property
    def target(self) -> Target: ...
    def sample(self, max_rows: int) -> Sequence[Any]: ...
    def without_parts(self) -> "TrainingRows": ...
    def read(
        self, part: Any, columns: Sequence[str], long_rows: int = 0
    ) -> Iterator[pa.RecordBatch]: ...


class _NumberedPart(NamedTuple):
    number: int
    part: Any
    stored: StoredFile
    rows: int
    key: None = None


class _Chunk(NamedTuple):
    file: DataFile
    raw: pa.RecordBatch
    sampled: NDArray[np.bool_]


def fit_encoders(
    split: TrainingRows,
    features: Mapping[str, FeatureConfig],
    max_rows: int,
    derived: Sequence[Derived] = (),
    spellings: Mapping[str, str] = {},
) -> encoders.Encoders:
    # An exact encoding must meet every id, so it reads all of the rows.
    is_sampled = split.rows > max_rows
    exact = {c: f for c, f in features.items() if features[f.table or c].encoding == "exact"}
    others = {c: f for c, f in features.items() if not (is_sampled and c in exact)}
    fitted = _fit(split, others, max_rows, derived, spellings)
    fitted |= _fit(split, exact if is_sampled else {}, split.rows, derived, spellings)
    for column, feature in features.items():
        if feature.table is not None:
            unused = np.empty(0, np.float32)
            fitted[column] = encoders.SharedEncoder(
                column, feature.field_kind, unused, fitted[feature.table]
            )
    return encoders.Encoders.of([fitted[column] for column in features], derived, spellings)


def _fit(
    split: TrainingRows,
    features: Mapping[str, FeatureConfig],
    max_rows: int,
    derived: Sequence[Derived],
    spellings: Mapping[str, str],
) -> dict[str, Any]:
    parts = split.sample(max_rows) if features else []
    rows, totals = sum(part.rows for part in parts), fitters_for(features)
    own = [made for made in derived if made.column in features]
    sources = [*sources_of({column: f.field_kind for column, f in features.items()}, own)]
    spelled = {column: spellings[column] for column in sources if column in spellings}
    task = _Task(split.without_parts(), features, own, sources, spelled, rows)
    numbered = [_NumberedPart(n, part, part.stored, part.rows) for n, part in enumerate(parts)]
    for fitters in scan_tasks(task, numbered):
        for total, fitter in zip(totals, fitters, strict=True):
            total.merge(fitter)
    return {fitter.column: fitter.finish(rows) for fitter in totals}


@dataclass(frozen=True)
class _Task:
    """Counts some of the parts. `rows` are those of all the tasks."""

    split: TrainingRows
    features: Mapping[str, FeatureConfig]
    derived: Sequence[Derived]
    sources: list[str]
    spellings: Mapping[str, str]
    rows: int

    def __call__(self, parts: list[_NumberedPart]) -> list[Fitter]:
        fitters = fitters_for(self.features)
        # A group's number is below its task's rows, and so no two tasks share one.
        first_group = parts[0].number << 32
        for chunks in _runs(self._chunks(parts)):
            raws = [chunk.raw for chunk in chunks]
            sampled = np.concatenate([chunk.sampled for chunk in chunks])
            try:
                self._add(
                    fitters, pa.concat_batches(raws) if raws[1:] else raws[0], sampled, first_group
                )
            except InputError:
                for file, raw, own in chunks:
                    with file.named_in_errors():
                        self._add(fitters, raw, own, first_group)
                raise
            first_group += len(sampled)
        for fitter in fitters:
            fitter.compact()
        return fitters

    def _chunks(self, parts: list[_NumberedPart]) -> Iterator[_Chunk]:
        for number, part, *_ in parts:
            random = np.random.default_rng(number)
            with part.file.named_in_errors():
                for raw in self.split.read(part, self.sources, long_rows=part.rows):
                    yield _Chunk(
                        part.file, raw, random.random(len(raw)) < NUMBER_SAMPLE_ROWS / self.rows
                    )

    def _add(
        self, fitters: list[Fitter], chunk: pa.RecordBatch, sampled: np.ndarray, first_group: int
    ) -> None:
        start, target = 0, self.split.target
        for raw in small_chunks(chunk, self.derived):
            groups = None
            if target.group is not None:
                groups = first_group + start + numbered_groups(target.groups(raw))
            marks = Marks(np.flatnonzero(sampled[start : start + len(raw)]), groups)
            columns = with_derived(respelled(raw, self.spellings), self.derived)
            for fitter in fitters:
                fitter.add(columns, marks)
            start += len(raw)


def _runs(chunks: Iterator[_Chunk]) -> Iterator[list[_Chunk]]:
    """Joins small files' chunks, since the fitters take about as long for few rows as for many."""
    run: list[_Chunk] = []
    rows = size = 0
    for chunk in chunks:
        if run and not chunk.raw.schema.equals(run[0].raw.schema):
            yield run
            run, rows, size = [], 0, 0
        run.append(chunk)
        rows, size = rows + len(chunk.raw), size + chunk.raw.get_total_buffer_size()
        if rows >= CHUNK_ROWS or size >= CHUNK_BYTES:
            yield run
            run, rows, size = [], 0, 0
    yield from [run] if run else []
