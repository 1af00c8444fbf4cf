"""What the nightly checks compare from day to day, for each kind of feature."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.data.features.derived import TEXT_ROWS
from crossfuse.pipeline.data.features.ids import distinct_ids, id_keys
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.data.features.lists import as_vectors, list_items, split_lists
from crossfuse.pipeline.data.features.numbers import as_floats
from crossfuse.pipeline.data.features.text import Texts
from crossfuse.pipeline.data.features.times import as_timestamps

WATCHED_WORDS = 32


def watched_values(column: str, values: pa.Array, feature: FeatureConfig) -> tuple[np.ndarray, int]:
    """The numbers or id keys that aren't null, and how many rows have none."""
    kind = "ids" if feature.kind == "sequence" else feature.kind
    if kind == "time":
        # Only its nulls are watched. Times are new each day, and a sample's hours are not even.
        values = pc.multiply(pc.hour(as_timestamps(column, values)), 0)
    elif feature.separator:
        values = split_lists(column, values, feature.separator)
    elif kind == "vector" and feature.length:
        values = pa.array(np.linalg.norm(as_vectors(column, values, feature.length), axis=0))
    if feature.field_kind == "number":
        numbers = as_floats(column, values)
        return numbers[~np.isnan(numbers)], int(np.isnan(numbers).sum())
    if kind == "text":
        # Most texts are new each day, so their first words are what is compared.
        pieces = (values[start : start + TEXT_ROWS] for start in range(0, len(values), TEXT_ROWS))
        values = pa.concat_arrays([Texts(column, piece).tokens(WATCHED_WORDS) for piece in pieces])
        kind = "ids"
    items, lengths = list_items(values) if kind == "ids" else (values, None)
    ids, places = distinct_ids(column, items)
    is_valid = ids.is_valid().to_numpy(zero_copy_only=False)[places]
    absent = ~is_valid if lengths is None else lengths == 0
    return id_keys(ids)[places][is_valid], int(absent.sum())
