"""DRIM (Ni, Ma, Sun and Bian 2020, doi:10.19678/j.issn.1000-3428.0053928)."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.cin import CIN
from crossfuse.models.layers import NumberVectors, joined
from crossfuse.models.options import ModelOptions, RowShape, require_widths
from crossfuse.models.residual import CELLS, UnitForm, residual_stack


@dataclass(frozen=True)
class DRIMOptions(ModelOptions):
    type: str = "drim"
    cin_layers: tuple[int, ...] = (64, 64, 64)
    residual_unit: UnitForm = "bottleneck"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_widths("cin_layers", self.cin_layers)
        if self.residual_unit != "plain" and any(width % CELLS for width in self.hidden_layers):
            raise ValueError(
                f"hidden_layers must be multiples of {CELLS} with the {self.residual_unit} "
                "residual_unit, which sees them as channels of a grid"
            )

    def build(self, shape: RowShape) -> nn.Module:
        return DRIM(shape, self)


class DRIM(nn.Module):
    """A CIN and a stack of residual units read the same fields and meet in one linear layer."""

    def __init__(self, shape: RowShape, options: DRIMOptions) -> None:
        super().__init__()
        fields = shape.lookups + shape.numbers
        self.number_vectors = NumberVectors(shape.numbers, options.embedding_dim)
        self.explicit = CIN(fields, options.cin_layers)
        self.implicit = residual_stack(
            fields * options.embedding_dim,
            options.residual_unit,
            options.hidden_layers,
            options.batch_norm,
            options.dropout,
        )
        self.implicit_output = nn.Linear(options.hidden_layers[-1], 1)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        x0 = joined(embeddings, self.number_vectors(numbers))
        return self.explicit(x0) + self.implicit_output(self.implicit(x0.flatten(1))).squeeze(1)
