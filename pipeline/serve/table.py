"""A stored table, looked up in place."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from crossfuse.pipeline.serve.blocks import TABLE_FILES, Block


def map_blocks(folder: Path) -> dict[Block, Tensor]:
    """Memory-mapped, so only the rows that are looked up are ever read."""
    return {
        Block.from_key(key): values
        for path in folder.glob(f"{TABLE_FILES}*.safetensors")
        for key, values in safetensors.torch.load_file(path).items()
    }


class StoredTable:
    def __init__(self, blocks: Mapping[Block, Tensor]) -> None:
        self.values = sum(values.numel() for values in blocks.values())
        bands = defaultdict(list)
        for block in sorted(blocks, key=lambda block: (block.first_column, block.first_row)):
            bands[block.first_column].append(block)
        # A band is some of the columns, for all of the rows.
        self._bands = [
            (torch.tensor([block.first_row for block in band]), [blocks[block] for block in band])
            for band in bands.values()
        ]

    def rows(self, ids: Tensor) -> Tensor:
        return torch.cat([_gather(ids.long(), *band) for band in self._bands], dim=1)


def _gather(ids: Tensor, first_rows: Tensor, blocks: list[Tensor]) -> Tensor:
    if len(blocks) == 1:
        return blocks[0].index_select(0, ids)
    ascending, places = ids.sort()
    by_block = ascending.tensor_split(torch.searchsorted(ascending, first_rows[1:]))
    found = [
        block.index_select(0, wanted - first_row)
        for block, first_row, wanted in zip(blocks, first_rows.tolist(), by_block, strict=True)
        if len(wanted)
    ]
    return (
        blocks[0].new_empty(len(ids), blocks[0].shape[1]).index_copy_(0, places, torch.cat(found))
    )
