"""What every model is told: the shape of a row, and the `model` section of the config."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn


@dataclass(frozen=True)
class RowShape:
    """How many fields of a row are table lookups, and how many are scaled numbers."""

    lookups: int
    numbers: int


@dataclass(frozen=True)
class ModelOptions:
    """The options that all models share. A model's subclass adds its own and builds its towers."""

    # Read by pydantic when a config is checked, so that this package need not import it.
    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}

    type: str
    embedding_dim: int = 16
    linear: bool = True
    hidden_layers: tuple[int, ...] = (256, 256, 256)
    batch_norm: bool = True
    dropout: float = 0.4

    def __post_init__(self) -> None:
        if self.embedding_dim < 1:
            raise ValueError("embedding_dim must be at least 1")
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout must be at least 0 and below 1")
        require_widths("hidden_layers", self.hidden_layers)

    def build(self, shape: RowShape) -> nn.Module:
        """The towers: a module from embeddings [B, m, D] and numbers [B, n, 2] to logits [B]."""
        raise NotImplementedError


def require_widths(name: str, widths: tuple[int, ...]) -> None:
    if not widths or min(widths) < 1:
        raise ValueError(f"{name} must list one or more positive widths, such as [64, 64]")
