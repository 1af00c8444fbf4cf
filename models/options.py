"""What every model is told: the shape of a row, and the `model` section of the config."""

from dataclasses import dataclass, fields
from typing import ClassVar

from torch import nn

# No batch norm rescales such a model's embeddings, so the usual penalty would hold them at zero.
WITHOUT_MLP = {"table_learning_rate": 0.05, "table_l2": 0.01}


@dataclass(frozen=True)
class RowShape:
    """How many fields of a row are pooled table lookups, and how many are scaled numbers.

    After those lookups come `crosses`, which only the linear term reads, and then `sequences` of
    tokens. `texts` are the places of the lookups that pool n-grams. `widths` has each lookup's.
    """

    lookups: int
    numbers: int
    crosses: int = 0
    sequences: int = 0
    texts: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    labels: int = 1

    @property
    def fields(self) -> int:
        return self.lookups + self.numbers

    @property
    def bags(self) -> int:
        return self.lookups + self.crosses


@dataclass(frozen=True)
class ModelOptions:
    """A model's subclass adds its keys as fields, and builds its towers."""

    # Read by pydantic when a config is checked, so that this package need not import it.
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}
    # Whether `FieldAxes` can carry its weights over to other fields, for a warm start.
    follows_fields: ClassVar[bool] = False

    type: str

    def __post_init__(self) -> None:
        """Every whole number is a size or a count, and every `..._layers` a list of widths."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and value < 1:
                raise ValueError(f"{field.name} must be at least 1")
            if field.type == tuple[int, ...] and min(value, default=0) < 1:
                raise ValueError(
                    f"{field.name} must list one or more positive sizes, such as [64, 64]"
                )
            if field.name == "dropout" and not 0 <= value < 1:
                raise ValueError("dropout must be at least 0 and below 1")

    @property
    def has_linear(self) -> bool:
        return True

    def can_change_fields(self) -> bool:
        return self.follows_fields

    def lookup_width(self, table_rows: int, shape: RowShape) -> int:
        return 0

    def idle_keys(self) -> dict[str, str]:
        """The keys that the other keys' values leave without effect, each with the reason."""
        return {}

    def training_defaults(self) -> dict[str, float]:
        """For the keys of `train` that the user leaves out."""
        return {}

    def build(self, shape: RowShape) -> nn.Module:
        """The towers: a module from embeddings [B, m, D] and numbers [B, n, 2] to logits [B]."""
        raise NotImplementedError


@dataclass(frozen=True)
class EmbeddingOptions(ModelOptions):
    embedding_dim: int = 16
    linear: bool = True

    @property
    def has_linear(self) -> bool:
        return self.linear

    def lookup_width(self, table_rows: int, shape: RowShape) -> int:
        return self.embedding_dim


@dataclass(frozen=True)
class DeepOptions(EmbeddingOptions):
    hidden_layers: tuple[int, ...] = (256, 256, 256)
    batch_norm: bool = True
    dropout: float = 0.4


@dataclass(frozen=True)
class SequenceOptions(EmbeddingOptions):
    """Its towers also get each text's tokens [B, texts, L, D], and their counts [B, texts]."""

    embedding_dim: int = 64
    max_tokens: int = 256
    dropout: float = 0.5
