"""Scores raw rows with a stored model, on the CPU."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional as F

from crossfuse.models.network import Network, table_width
from crossfuse.pipeline.data.batch import Batch, make_batch
from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.data.reader import prefetch
from crossfuse.pipeline.data.schema import check_columns
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.folder import ModelFolder

BATCH_ROWS = 4096


class Predictor:
    def __init__(self, path: Path) -> None:
        folder = ModelFolder(path)
        try:
            blueprint = folder.read_blueprint()
            towers, shards = folder.read_towers(), folder.read_shards()
        except InputError:
            raise
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"{path} is not a whole model ({error}). Copy it again.") from None
        self.encoders, self.target = blueprint.encoders, blueprint.target
        self._width = table_width(blueprint.options)
        with torch.random.fork_rng(devices=[]):
            self._network = Network(self.encoders.shape, blueprint.options).eval()
        self._network.load_state_dict(towers)

        self._tables: list[dict[int, Tensor]] = [{} for _ in self.encoders.tables]
        for (table, first_row), rows in shards.items():
            self._tables[table][first_row] = rows
        for encoder, table_shards in zip(self.encoders.tables, self._tables, strict=True):
            if sum(map(len, table_shards.values())) != encoder.table_rows:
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

        return (
            (file, raw, self._encoded_logits(encoded))
            for file, raw, encoded in prefetch(read(), depth=2)
        )

    @torch.inference_mode()
    def _encoded_logits(self, encoded: pa.RecordBatch) -> NDArray[np.float32]:
        logits = np.empty(len(encoded), np.float32)
        for start in range(0, len(encoded), BATCH_ROWS):
            rows = encoded.slice(start, BATCH_ROWS)
            batch = make_batch(rows, self.encoders.shape, len(rows))
            scored = self._network(self._look_up(batch), batch.bag_sizes, batch.numbers)
            logits[start : start + len(rows)] = scored.numpy()
        return logits

    def _look_up(self, batch: Batch) -> Tensor:
        sums = torch.zeros(batch.rows, len(self._tables), self._width)
        ids_by_table = batch.ids.split(batch.lengths.sum(1).tolist())
        starts = batch.lengths.cumsum(1, dtype=torch.int32) - batch.lengths
        for table, shards in enumerate(self._tables):
            for first_row, rows in shards.items():
                ids = ids_by_table[table] - first_row
                # An id that is in another shard reads this one's nearest row, weighted by zero.
                nearest = ids.clamp(0, len(rows) - 1)
                weights = (nearest == ids).float()
                sums[:, table] += F.embedding_bag(
                    nearest, rows, starts[table], mode="sum", per_sample_weights=weights
                )[:, : self._width]
        return sums
