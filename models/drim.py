"""DRIM (Ni, Ma, Sun and Bian 2020, doi:10.19678/j.issn.1000-3428.0053928)."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from crossfuse.models.cin import CIN
from crossfuse.models.layers import Fields, Towers, output_unit
from crossfuse.models.options import WITHOUT_MLP, DeepOptions, RowShape
from crossfuse.models.residual import CELLS, UnitForm, residual_stack


@dataclass(frozen=True)
class DRIMOptions(DeepOptions):
    type: str = "drim"
    cin_layers: tuple[int, ...] = (64, 64, 64)
    residual_unit: UnitForm = "bottleneck"
    towers: Literal["both", "explicit", "implicit"] = "both"
    follows_fields = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.residual_unit != "plain" and any(width % CELLS for width in self.hidden_layers):
            raise ValueError(
                f"hidden_layers must be multiples of {CELLS} with the {self.residual_unit} "
                "residual_unit, which sees them as channels of a grid"
            )

    def idle_keys(self) -> dict[str, str]:
        implicit = ["hidden_layers", "residual_unit", "norm", "batch_norm", "dropout"]
        implicit += ["linear_gain"]
        keys = {"explicit": implicit, "implicit": ["cin_layers"]}.get(self.towers, [])
        return dict.fromkeys(keys, f"with towers {self.towers}")

    def training_defaults(self) -> dict[str, float]:
        return WITHOUT_MLP if self.towers == "explicit" else super().training_defaults()

    def build(self, shape: RowShape) -> nn.Module:
        return DRIM(shape, self)


class DRIM(Towers):
    """A CIN and a stack of residual units read the same fields and meet in one linear layer."""

    def __init__(self, shape: RowShape, options: DRIMOptions) -> None:
        super().__init__()
        self.fields = Fields(shape, options.embedding_dim)
        self.towers = nn.ModuleDict()
        if options.towers != "implicit":
            self.towers["explicit"] = CIN(shape.fields, options.cin_layers)
        if options.towers != "explicit":
            inputs, norm = shape.fields * options.embedding_dim, options.normalisation
            form, widths = options.residual_unit, options.hidden_layers
            units = residual_stack(inputs, form, widths, norm, options.dropout)
            output = output_unit(options.hidden_layers[-1])
            self.towers["implicit"] = nn.Sequential(nn.Flatten(), units, output)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x0 = self.fields(embeddings, numbers)
        return {name: tower(x0) for name, tower in self.towers.items()}
