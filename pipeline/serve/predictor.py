"""Scores raw rows with a stored model, on the CPU."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from crossfuse.models.network import Network, table_width
from crossfuse.pipeline.data.batch import Batch, Rows, make_batch
from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.data.reader import prefetch
from crossfuse.pipeline.data.schema import check_columns
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, stored_width
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.serve.table import StoredTable, map_blocks
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.storage import Folder

BATCH_ROWS = 4096


class Predictor:
    def __init__(self, path: Path) -> None:
        try:
            blueprint = Blueprint.read(Folder(str(path.absolute())))
            towers, blocks = safetensors.torch.load_file(path / TOWERS_FILE), map_blocks(path)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"{path} is not a whole model ({error}). Copy it again.") from None
        self.path, self.blueprint = path, blueprint
        self.encoders, self.target = blueprint.encoders, blueprint.target
        self._width = table_width(blueprint.options)
        with torch.random.fork_rng(devices=[]):
            self._network = Network(self.encoders.shape, blueprint.options).eval()
        self._network.load_state_dict(towers)

        self._tables = [
            StoredTable({block: values for block, values in blocks.items() if block.table == table})
            for table in range(len(self.encoders.tables))
        ]
        for encoder, stored in zip(self.encoders.tables, self._tables, strict=True):
            if stored.values != encoder.table_rows * stored_width(self._width):
                raise InputError(
                    f"{path} lacks rows of the table for {encoder.column!r}. Copy it again, "
                    "with every tables-*.safetensors file."
                )

    def logits(self, raw: pa.RecordBatch | Mapping[str, pa.Array]) -> NDArray[np.float32]:
        return self._encoded_logits(self.encoders.encode(raw))

    def stream(
        self, dataset: Dataset, extra_columns: Sequence[str] = ()
    ) -> Iterator[tuple[DataFile, pa.RecordBatch, NDArray[np.float32]]]:
        """Every row of a data set, in order: a chunk's file, its raw columns and its logits."""
        check_columns(dataset, self.encoders.roles)

        def read() -> Generator[tuple[DataFile, pa.RecordBatch, pa.RecordBatch], None, None]:
            for file, group in dataset.groups():
                with file.named_in_errors():
                    for raw in file.read(group, [*self.encoders.roles, *extra_columns]):
                        yield file, raw, self.encoders.encode(raw)

        def score() -> Iterator[tuple[DataFile, pa.RecordBatch, NDArray[np.float32]]]:
            unseen = UnseenIds(self.encoders)
            for file, raw, encoded in prefetch(read(), depth=2):
                unseen.count(encoded)
                yield file, raw, self._encoded_logits(encoded)
            unseen.warn()

        return score()

    @torch.inference_mode()
    def _encoded_logits(self, encoded: pa.RecordBatch) -> NDArray[np.float32]:
        logits = np.empty(len(encoded), np.float32)
        for start in range(0, len(encoded), BATCH_ROWS):
            rows = encoded.slice(start, BATCH_ROWS)
            batch = make_batch(Rows.of(rows), self.encoders.shape, len(rows))
            scored = self._network(self._look_up(batch), batch.bag_sizes, batch.numbers)
            logits[start : start + len(rows)] = scored.numpy()
        return logits

    def _look_up(self, batch: Batch) -> Tensor:
        sums = torch.zeros(len(batch.lengths), batch.rows, self._width)
        ids = batch.ids.split(batch.lengths.sum(1).tolist())
        for field, table in enumerate(self.encoders.table_of_field):
            rows = self._tables[table].rows(ids[field])[:, : self._width]
            sums[field].index_add_(0, torch.repeat_interleave(batch.lengths[field].long()), rows)
        return sums.transpose(0, 1)
