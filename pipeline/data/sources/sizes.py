"""Refuses a cell or a list that is past its limit."""

import pyarrow as pa
import pyarrow.compute as pc

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.system import limits


def check_sizes(column: str, values: pa.Array) -> None:
    # No value can be longer than all of them together, and a list's item takes a bit at least.
    if values.get_total_buffer_size() <= limits.LIST_ITEMS // 8:
        return
    if pa.types.is_dictionary(values.type):
        check_sizes(column, values.dictionary)
    elif hasattr(values, "value_lengths"):
        if (longest := pc.max(values.value_lengths()).as_py() or 0) > limits.LIST_ITEMS:
            raise InputError(
                f"column {column!r} has a list of {longest:,} items, and the limit is "
                f"{limits.LIST_ITEMS:,}. Shorten it."
            )
        check_sizes(column, values.flatten())
    elif values.get_total_buffer_size() > limits.CELL_BYTES and len(values.buffers()) > 2:
        longest = pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py() or 0
        if longest > limits.CELL_BYTES:
            raise InputError(
                f"column {column!r} has a value of {longest:,} bytes, and the limit is "
                f"{limits.CELL_BYTES:,}. Shorten it."
            )
