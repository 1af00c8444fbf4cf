"""A model's tables in an ONNX graph. Large ones are read from the model's own files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.pipeline.serve.array_files import header_of
from crossfuse.pipeline.serve.blocks import COLUMN_SCALES, ROW_SCALES, TABLE_FILES, WEIGHTS, Block
from crossfuse.pipeline.serve.table import StoredTable
from crossfuse.pipeline.storage.mapped_files import mapped


class GraphTable(nn.Module):
    """`is_inline` joins its blocks, for one lookup. Otherwise each stays as it is stored."""

    def __init__(self, table: StoredTable, rows: int, is_inline: bool) -> None:
        super().__init__()
        self.is_int8 = table.is_int8
        matrices = {WEIGHTS: table.codes}
        matrices |= {ROW_SCALES: table.row_scales} if table.is_int8 else {}
        self.matrices = nn.ModuleDict()
        for state, matrix in matrices.items():
            blocks = {
                block: values for block, values in table.blocks.items() if block.state == state
            }
            whole = {Block(state, 0, 0, 0): matrix.rows(np.arange(rows))} if is_inline else blocks
            self.matrices[state] = _Blocks(whole)
        if table.is_int8:
            scales = table.column_scales.rows(np.zeros(1, int))
            self.register_buffer(COLUMN_SCALES, torch.from_numpy(scales))

    def forward(self, ids: Tensor) -> Tensor:
        values: Tensor = self.matrices[WEIGHTS](ids)
        if not self.is_int8:
            return values
        return values * self.matrices[ROW_SCALES](ids) * self.get_buffer(COLUMN_SCALES)[0]


class _Blocks(nn.Module):
    def __init__(self, blocks: dict[Block, np.ndarray]) -> None:
        super().__init__()
        self._order = sorted(blocks, key=lambda block: (block.first_column, block.first_row))
        for block in self._order:
            self.register_buffer(_name(block), torch.from_numpy(blocks[block]))

    def forward(self, ids: Tensor) -> Tensor:
        bands: dict[int, Tensor] = {}
        for block in self._order:
            stored = self.get_buffer(_name(block))
            places = (ids - block.first_row).clamp(0, len(stored) - 1) if self._order[1:] else ids
            found = F.embedding(places, stored).float()
            if block.first_row:
                is_here = (ids >= block.first_row)[..., None]
                found = torch.where(is_here, found, bands[block.first_column])
            bands[block.first_column] = found
        return torch.cat([*bands.values()], -1) if len(bands) > 1 else bands[0]


def point_at_files(model: Any, root: Path, folder: Path) -> None:
    """Makes the graph's blocks external data: their bytes in `folder`'s files, from `root`."""
    from onnxscript import ir

    initializers = {name.rpartition(".")[2]: v for name, v in model.graph.initializers.items()}
    for path in folder.glob(f"{TABLE_FILES}*.safetensors"):
        for key, entry in header_of(mapped(path)).items():
            if value := initializers.get(_name(Block.from_key(key))):
                value.const_value = ir.ExternalTensor(
                    path.relative_to(root).as_posix(),
                    entry["start"],
                    entry["stop"] - entry["start"],
                    value.const_value.dtype,
                    shape=ir.Shape(entry["shape"]),
                    name=value.name,
                    base_dir=root,
                )


def _name(block: Block) -> str:
    return block.key.replace(".", "_")
