"""Opens Parquet as it is, and text files through a converted copy."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from crossfuse.pipeline.convert.conversion import Layout, convert_files
from crossfuse.pipeline.convert.text_format import TextFormat
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.sources.dataset import Dataset, open_dataset
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.storage.locations import locate, store_errors

log = logging.getLogger(__name__)


def is_parquet(path: str) -> bool:
    filesystem, inner = locate(path)
    if inner.lower().endswith(".parquet"):
        return True
    try:
        with store_errors(path), filesystem.open_input_file(inner) as file:
            return bool(file.read(4) == b"PAR1")
    except OSError as error:
        raise InputError(f"{path} can't be opened: {error}") from None


@contextmanager
def converted(
    name: str,
    paths: list[str],
    text_format: TextFormat,
    model: ModelSpec,
    scratch: Path,
    keep: Sequence[str],
    keeps_blank_rows: bool = False,
) -> Iterator[Dataset]:
    """Converts text files to Parquet, with the model's column types. Errors name the originals."""
    roles = model.encoders.roles
    wanted, keys = {*roles} - {*model.text_ids}, {*keep} - {*roles}
    layout = Layout(True, wanted=wanted, keys=keys, keeps_blank_rows=keeps_blank_rows)
    with tempfile.TemporaryDirectory(dir=scratch, prefix="crossfuse-") as folder:
        skipped = convert_files(paths, Path(folder), text_format, layout, roles).skipped
        if count := skipped["empty_or_header"]:
            log.warning(f"{name}: {count:,} blank row(s) or repeated header(s) get no score.")
        dataset = replace(open_dataset(folder), name=name)
        try:
            check_columns(dataset, roles)
            yield dataset
        except InputError as error:
            raise InputError(str(error).replace(dataset.files[0].path, name)) from None
