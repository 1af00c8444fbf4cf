"""`crossfuse predict`"""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from crossfuse.pipeline.convert.any_data import converted, is_parquet
from crossfuse.pipeline.convert.parts import Parts
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.sources.dataset import (
    Dataset,
    find_files,
    open_dataset,
    refuse_as_output,
)
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.reports.meter import meter
from crossfuse.pipeline.serve.batch_scoring import SliceScorer, output_schema, slices_of
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.storage.local_files import in_ray_job
from crossfuse.pipeline.storage.locations import absolute, is_remote
from crossfuse.pipeline.storage.outputs import kind_of, publish, scratch_folder
from crossfuse.pipeline.tracking.registry import open_model, pinned
from crossfuse.pipeline.tracking.store import is_embedded

# Below this, starting the workers would take longer than it saves.
SPREAD_ROWS = 2_000_000
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictResult:
    rows: int
    output: str


def predict(
    model: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    keep: Sequence[str] = (),
    workers: int | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quotes: bool = True,
    header_line: int | None = None,
    columns: Sequence[str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
) -> PredictResult:
    """Writes a Parquet file with each row's `keep` columns, score and decision, in input order.

    Large inputs are spread over a Ray cluster if there is one, and `workers` makes that certain.
    The other options are `convert`'s, for data that is not Parquet.
    """
    text_format = TextFormat(
        encoding, delimiter, quotes, header_line, columns, decimal, date_format
    )
    paths, keep = find_files(data), [*dict.fromkeys([keep] if isinstance(keep, str) else keep)]
    is_text = not is_parquet(paths[0])
    refuse_as_output(paths, output)
    _check_options(str(output), workers, is_text or text_format == TextFormat())
    with ExitStack() as stack:
        dataset = None if is_text else open_dataset(data)
        predictor = stack.enter_context(open_model(model := pinned(str(model))))
        made, roles = stack.enter_context(scratch_folder(str(output))), predictor.encoders.roles
        if dataset is None:
            dataset = stack.enter_context(
                converted(str(data), paths, text_format, predictor.spec, made.parent, keep)
            )
        check_columns(dataset, roles)
        schema = output_schema(predictor, dataset, keep)
        if workers or _is_worth_spreading(model, dataset):
            scored = _spread(stack, model, predictor, dataset, schema, keep, workers)
        else:
            scorer = SliceScorer(predictor, keep)
            scored = (scorer.output_rows(row_slice, schema) for row_slice in slices_of(dataset))
        parts = Parts(made, schema, is_one_file=True)
        unseen = UnseenIds(predictor.encoders)
        done = 0
        with meter("Scoring", dataset.rows) as reach:
            for rows, counts in scored:
                parts.write("", rows)
                unseen.counts += counts
                reach(done := done + len(rows))
        parts.finish()
        unseen.warn()
        publish(next(made.iterdir()), str(output))
    return PredictResult(done, str(output))


def _check_options(output: str, workers: int | None, suits_the_data: bool) -> None:
    if Path(output).suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"{output}: scores are written as Parquet. End the name in .parquet.")
    if kind_of(output) == "folder" or Path(output).is_dir():
        raise InputError(f"{output} can't be written, as it is a folder. Give a file's path.")
    if kind_of(output) == "file" and not is_parquet(absolute(output)):
        raise InputError(f"{output} exists, and is not Parquet. Choose another.")
    if in_ray_job() and not (is_remote(output) or Path(output).is_absolute()):
        raise InputError(f"{output} would be deleted with the job. Write to S3 or a shared disk.")
    if workers is not None and workers < 1:
        raise InputError("--workers must be at least 1.")
    if not suits_the_data:
        raise InputError("The data is Parquet, so the options for text files have no effect.")


def _is_worth_spreading(model: str, dataset: Dataset) -> bool:
    """Whether to use the cluster: the data is large, and it and the model are on shared storage."""
    has_cluster = os.environ.get("RAY_ADDRESS") or (
        "ray" in sys.modules and sys.modules["ray"].is_initialized()
    )
    if not has_cluster or dataset.rows < SPREAD_ROWS:
        return False
    is_shared = is_remote(model) or (model.startswith(("models:/", "runs:/")) and not is_embedded())
    if not (is_shared and is_remote(dataset.files[0].path)):
        log.info("Scoring here. If every node sees the model and the data, add --workers N.")
        return False
    return True


def _spread(
    stack: ExitStack,
    model: str,
    predictor: Predictor,
    dataset: Dataset,
    schema: pa.Schema,
    keep: Sequence[str],
    workers: int | None,
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    from crossfuse.pipeline.cluster.scoring import scored_on_ray
    from crossfuse.pipeline.cluster.session import ray_session

    stack.enter_context(ray_session(workers))
    if is_embedded() and not is_remote(model):
        model = absolute(str(predictor.path))
    return stack.enter_context(closing(scored_on_ray(model, dataset, schema, keep, workers)))
