"""What every model is told: the shape of a row, and the `model` section of the config."""

import hashlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple

from torch import nn

Norm = Literal["layer", "batch", "none"]
TABLE_RATE = 0.02
# No normalisation rescales such a model's embeddings, so the usual penalty would hold them at zero.
WITHOUT_MLP = {"table_learning_rate": 0.05, "table_l2": 0.01}


# The part of the network's input that a field arrives in. Fields come in this order.
Group = Literal["lookups", "crosses", "sequences", "numbers"]


class Field(NamedTuple):
    """`source` is its raw column, which may give several fields. A cross is its own source."""

    name: str
    group: Group
    source: str


class History(NamedTuple):
    """A sequence that the lookup `target` attends over. The result joins the lookup `field`."""

    field: int
    target: int
    length: int
    has_transformer: bool


@dataclass(frozen=True)
class RowShape:
    """How many fields of a row are pooled table lookups, and how many are scaled numbers.

    After those lookups come `crosses`, which only the linear term reads, and then `sequences` of
    tokens, of which the `histories` are first. `texts` are the places of the lookups that pool
    n-grams, and `ramps` those of the piecewise-linear numbers. `widths` has each lookup's.

    `losses` has each label's. `conditions` pairs a label with an earlier one that it must follow.
    """

    lookups: int
    numbers: int
    crosses: int = 0
    sequences: int = 0
    texts: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    labels: int = 1
    named: tuple[Field, ...] = ()
    ramps: tuple[int, ...] = ()
    histories: tuple[History, ...] = ()
    losses: tuple[str, ...] = ()
    conditions: tuple[tuple[int, int], ...] = ()

    def names(self, group: Group) -> list[str]:
        """A group's fields, in the order in which its tensor has them."""
        return [field.name for field in self.named if field.group == group]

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
        for key in fields(self):
            value = getattr(self, key.name)
            if key.type is int and value < 1:
                raise ValueError(f"{key.name} must be at least 1")
            if key.type == tuple[int, ...] and min(value, default=0) < 1:
                raise ValueError(f"{key.name} must list one or more positive sizes: [64, 64]")
            if key.name == "dropout" and not 0 <= value < 1:
                raise ValueError("dropout must be at least 0 and below 1")

    @property
    def has_linear(self) -> bool:
        return True

    @property
    def has_embeddings(self) -> bool:
        return self.lookup_width(1, RowShape(1, 0)) > 0

    def can_change_fields(self) -> bool:
        return self.follows_fields

    def lookup_width(self, table_rows: int, shape: RowShape) -> int:
        return 0

    def idle_keys(self) -> dict[str, str]:
        """The keys that the other keys' values leave without effect, each with the reason."""
        return {}

    def training_defaults(self) -> dict[str, float]:
        """This model's defaults for the keys of `train` that the user leaves out."""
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
    """`batch_norm` is the older way to set `norm`. Towers read `normalisation`, which has both.

    A config gives the catalog's models newer defaults than these, which stored models rely on.
    """

    hidden_layers: tuple[int, ...] = (256, 256, 256)
    batch_norm: bool | None = None
    dropout: float = 0.4
    norm: Norm | None = None
    linear_gain: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm is not None and self.batch_norm is not None:
            raise ValueError("norm and batch_norm say the same thing; set one of them to null")
        # A user's own towers may know only `batch_norm`, and count on its being true.
        if self.has_default_norm and not type(self).__module__.startswith(f"{__package__}."):
            object.__setattr__(self, "batch_norm", True)

    @property
    def has_default_norm(self) -> bool:
        return self.norm is None and self.batch_norm is None

    @property
    def normalisation(self) -> Norm:
        if self.batch_norm is not None:
            return "batch" if self.batch_norm else "none"
        return self.norm or "layer"

    def training_defaults(self) -> dict[str, float]:
        """Whatever its gain, the linear term learns as fast. The embeddings learn more slowly."""
        return {"table_learning_rate": TABLE_RATE / self.linear_gain}


@dataclass(frozen=True)
class SharedTowersOptions(DeepOptions):
    """Its towers are built once for all labels, and give [B, labels]."""


@dataclass(frozen=True)
class SequenceOptions(EmbeddingOptions):
    """Its towers also get each text's tokens [B, texts, L, D], and their counts [B, texts]."""

    embedding_dim: int = 64
    max_tokens: int = 256
    dropout: float = 0.5


def weights_key(field: str) -> str:
    """A field's name as a part of a parameter's, which can't hold every character."""
    return hashlib.sha256(field.encode()).hexdigest()[:16]


def effective_keys(options: ModelOptions) -> dict[str, Any]:
    """The keys that have an effect, with their values. A model is stored with these.

    It is no method, since a stored model of a user's own has the classes of its own release.
    """
    keys = {key: value for key, value in asdict(options).items() if key not in options.idle_keys()}
    if "norm" in keys and (norm := getattr(options, "normalisation", None)):
        keys["norm"] = norm
        del keys["batch_norm" if keys["batch_norm"] is None else "norm"]
    return keys
