"""A column as numbers."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossfuse.pipeline.errors import InputError


def as_floats(column: str, values: pa.Array) -> NDArray[np.float64]:
    """Null becomes NaN. Text is parsed, since partition values have no other type."""
    if pa.types.is_float64(values.type):
        return values.to_numpy(zero_copy_only=False)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    try:
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise InputError(f"column {column!r} must hold numbers ({error}). Correct it.") from None


def comparable(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rounds so that 0.1 is one value in float32 and float64, keeping large integers exact."""
    with np.errstate(over="ignore"):
        return np.where(np.abs(numbers) < 2**24, numbers.astype(np.float32), numbers)


def signed_log(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.sign(numbers) * np.log1p(np.abs(numbers))
