"""A stored table, looked up in place."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
from numpy.typing import NDArray

from crossfuse.pipeline.serve.blocks import COLUMN_SCALES, ROW_SCALES, TABLE_FILES, WEIGHTS, Block


def map_tables(folder: Path, count: int) -> list["StoredTable"]:
    """Memory-maps a model's tables, so that only the rows that are looked up are ever read."""
    blocks: dict[int, dict[Block, np.ndarray]] = defaultdict(dict)
    for path in folder.glob(f"{TABLE_FILES}*.safetensors"):
        for key, values in safetensors.torch.load_file(path).items():
            block = Block.from_key(key)
            blocks[block.table][block] = values.numpy()
    return [StoredTable(blocks[table]) for table in range(count)]


class StoredTable:
    """An int8 table's value is its code times its row's scale times its column's."""

    def __init__(self, blocks: Mapping[Block, np.ndarray]) -> None:
        self.codes, self.row_scales, self.column_scales = (
            _Matrix({block: values for block, values in blocks.items() if block.state == state})
            for state in (WEIGHTS, ROW_SCALES, COLUMN_SCALES)
        )
        self.blocks = blocks
        self.is_int8 = any(values.dtype == np.int8 for values in blocks.values())
        self._only = next(iter(blocks.values())) if len(blocks) == 1 else None
        self.bytes = sum(values.nbytes for values in blocks.values())

    def is_whole(self, rows: int, width: int) -> bool:
        sizes = self.codes.size, self.row_scales.size, self.column_scales.size
        return sizes == ((rows * width, rows, width) if self.is_int8 else (rows * width, 0, 0))

    def rows(self, ids: np.ndarray) -> NDArray[np.float32]:
        if self._only is not None:
            return self._only.take(ids, 0)
        values = self.codes.rows(ids)
        if not self.is_int8:
            return values
        scales = self.row_scales.rows(ids).astype(np.float32)
        return values * scales * self.column_scales.rows(_FIRST)


_FIRST = np.zeros(1, int)


class _Matrix:
    def __init__(self, blocks: Mapping[Block, np.ndarray]) -> None:
        self.size = sum(values.size for values in blocks.values())
        bands = defaultdict(list)
        for block in sorted(blocks, key=lambda block: (block.first_column, block.first_row)):
            bands[block.first_column].append(block)
        # A band is some of the columns, for all of the rows.
        self._bands = [
            (np.array([block.first_row for block in band]), [blocks[block] for block in band])
            for band in bands.values()
        ]

    def rows(self, ids: np.ndarray) -> np.ndarray:
        found = [_gather(ids, *band) for band in self._bands]
        return found[0] if len(found) == 1 else np.concatenate(found, axis=1)


def _gather(ids: np.ndarray, first_rows: np.ndarray, blocks: list[np.ndarray]) -> np.ndarray:
    if len(blocks) == 1:
        return blocks[0].take(ids, 0)
    places = ids.argsort()
    owners, starts = np.unique(first_rows.searchsorted(ids[places], "right") - 1, return_index=True)
    found = np.empty((len(ids), blocks[0].shape[1]), blocks[0].dtype)
    for owner, own in zip(owners, np.split(places, starts[1:]), strict=False):
        found[own] = blocks[owner].take(ids[own] - first_rows[owner], 0)
    return found
