"""Gives a new learner an earlier model's weights and optimizer state, under any plan."""

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from crossfuse.models.field_axes import FieldAxes, FieldChange, empty_network
from crossfuse.pipeline.data.features.encoders import RESERVED_ROWS, UNSEEN_ROW, Encoder, Encoders
from crossfuse.pipeline.data.features.growth import earlier_rows, encoding_of
from crossfuse.pipeline.serve.blocks import TOWERS_FILE, WEIGHTS, Block
from crossfuse.pipeline.serve.model_spec import ModelSpec
from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.train.averaging import TRAINED
from crossfuse.pipeline.train.checkpoint.files import OPTIMIZER_FILE, Manifest
from crossfuse.pipeline.train.checkpoint.warm_start import WarmStart
from crossfuse.pipeline.train.learner import Learner

COPY_ROWS = 1 << 18


def load_warm_start(learner: Learner, start: WarmStart, spec: Folder) -> None:
    """Loads the earlier model. Weights that it has no counterpart for keep their initial values."""
    old, new = start.read_spec(), ModelSpec.read(spec)
    with start.reading():
        manifest = start.checkpoint.manifest()
        _fill_tables(learner.tables.blocks(), start, manifest, old.encoders, new)
        learner.tables.rewritten()
        _fill_towers(learner, start, manifest, old, new)


def _earlier_places(old: Sequence[Encoder], new: Sequence[Encoder]) -> list[int | None]:
    places = {(encoder.column, encoding_of(encoder)): place for place, encoder in enumerate(old)}
    return [places.get((encoder.column, encoding_of(encoder))) for encoder in new]


def _fill_tables(
    blocks: Mapping[Block, Tensor],
    start: WarmStart,
    manifest: Manifest,
    old: Encoders,
    spec: ModelSpec,
) -> None:
    new = spec.encoders
    tables, copies = _earlier_places(old.tables, new.tables), []
    for block, values in blocks.items():
        table = tables[block.table]
        if table is None and block.state == WEIGHTS:
            # A new column's linear weights, which follow its embedding, must change no score yet.
            width = spec.widths[new.lookups.index(new.tables[block.table])]
            values[:, max(width - block.first_column, 0) :] = 0
        elif table is not None and (block.state == WEIGHTS or start.table_steps):
            span = block.first_row, block.first_row + len(values)
            sources = earlier_rows(old.tables[table], new.tables[block.table], *span)
            if block.state != WEIGHTS:
                # A new id takes the unseen row's weights but not its state, which would slow it.
                ids = sources[max(RESERVED_ROWS - block.first_row, 0) :]
                ids[ids == UNSEEN_ROW] = -1
            copies.append(_BlockCopy(block._replace(table=table), values, sources))
    for file in manifest.files:
        wanted = [
            (copy, key)
            for key, shape in file.shapes.items()
            for copy in copies
            if copy.needs(Block.from_key(key), shape)
        ]
        saved = safetensors.torch.load(start.checkpoint.read(file)) if wanted else {}
        for copy, key in wanted:
            copy.take(Block.from_key(key), saved[key])


class _BlockCopy:
    """Fills one live block from the earlier table. `sources` has the old row for each new row."""

    def __init__(self, block: Block, values: Tensor, sources: np.ndarray) -> None:
        self._block, self._values = block, values
        self._rows = np.argsort(sources, kind="stable").astype(np.int32)
        self._sources = sources[self._rows].astype(np.int32)

    def needs(self, saved: Block, shape: Sequence[int]) -> bool:
        return saved[:2] == self._block[:2] and all(self._overlap(saved, shape))

    def take(self, saved: Block, values: Tensor) -> None:
        rows, columns = self._overlap(saved, values.shape)
        source = values[:, columns.start - saved.first_column :][:, : len(columns)]
        target = self._values[:, columns.start - self._block.first_column :][:, : len(columns)]
        for first in rows[::COPY_ROWS]:
            part = slice(first, min(first + COPY_ROWS, rows.stop))
            taken = source[torch.from_numpy(self._sources[part] - saved.first_row)]
            target[torch.from_numpy(self._rows[part]).to(target.device)] = taken.to(target.device)

    def _overlap(self, saved: Block, shape: Sequence[int]) -> tuple[range, range]:
        """The entries of the sorted sources, and the table's columns, that a saved block holds."""
        edges = np.array([saved.first_row, saved.first_row + shape[0]], np.int32)
        left, right = self._block.first_column, self._block.first_column + self._values.shape[1]
        columns = range(max(left, saved.first_column), min(right, saved.first_column + shape[1]))
        return range(*self._sources.searchsorted(edges)), columns


def _fill_towers(
    learner: Learner, start: WarmStart, manifest: Manifest, old: ModelSpec, new: ModelSpec
) -> None:
    change = FieldChange(
        old.shape,
        _earlier_places(*(each.encoders.lookups[: each.shape.lookups] for each in (old, new))),
        _earlier_places(old.encoders.scaled, new.encoders.scaled),
    )
    axes = FieldAxes(new.options, change)
    saved = start.checkpoint.read_tensors(manifest, TOWERS_FILE)
    fresh = {name: values.cpu() for name, values in learner.network.state_dict().items()}
    weights = {
        name: axes.carry(name, saved[name], values, mute_numbers=True) if name in saved else values
        for name, values in fresh.items()
    }
    state = learner.dense.optimizer_state()
    if start.has_tower_state:
        old_names = list(empty_network(old.shape, old.options).trainable())
        places = {name: place for place, name in enumerate(learner.network.trainable())}
        for key, values in start.checkpoint.read_tensors(manifest, OPTIMIZER_FILE).items():
            place, kind = key.split(".")
            if (name := old_names[int(place)]) in places and kind != TRAINED:
                if kind != "step":
                    # Without earlier squared gradients, a new weight's first steps would be huge.
                    usual = 0.0 if kind == "exp_avg" else values.mean().item()
                    values = axes.carry(name, values, torch.full_like(fresh[name], usual))
                state[f"{places[name]}.{kind}"] = values
    learner.load_tower_state(weights, state)
