"""A stored model with random weights, which takes no training to make."""

import safetensors.torch
import torch
from samples import make_setup

from crossfuse.models.network import Network
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, WEIGHTS, Block, stored_width
from crossfuse.pipeline.serve.model_spec import ModelSpec


def untrained(config, *overrides):
    spec = ModelSpec.read(make_setup(config, *overrides).folder.spec)
    (folder := config.parent / "untrained").mkdir(exist_ok=True)
    for name, contents in spec.files().items():
        (folder / name).write_bytes(contents)
    torch.manual_seed(0)
    towers = Network(spec.shape, spec.options).state_dict()
    safetensors.torch.save_file(towers, folder / TOWERS_FILE)
    tables = {}
    for place, encoder in enumerate(spec.encoders.tables):
        field = spec.encoders.lookups.index(encoder)
        width = stored_width(spec.widths[field] + spec.linear_columns(field))
        tables[Block(WEIGHTS, place, 0, 0).key] = 0.2 * torch.randn(encoder.table_rows, width)
    safetensors.torch.save_file(tables, folder / "tables-0.safetensors")
    return folder
