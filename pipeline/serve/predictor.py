"""Scores raw rows with a stored model, on the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError

from crossfuse.models import inputs
from crossfuse.models.catalog import own_package
from crossfuse.models.frozen import freeze
from crossfuse.models.network import Network
from crossfuse.pipeline.data.features.derived import Columns, small_chunks
from crossfuse.pipeline.data.features.target import Target
from crossfuse.pipeline.data.loader.batch import with_null_flags
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.metrics.mergeable import sigmoid
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, stored_width
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.serve.table import map_tables
from crossfuse.pipeline.serve.unseen import UnseenIds
from crossfuse.pipeline.storage.locations import Folder

BATCH_ROWS = 4096


class Predictor:
    def __init__(self, path: Path) -> None:
        try:
            code = next(path.absolute().parent.parent.glob("code/crossfuse_*"), None)
            spec = ModelSpec.read(Folder(str(path.absolute())), code)
            towers = safetensors.torch.load_file(path / TOWERS_FILE)
            self.tables = map_tables(path, len(spec.encoders.tables))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"{path} is not a whole model ({error}). Copy it again.") from None
        self.path, self.spec = path, spec
        self.encoders, self.target = spec.encoders, spec.target
        with torch.random.fork_rng(devices=[]):
            self.network = Network(spec.shape, spec.options).eval()
        self.network.load_state_dict(towers)
        self.stored_shapes = {name: weights.shape for name, weights in towers.items()}
        # A user's own towers may reach into the layers that this replaces.
        if not own_package(spec.options.type):
            freeze(self.network)

        widths = [stored_width(w + spec.linear_columns(n)) for n, w in enumerate(spec.widths)]
        spans = [inputs.ColumnSpan(field, 0, widths[field]) for field in range(spec.shape.bags)]
        self.build_inputs = inputs.InputBuilder(
            spec.widths[: len(spans)], self.network.linear_columns, spans, torch.device("cpu")
        )
        for encoder, stored in zip(self.encoders.tables, self.tables, strict=True):
            width = widths[self.encoders.lookups.index(encoder)]
            if not stored.is_whole(encoder.table_rows, width):
                raise InputError(
                    f"{path} lacks rows of the table for {encoder.column!r}. Copy it again, "
                    "with every tables-*.safetensors file."
                )

    def outputs(
        self, raw: Columns, unseen: UnseenIds | None = None, context: Mapping[str, pa.Array] = {}
    ) -> NDArray[np.float32]:
        """[rows, labels]: logits, or numeric predictions. It adds to the counts of `unseen`.

        The columns of `context` have one row, which every row shares.
        """
        own = pa.record_batch({c: raw[c] for c in self.encoders.roles if c not in context})
        outputs = [np.empty((0, len(self.target.each)), np.float32)]
        for chunk in filter(len, small_chunks(own, self.encoders.derived)):
            columns = dict(zip(chunk.column_names, chunk.columns, strict=True))
            encoded = self.encoders.encode_columns({**columns, **context})
            if unseen is not None:
                unseen.count(encoded)
            outputs.append(self.outputs_of(encoded))
        return np.concatenate(outputs)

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

    def look_up(self, encoded: Sequence[pa.Array]) -> inputs.Inputs:
        """A column of one row is looked up once, for all the rows."""
        shape, count = self.network.shape, max(map(len, encoded))
        lengths = np.ones((len(self.encoders.lookups), count), np.int32)
        bags, tokens = list[np.ndarray](), list[np.ndarray]()
        for field, table in enumerate(self.encoders.table_of_field):
            ids = column = encoded[field]
            if isinstance(column, pa.LargeListArray):
                ids, lengths[field] = column.flatten(), np.diff(column.offsets.to_numpy())
            rows = self.tables[table].rows(ids.to_numpy())
            if field >= shape.bags:
                rows = rows[:, : self.spec.widths[field]]
            elif len(rows) > len(column):
                own = torch.from_numpy(lengths[field, : len(column)])
                rows = inputs.summed_rows(torch.from_numpy(rows), own).numpy()
            rows = np.tile(rows, (count, 1)) if len(column) < count else rows
            (bags if field < shape.bags else tokens).append(rows)
        numbers = np.empty((len(encoded) - len(lengths), count), np.float32)
        for place, column in enumerate(encoded[len(lengths) :]):
            numbers[place] = column.to_numpy()
        pooled, padded = torch.from_numpy(np.concatenate(bags, 1)) if bags else None, None
        sizes, flagged = torch.from_numpy(lengths), torch.from_numpy(with_null_flags(numbers.T))
        if tokens:
            values, counts = torch.from_numpy(np.concatenate(tokens)), sizes[shape.bags :]
            padded = inputs.padded_tokens(values, counts, int(counts.max()))
        return self.build_inputs(pooled, sizes.T, flagged, padded)

    @torch.inference_mode()
    def outputs_of(self, encoded: Sequence[pa.Array]) -> NDArray[np.float32]:
        outputs = np.empty((max(map(len, encoded)), len(self.target.each)), np.float32)
        for start in range(0, len(outputs), BATCH_ROWS):
            rows = self.look_up([c.slice(start, BATCH_ROWS) if len(c) > 1 else c for c in encoded])
            outputs[start : start + BATCH_ROWS] = self.network.predict(rows).numpy()
        return outputs


def answer_names(target: Target) -> list[tuple[str, str | None]]:
    """For each label, the names of its score column and, if it has classes, its decision's."""
    endings = ["", *(f"_{other.label}" for other in target.others)]
    return [
        (f"score{ending}", None if each.is_regression else f"decision{ending}")
        for each, ending in zip(target.each, endings, strict=True)
    ]
