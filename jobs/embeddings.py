"""`crossfuse embeddings`"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from crossfuse.pipeline.data.features.column_types import for_model
from crossfuse.pipeline.data.features.derived import sources_of, with_derived
from crossfuse.pipeline.data.features.encoders import UNSEEN_ROW, Encoders, IdEncoder
from crossfuse.pipeline.data.features.ids import distinct_ids, id_keys
from crossfuse.pipeline.data.features.key_index import find_sorted
from crossfuse.pipeline.data.features.lists import list_items
from crossfuse.pipeline.data.features.pretrained import ID_COLUMN, VECTOR_COLUMN
from crossfuse.pipeline.data.features.spellings import respelled
from crossfuse.pipeline.data.sources.dataset import Dataset, open_dataset
from crossfuse.pipeline.data.sources.listing import refuse_as_output
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.storage.outputs import kind_of, publish, scratch_folder
from crossfuse.pipeline.tracking.registry import open_model


@dataclass(frozen=True)
class EmbeddingsResult:
    """`unseen` of the `ids` have no table row of their own, and so have the same vector."""

    output: str
    ids: int
    unseen: int
    width: int


def embeddings(
    model: str | Path, data: str | Path, output: str | Path, *, column: str, force: bool = False
) -> EmbeddingsResult:
    """Writes each distinct `id` of a column with its `vector`, and whether it is `known`.

    A model keeps only hashes of its ids, so `data` is Parquet that has them.
    """
    dataset = open_dataset(data)
    refuse_as_output((file.path for file in dataset.files), output)
    if (kind := kind_of(str(output))) == "folder" or (kind and not force):
        raise InputError(f"{output} exists. Choose another file, or add --force to replace one.")
    with open_model(model) as predictor, scratch_folder(str(output)) as scratch:
        encoders = predictor.encoders
        field = _field_of(encoders, column)
        if not (width := predictor.spec.widths[field]):
            raise InputError(f"{model} has no embeddings: it is a linear model.")
        table, encoder = predictor.tables[encoders.table_of_field[field]], encoders.lookups[field]
        types = {ID_COLUMN: pa.large_string(), VECTOR_COLUMN: pa.list_(pa.float32(), width)}
        schema, count, unseen = pa.schema(types | {"known": pa.bool_()}), 0, 0
        with pq.ParquetWriter(made := scratch / "embeddings.parquet", schema) as writer:
            for ids in _new_ids(dataset, encoders, field):
                rows = encoder.lookup(ids)
                vectors = pa.FixedSizeListArray.from_arrays(
                    table.rows(rows)[:, :width].ravel(), width
                )
                writer.write_batch(pa.record_batch([ids, vectors, rows != UNSEEN_ROW], schema))
                count, unseen = count + len(ids), unseen + int((rows == UNSEEN_ROW).sum())
        publish(made, str(output))
    return EmbeddingsResult(str(output), count, unseen, width)


def _field_of(encoders: Encoders, column: str) -> int:
    """The place of the lookup that reads all of this column's ids."""
    forms = {made.column: made.form for made in encoders.derived}
    fields = {
        encoders.shape.named[place].source: place
        for place, encoder in enumerate(encoders.lookups)
        if isinstance(encoder, IdEncoder)
        and forms.get(encoder.column) in (None, "items", "latest", "sequence")
    }
    if column not in fields:
        hint = did_you_mean(column, fields) or f" Its ids are in: {', '.join(fields) or 'none'}."
        raise InputError(f"The model has no feature of ids called {column!r}.{hint}")
    return fields[column]


def _new_ids(dataset: Dataset, encoders: Encoders, field: int) -> Iterator[pa.Array]:
    """Each chunk's ids that no earlier chunk had, as text."""
    encoder, seen = encoders.lookups[field], np.empty(0, np.uint64)
    roles = sources_of({encoder.column: encoder.kind}, encoders.derived)
    split = [d for d in encoders.derived if (d.column, d.form) == (encoder.column, "items")]
    dataset = for_model(dataset, roles, encoders.spellings)
    (column,) = roles
    spellings = {c: spelling for c, spelling in encoders.spellings.items() if c == column}
    for file, raw in dataset.chunks([column]):
        with file.named_in_errors():
            values = with_derived(respelled(raw, spellings), split)[
                encoder.column if split else column
            ]
            values = list_items(values)[0] if encoder.kind == "ids" else values
            ids = distinct_ids(column, values)[0].drop_null()
            keys, places = np.unique(id_keys(ids), return_index=True)
            is_new = ~find_sorted(seen, keys)[1]
            seen = np.insert(seen, seen.searchsorted(keys[is_new]), keys[is_new])
            try:
                texts = ids.take(np.sort(places[is_new])).cast(pa.large_string())
            except pa.ArrowInvalid:
                raise InputError(f"column {column!r} holds an id that is not UTF-8 text.") from None
        if len(texts):
            yield texts
