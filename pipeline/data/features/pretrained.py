"""Reads `features.COL.pretrained`: Parquet with a column of ids, and one of their vectors."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.data.features.lists import as_vectors
from crossfuse.pipeline.data.features.roles import check_columns
from crossfuse.pipeline.data.sources.dataset import open_dataset
from crossfuse.pipeline.data.sources.schema import family
from crossfuse.pipeline.errors import InputError

ID_COLUMN, VECTOR_COLUMN = "id", "vector"


class Pretrained:
    def __init__(self, location: str, feature: str) -> None:
        self._dataset = dataset = open_dataset(location)
        types = {field.name: family(field.type) for field in dataset.files[0].schema}
        vectors = [name for name in types if types[name] == "list of float"]
        others = [name for name in types if not types[name].startswith("list")]
        ids = [name for name in (ID_COLUMN, feature) if name in others][:1] or others
        vectors = [VECTOR_COLUMN] if VECTOR_COLUMN in vectors else vectors
        if len(ids) != 1 or len(vectors) != 1:
            raise InputError(
                f"features.{feature}.pretrained: {location} needs a column {ID_COLUMN!r}, and a "
                f"column {VECTOR_COLUMN!r} of float lists. Its columns are {', '.join(types)}."
            )
        self._id, self._vector = ids[0], vectors[0]
        check_columns(dataset, {self._id: "id", self._vector: "vector"})

    def ids(self) -> Iterator[pa.Array]:
        return (raw[self._id].drop_null() for _, raw in self._dataset.chunks([self._id]))

    def rows(self, width: int) -> Iterator[tuple[pa.Array, NDArray[np.float32]]]:
        """Some ids at a time, with their vectors as [ids, width]."""
        for file, raw in self._dataset.chunks([self._id, self._vector]):
            with file.named_in_errors():
                try:
                    vectors = as_vectors(self._vector, raw[self._vector], width).T
                except InputError as error:
                    raise InputError(f"{error} Set model.embedding_dim to its length.") from None
                if raw[self._id].null_count or not (np.abs(vectors) < 1e30).all():
                    raise InputError("an id is null, or its vector is empty or not finite.")
            yield raw[self._id], vectors.astype(np.float32)
