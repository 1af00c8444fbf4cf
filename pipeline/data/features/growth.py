"""Carries fitted encoders over to new rows and a changed list of features."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crossfuse.pipeline.data.features import encoders
from crossfuse.pipeline.data.features.derived import Derived, sources_of
from crossfuse.pipeline.data.features.fitting import TrainingRows, fit_encoders
from crossfuse.pipeline.data.features.kinds import MAX_TABLE_ROWS, FeatureConfig

log = logging.getLogger(__name__)


def grow_encoders(
    earlier: encoders.Encoders,
    split: TrainingRows,
    features: Mapping[str, FeatureConfig],
    max_rows: int,
    derived: Sequence[Derived],
    spellings: Mapping[str, str] = {},
) -> encoders.Encoders:
    """Bins and scalers stay as they are, vocabularies take in new ids, and new columns are fit."""
    kept = {e.column: e for e in earlier.all if e.column in features}
    kept = {c: e for c, e in kept.items() if encoding_of(e) == _stated_encoding(features[c])}
    to_fit = {c: f for c, f in features.items() if f.field_kind != "number" or c not in kept}
    # A vector that has grown is read whole, or its length would seem wrong.
    longer = [made.sources for made in derived if made.form == "element" and made.column in to_fit]
    to_fit |= {made.column: features[made.column] for made in derived if made.sources in longer}
    for column, encoder in kept.items():
        if isinstance(encoder, encoders.HashEncoder):
            size = _grown_size(encoder, features[column].size)
            to_fit[column] = features[column].model_copy(update={"size": size})

    # Ids that are already known must keep their keys.
    spellings = {c: s for c, s in spellings.items() if c not in earlier.roles} | {
        **earlier.spellings
    }
    fitted = fit_encoders(split, to_fit, max_rows, derived, spellings)
    grown = kept | {encoder.column: encoder for encoder in fitted.all}
    for column, fresh in grown.items():
        if isinstance(old := kept.get(column), encoders.VocabularyEncoder):
            assert isinstance(fresh, encoders.VocabularyEncoder)
            grown[column] = _merged(old, fresh, features[column])
    for column, fresh in grown.items():
        if isinstance(fresh, encoders.SharedEncoder):
            grown[column] = replace(fresh, owner=grown[fresh.owner.column])  # type: ignore[arg-type]
    read = sources_of({column: f.field_kind for column, f in features.items()}, derived)
    spellings = {column: spelling for column, spelling in spellings.items() if column in read}
    return encoders.Encoders.of([grown[column] for column in features], derived, spellings)


def has_same_fields(earlier: encoders.Encoders, features: Mapping[str, FeatureConfig]) -> bool:
    stated = [(column, _stated_encoding(feature)) for column, feature in features.items()]
    lookups_first = sorted(stated, key=lambda field: field[1] in ("log", "standard"))
    return [(encoder.column, encoding_of(encoder)) for encoder in earlier.all] == lookups_first


def encoding_of(encoder: encoders.Encoder) -> str:
    """The encoding's name. A warm start keeps a column's weights only if this is unchanged."""
    if isinstance(encoder, encoders.ScaledEncoder):
        return "log" if encoder.log else "standard"
    if isinstance(encoder, encoders.SharedEncoder):
        return f"table of {encoder.owner.column}"
    return {
        encoders.VocabularyEncoder: "vocabulary",
        encoders.HashEncoder: "hash",
        encoders.BinsEncoder: "bins",
        encoders.PiecewiseEncoder: "piecewise",
    }[type(encoder)]


def earlier_rows(
    old: encoders.TableEncoder, new: encoders.TableEncoder, start: int, stop: int
) -> NDArray[np.int64]:
    """For each of these rows of a grown table, the row that its ids looked up before."""
    rows = np.arange(start, stop)
    ids = rows[max(encoders.RESERVED_ROWS - start, 0) :]
    if isinstance(old, encoders.VocabularyEncoder) and isinstance(new, encoders.VocabularyEncoder):
        ids[:] = old.rows_of(new.keys[ids - encoders.RESERVED_ROWS])
    elif isinstance(old, encoders.HashEncoder):
        ids[:] = old.rows_of((ids - encoders.RESERVED_ROWS).astype(np.uint64))
    return rows


def _stated_encoding(feature: FeatureConfig) -> str:
    if feature.table is not None:
        return f"table of {feature.table}"
    return "vocabulary" if feature.encoding == "exact" else feature.encoding


def _grown_size(old: encoders.HashEncoder, wanted: int) -> int:
    """The size nearest to `wanted` at which each new row's ids all come from one old row."""
    buckets = old.size - encoders.RESERVED_ROWS
    size = encoders.RESERVED_ROWS + buckets * max((wanted - encoders.RESERVED_ROWS) // buckets, 1)
    if abs(size - wanted) > wanted / 100:
        log.warning(
            f"The hashed table of {old.column!r} has {size:,} rows, not {wanted:,}, until the next "
            "full retrain. A warm start can only multiply its size by a whole number."
        )
    return size


def _merged(
    old: encoders.VocabularyEncoder, fresh: encoders.VocabularyEncoder, feature: FeatureConfig
) -> encoders.VocabularyEncoder:
    new = np.flatnonzero(old.rows_of(fresh.keys) == encoders.UNSEEN_ROW)
    most = MAX_TABLE_ROWS if feature.encoding == "exact" else feature.size
    room = max(most - old.table_rows, 0)
    if len(new) > room:
        log.warning(
            f"The table of {old.column!r} is full, so {len(new) - room:,} new ids share the unseen "
            f"row. Raise features.{old.column}.size to give them their own."
        )
    top = new[np.argsort(-fresh.frequencies[encoders.RESERVED_ROWS + new], kind="stable")[:room]]
    keys = np.union1d(old.keys, fresh.keys[top])
    now, before = fresh.rows_of(keys), old.rows_of(keys)
    of_ids = np.where(now != encoders.UNSEEN_ROW, fresh.frequencies[now], old.frequencies[before])
    frequencies = np.concatenate([fresh.frequencies[: encoders.RESERVED_ROWS], of_ids])
    return replace(fresh, keys=keys, frequencies=frequencies)
