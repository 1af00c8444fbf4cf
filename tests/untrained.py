"""A stored model with random weights, which takes no training to make."""

import safetensors.torch
import torch
from samples import make_job

from crossfuse.models.network import Network
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, WEIGHTS, Block, stored_width
from crossfuse.pipeline.serve.blueprint import Blueprint


def untrained(config, *overrides):
    blueprint = Blueprint.read(make_job(config, *overrides).folder.blueprint)
    (folder := config.parent / "untrained").mkdir(exist_ok=True)
    for name, contents in blueprint.files().items():
        (folder / name).write_bytes(contents)
    torch.manual_seed(0)
    towers = Network(blueprint.shape, blueprint.options).state_dict()
    safetensors.torch.save_file(towers, folder / TOWERS_FILE)
    tables = {}
    for place, encoder in enumerate(blueprint.encoders.tables):
        field = blueprint.encoders.lookups.index(encoder)
        width = stored_width(blueprint.widths[field] + blueprint.linear_columns(field))
        tables[Block(WEIGHTS, place, 0, 0).key] = 0.2 * torch.randn(encoder.table_rows, width)
    safetensors.torch.save_file(tables, folder / "tables-0.safetensors")
    return folder
