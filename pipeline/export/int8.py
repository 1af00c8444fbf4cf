"""Writes a model's tables with one byte a value."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from crossfuse.pipeline.serve.blocks import COLUMN_SCALES, ROW_SCALES, TABLE_FILES, WEIGHTS, Block
from crossfuse.pipeline.serve.predictor import Predictor
from crossfuse.pipeline.serve.table import StoredTable

BLOCK_VALUES, TOP_CODE = 1 << 24, 127


def write_int8_tables(predictor: Predictor, folder: Path) -> None:
    """Columns have scales as well as rows: a linear weight is far larger than its embedding."""
    for place, table in enumerate(predictor.tables):
        rows = predictor.encoders.tables[place].table_rows
        peaks = np.max([np.abs(values).max(0) for _, values in _blocks(table, rows)], axis=0)
        columns = np.where(peaks > 0, peaks / TOP_CODE, 1).astype(np.float32)[None]
        for first, values in _blocks(table, rows):
            relative = values / columns
            scales = np.abs(relative).max(1, keepdims=True) / TOP_CODE
            scales = scales.clip(min=np.finfo(np.float16).tiny).astype(np.float16)
            codes = np.rint(relative / scales).clip(-TOP_CODE, TOP_CODE).astype(np.int8)
            states = {WEIGHTS: codes, ROW_SCALES: scales}
            states |= {} if first else {COLUMN_SCALES: columns}
            arrays = {Block(state, place, first, 0).key: each for state, each in states.items()}
            name = f"{TABLE_FILES}int8-{place:05}-{first:010}.safetensors"
            (folder / name).write_bytes(safetensors.numpy.save(arrays))


def _blocks(table: StoredTable, rows: int) -> Iterator[tuple[int, np.ndarray]]:
    step = max(BLOCK_VALUES * rows // table.codes.size, 1)
    for first in range(0, rows, step):
        yield first, table.rows(np.arange(first, min(first + step, rows)))
