"""Describes the tables that a model needs, and their memory. It needs no TorchRec."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.encoders import Encoders
from crossfuse.pipeline.data.features.kinds import Sharding
from crossfuse.pipeline.data.features.shape import row_shape
from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.serve.blocks import stored_width
from crossfuse.pipeline.serve.model_spec import linear_columns, lookup_widths

# A worker keeps each known id's key, its frequency, its share of the L2 penalty and an index.
VOCABULARY_BYTES_PER_ID = 20


@dataclass(frozen=True)
class Table:
    """An embedding table. `fields` are the places, among the lookups, of those that use it.

    Of those, `sequence_fields` get its rows one by one, and the others get them summed. A row has
    an embedding, then the linear term's columns, and padding up to `width`.
    """

    column: str
    fields: tuple[int, ...]
    rows: int
    embedding: int
    linear: int
    sequence_fields: tuple[int, ...]
    sharding: Sharding
    gpu_cache: float | None
    vocabulary_bytes: int

    @property
    def width(self) -> int:
        return stored_width(self.embedding + self.linear)

    @property
    def collection(self) -> str:
        """Its TorchRec module. One that doesn't pool takes tables of a single width."""
        return f"unpooled{self.width}" if self.sequence_fields else "bags"


@dataclass(frozen=True)
class Placement:
    """Where a rectangle of one table lives, and its memory with the optimizer's state."""

    column: str
    sharding: str
    kernel: str
    worker: int
    first_row: int
    rows: int
    first_column: int
    width: int
    host_bytes: int
    gpu_bytes: int


def fitted_rows(encoders: Encoders) -> dict[str, int]:
    return {encoder.column: encoder.table_rows for encoder in encoders.lookups}


def describe_tables(
    config: Config, rows: Mapping[str, int], widths: Sequence[int] = ()
) -> list[Table]:
    """`rows` has the number of table rows for each field that is looked up, in field order."""
    features, derived = config.input_fields()
    shape = row_shape(list(rows), [name for name in features if name not in rows], derived)
    shape = replace(shape, labels=1 + len(config.data.other_labels))
    widths = widths or lookup_widths(config.model, shape, rows.values())
    owners = [features[column].table or column for column in rows]
    return [
        Table(
            column,
            tuple(field for field, owner in enumerate(owners) if owner == column),
            rows[column],
            widths[place],
            linear_columns(config.model, shape, place),
            tuple(f for f in range(shape.bags, len(owners)) if owners[f] == column),
            features[column].sharding or config.cluster.sharding,
            features[column].gpu_cache,
            0 if features[column].encoding == "hash" else rows[column] * VOCABULARY_BYTES_PER_ID,
        )
        for place, column in enumerate(rows)
        if features[column].table is None
    ]


def floats_per_weight(optimizer: str, width: int) -> float:
    """The floats stored for each weight: itself, and its share of the optimizer's state."""
    return {"adagrad": 2, "rowwise_adagrad": 1 + 1 / width, "adam": 3}[optimizer]


def check_device_options(config: Config, use_gpu: bool) -> None:
    """Refuses the options that this kind of device can't honour."""
    for key in ("triton", "cuda_graphs"):
        if getattr(config.speed, key) and not use_gpu:
            raise InputError(f"speed.{key} needs GPU workers. Set it to false.")
    if config.speed.fused_cin and use_gpu:
        raise InputError("speed.fused_cin needs CPU workers. Set it to auto.")
    if config.train.precision == "tf32" and not use_gpu:
        raise InputError("train.precision=tf32 needs GPU workers. Set it to auto.")
    for column, feature in (config.features or {}).items():
        if feature.gpu_cache and not use_gpu:
            raise InputError(f"features.{column}.gpu_cache needs GPU workers. Set it to null.")
    if config.train.table_optimizer != "adam":
        return
    if config.has_sequences and not use_gpu:
        raise InputError("A sequence of words or ids on CPUs needs train.table_optimizer=adagrad.")
    for key, sharding in config.chosen_shardings().items():
        if use_gpu and sharding == "data_parallel":
            raise InputError(
                f"{key} can't be data_parallel with Adam on GPUs: a copied table would move rows "
                "that a sharded one leaves alone. Remove it, or use adagrad on the tables."
            )
        if not use_gpu and sharding != "data_parallel":
            raise InputError(
                f"{key} can't be {sharding} with Adam on CPUs, which has no kernel for sharded "
                "tables. Remove it, or set train.table_optimizer=adagrad."
            )
