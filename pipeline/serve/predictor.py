"""Scores raw rows with a stored model, on the CPU."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from crossfuse.models.catalog import own_package
from crossfuse.models.frozen import freeze
from crossfuse.models.network import Inputs, Network
from crossfuse.pipeline.data.batch import Rows, make_batch, padded_tokens
from crossfuse.pipeline.data.dataset import Dataset
from crossfuse.pipeline.data.derived import Columns, in_pieces
from crossfuse.pipeline.data.parquet_file import DataFile
from crossfuse.pipeline.data.reader import prefetch
from crossfuse.pipeline.data.schema import check_columns
from crossfuse.pipeline.data.target import Target
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics import sigmoid
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, stored_width
from crossfuse.pipeline.serve.blueprint import Blueprint
from crossfuse.pipeline.serve.table import map_tables
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.storage import Folder

BATCH_ROWS = 4096


class Predictor:
    def __init__(self, path: Path) -> None:
        try:
            code = next(path.absolute().parent.parent.glob("code/crossfuse_*"), None)
            blueprint = Blueprint.read(Folder(str(path.absolute())), code)
            towers = safetensors.torch.load_file(path / TOWERS_FILE)
            self.tables = map_tables(path, len(blueprint.encoders.tables))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"{path} is not a whole model ({error}). Copy it again.") from None
        self.path, self.blueprint = path, blueprint
        self.encoders, self.target = blueprint.encoders, blueprint.target
        with torch.random.fork_rng(devices=[]):
            self.network = Network(blueprint.shape, blueprint.options).eval()
        self.network.load_state_dict(towers)
        self.stored_shapes = {name: weights.shape for name, weights in towers.items()}
        # A user's own towers may reach into the layers that this replaces.
        if not own_package(blueprint.options.type):
            freeze(self.network)

        for encoder, stored in zip(self.encoders.tables, self.tables, strict=True):
            field = self.encoders.lookups.index(encoder)
            width = blueprint.widths[field] + blueprint.linear_columns(field)
            if not stored.is_whole(encoder.table_rows, stored_width(width)):
                raise InputError(
                    f"{path} lacks rows of the table for {encoder.column!r}. Copy it again, "
                    "with every tables-*.safetensors file."
                )

    def outputs(self, raw: Columns) -> NDArray[np.float32]:
        """[rows, labels]: logits, or amounts."""
        if not self.encoders.derived:
            return self.outputs_of(self.encoders.encode(raw))
        rows = pa.record_batch({column: raw[column] for column in self.encoders.roles})
        pieces = map(self.encoders.encode, in_pieces(rows, self.encoders.derived))
        none = np.empty((0, len(self.target.each)), np.float32)
        return np.concatenate([none, *map(self.outputs_of, pieces)])

    def logits(self, raw: Columns) -> NDArray[np.float32]:
        """The first label's outputs."""
        return self.outputs(raw)[:, 0]

    def answers(self, outputs: NDArray[np.float32]) -> dict[str, np.ndarray]:
        """The columns that users get. Those of further labels end in the label's name."""
        columns: dict[str, np.ndarray] = {}
        for place, (score, decision) in enumerate(answer_names(self.target)):
            own = outputs[:, place]
            columns[score] = sigmoid(own) if decision else own.astype(np.float64)
            if decision:
                columns[decision] = own >= self.network.threshold[place].item()
        return columns

    def stream(
        self, dataset: Dataset, extra_columns: Sequence[str] = ()
    ) -> Iterator[tuple[DataFile, pa.RecordBatch, NDArray[np.float32]]]:
        """Every row of a data set, in order: a chunk's file, its raw columns and its outputs."""
        check_columns(dataset, self.encoders.roles)

        def read() -> Generator[tuple[DataFile, pa.RecordBatch, pa.RecordBatch], None, None]:
            for file, group in dataset.groups():
                with file.named_in_errors():
                    for chunk in file.read(group, [*self.encoders.roles, *extra_columns]):
                        for raw in in_pieces(chunk, self.encoders.derived):
                            yield file, raw, self.encoders.encode(raw)

        def score() -> Iterator[tuple[DataFile, pa.RecordBatch, NDArray[np.float32]]]:
            unseen = UnseenIds(self.encoders)
            for file, raw, encoded in prefetch(read(), depth=2):
                unseen.count(encoded)
                yield file, raw, self.outputs_of(encoded)
            unseen.warn()

        return score()

    def inputs(self, encoded: pa.RecordBatch) -> Inputs:
        shape, widths = self.network.shape, self.blueprint.widths
        batch = make_batch(Rows.of(encoded), shape, len(encoded))
        widest, linear = max(shape.widths, default=0), self.network.linear_columns
        ids = batch.ids.numpy()
        edges = [0, *batch.lengths.numpy().sum(1).cumsum().tolist()]
        tables = [self.tables[table] for table in self.encoders.table_of_field]
        found = [t.rows(ids[a:b]) for t, a, b in zip(tables, edges, edges[1:], strict=False)]
        tokens = [torch.from_numpy(found[n][:, : widths[n]]) for n in range(shape.bags, len(found))]
        bags = [
            _summed(rows, batch.lengths[field]) if len(rows) > len(encoded) else rows
            for field, rows in enumerate(found[: shape.bags])
        ]
        if {*widths[: shape.bags]} == {widest}:
            sums = np.concatenate(bags, 1).reshape(len(encoded), len(bags), bags[0].shape[1])[
                ..., : widest + linear
            ]
        else:
            sums = np.zeros((len(encoded), shape.bags, widest + linear), np.float32)
            for field, (rows, width) in enumerate(zip(bags, widths, strict=False)):
                sums[:, field, :width] = rows[:, :width]
                sums[:, field, widest:] = rows[:, width : width + linear]
        padded, counts = torch.zeros(batch.rows, 0, 0, 0), batch.lengths[shape.bags :]
        if tokens:
            padded = padded_tokens(torch.cat(tokens), counts, int(counts.max()))
        return Inputs(torch.from_numpy(sums), batch.bag_sizes, batch.numbers, padded)

    @torch.inference_mode()
    def outputs_of(self, encoded: pa.RecordBatch) -> NDArray[np.float32]:
        outputs = np.empty((len(encoded), len(self.target.each)), np.float32)
        for start in range(0, len(outputs), BATCH_ROWS):
            rows = self.inputs(encoded.slice(start, BATCH_ROWS))
            outputs[start : start + BATCH_ROWS] = self.network(rows).numpy()
        return outputs


def _summed(rows: np.ndarray, lengths: Tensor) -> np.ndarray:
    total, bags = torch.zeros(len(lengths), rows.shape[1]), torch.repeat_interleave(lengths.long())
    return total.index_add_(0, bags, torch.from_numpy(rows)).numpy()


def answer_names(target: Target) -> list[tuple[str, str | None]]:
    """For each label, its score's column and, unless it is an amount, its decision's."""
    endings = ["", *(f"_{other.label}" for other in target.others)]
    return [
        (f"score{ending}", None if each.is_regression else f"decision{ending}")
        for each, ending in zip(target.each, endings, strict=True)
    ]
