"""Starts table rows from the vectors that `features.COL.pretrained` names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import UNSEEN_ROW
from crossfuse.pipeline.data.features.pretrained import Pretrained
from crossfuse.pipeline.serve.blocks import WEIGHTS, Block
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.system.heartbeat import ACTIVITY


def load_pretrained(blocks: Mapping[Block, Tensor], config: Config, spec: ModelSpec) -> None:
    """Each worker reads the files of the tables that it has a part of, and keeps its own rows."""
    fields, _ = config.input_fields()
    for table, encoder in enumerate(spec.encoders.tables):
        own = {b: v for b, v in blocks.items() if (b.state, b.table) == (WEIGHTS, table)}
        if not own or (location := fields[encoder.column].pretrained) is None:
            continue
        width = spec.widths[spec.encoders.lookups.index(encoder)]
        for ids, vectors in Pretrained(location, encoder.column).rows(width):
            rows = encoder.lookup(ids).astype(int)
            for block, values in own.items():
                places = rows - block.first_row
                is_own = (rows != UNSEEN_ROW) & (places >= 0) & (places < len(values))
                part = vectors[is_own, block.first_column :][:, : values.shape[1]]
                chosen = torch.tensor(places[is_own], device=values.device)
                values[chosen, : part.shape[1]] = torch.tensor(part, device=values.device)
            ACTIVITY.beat()
