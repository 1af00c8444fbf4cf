"""`crossfuse predict`"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crossfuse.pipeline.cluster.running_ray import has_cluster
from crossfuse.pipeline.convert.any_data import converted, is_parquet
from crossfuse.pipeline.convert.parts import Parts
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.features.column_types import for_model
from crossfuse.pipeline.data.sources.dataset import Dataset, open_dataset
from crossfuse.pipeline.data.sources.listing import find_files, refuse_as_output
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.reports.meter import meter
from crossfuse.pipeline.serve.batch_scoring import (
    Call,
    SliceScorer,
    output_schema,
    parts_of,
    slices_of,
)
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.storage.local_files import in_ray_job
from crossfuse.pipeline.storage.locations import Folder, absolute, is_remote
from crossfuse.pipeline.storage.outputs import folder_of_parts, kind_of, publish, scratch_folder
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

    An `output` that ends in a slash is a new folder of such files, which the workers write.
    Large inputs are spread over a Ray cluster if there is one, and `workers` makes that certain.
    The other options are `convert`'s, for data that is not Parquet.
    """
    text_format = TextFormat(
        encoding, delimiter, quotes, header_line, columns, decimal, date_format
    )
    paths, keep = find_files(data), [*dict.fromkeys([keep] if isinstance(keep, str) else keep)]
    is_text = bool(paths) and not is_parquet(paths[0])
    refuse_as_output(paths, output)
    in_parts = str(output).endswith("/")
    _check_options(str(output), workers, is_text or text_format == TextFormat())
    with ExitStack() as stack:
        dataset = None if is_text else open_dataset(data)
        predictor = stack.enter_context(open_model(model := pinned(str(model))))
        made, roles = stack.enter_context(scratch_folder(str(output))), predictor.encoders.roles
        if dataset is None:
            dataset = stack.enter_context(
                converted(str(data), paths, text_format, predictor.spec, made.parent, keep)
            )
        dataset = for_model(dataset, roles, predictor.encoders.spellings)
        schema = output_schema(predictor, dataset, keep)
        folder = stack.enter_context(folder_of_parts(str(output))) if in_parts else None
        calls: list[Call] = [(SliceScorer.output_rows, own, schema) for own in slices_of(dataset)]
        if folder:
            parts = enumerate(parts_of(dataset))
            calls = [(SliceScorer.write_part, n, own, schema, folder) for n, own in parts]
        if workers or _is_worth_spreading(model, dataset, folder):
            scored = _spread(stack, model, predictor, calls, keep, workers, folder)
        else:
            scorer = SliceScorer(predictor, keep)
            scored = (method(scorer, *arguments) for method, *arguments in calls)
        file, unseen, done = Parts(made, schema, is_one_file=True), UnseenIds(predictor.encoders), 0
        with meter("Scoring", dataset.rows) as reach:
            for rows, counts in scored:
                if not folder:
                    file.write("", rows)
                unseen.counts += counts
                reach(done := done + (rows if folder else len(rows)))
        unseen.warn()
        if not folder:
            file.finish()
            publish(next(made.iterdir()), str(output))
    return PredictResult(done, str(output))


def _check_options(output: str, workers: int | None, suits_the_data: bool) -> None:
    if Path(output).suffix.lower() in _TEXT_SUFFIXES:
        raise InputError(f"{output}: scores are written as Parquet. End the name in .parquet.")
    if output.endswith("/") and kind_of(output):
        raise InputError(f"{output} exists. Give a new folder's path, or an empty one's.")
    if not output.endswith("/") and (kind_of(output) == "folder" or Path(output).is_dir()):
        raise InputError(f"{output} can't be written, as it is a folder. Give a file's path.")
    if kind_of(output) == "file" and not is_parquet(absolute(output)):
        raise InputError(f"{output} exists, and is not Parquet. Choose another.")
    if in_ray_job() and not (is_remote(output) or Path(output).is_absolute()):
        raise InputError(f"{output} would be deleted with the job. Write to S3 or a shared disk.")
    if workers is not None and workers < 1:
        raise InputError("--workers must be at least 1.")
    if not suits_the_data:
        raise InputError("The data is Parquet, so the options for text files have no effect.")


def _is_worth_spreading(model: str, dataset: Dataset, folder: Folder | None) -> bool:
    """Whether to use the cluster: the data is large, and it and the model are on shared storage."""
    if not has_cluster() or dataset.rows < SPREAD_ROWS:
        return False
    is_shared = is_remote(model) or (model.startswith(("models:/", "runs:/")) and not is_embedded())
    is_shared &= folder is None or is_remote(folder.location)
    if not (is_shared and is_remote(dataset.files[0].path)):
        log.info("Scoring here. If every node sees the model and the data, add --workers N.")
        return False
    return True


def _spread(
    stack: ExitStack,
    model: str,
    predictor: Predictor,
    calls: Sequence[Call],
    keep: Sequence[str],
    workers: int | None,
    folder: Folder | None,
) -> Iterator[Any]:
    from crossfuse.pipeline.cluster.scoring import scored_on_ray
    from crossfuse.pipeline.cluster.session import ray_session
    from crossfuse.pipeline.cluster.shared_paths import check_nodes

    stack.enter_context(ray_session(workers))
    if folder and not is_remote(folder.location):
        check_nodes({folder.location: "-o"}, "CPU")
    if is_embedded() and not is_remote(model):
        model = absolute(str(predictor.path))
    return stack.enter_context(closing(scored_on_ray(model, calls, keep, workers)))
