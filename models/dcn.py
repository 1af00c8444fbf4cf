"""Deep & Cross Network (Wang, Fu, Fu and Wang 2017, arXiv:1708.05123)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from crossfuse.models.cross import CrossTower
from crossfuse.models.layers import Towers, deep_tower, stacked, stacked_width
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class DCNOptions(DeepOptions):
    type: str = "dcn"
    cross_layers: int = 3
    field_widths: Literal["equal", "paper"] = "equal"

    def can_change_fields(self) -> bool:
        return self.field_widths == "equal"

    def lookup_width(self, table_rows: int, shape: RowShape) -> int:
        return self.embedding_dim if self.field_widths == "equal" else round(6 * table_rows**0.25)

    def idle_keys(self) -> dict[str, str]:
        return {"embedding_dim": "with field_widths paper"} if self.field_widths == "paper" else {}

    def build(self, shape: RowShape) -> nn.Module:
        return DCN(shape, self)


class DCN(Towers):
    """A cross network and an MLP read the same stacked input and meet in one logistic unit."""

    used: Tensor | None

    def __init__(self, shape: RowShape, options: DCNOptions) -> None:
        super().__init__()
        # The fields arrive padded to the widest.
        widest, used = max(shape.widths, default=0), None
        if len(set(shape.widths)) > 1:
            runs = [n * widest + torch.arange(width) for n, width in enumerate(shape.widths)]
            used = torch.cat(runs)
        self.register_buffer("used", used, persistent=False)
        self.cross = CrossTower(stacked_width(shape), options.cross_layers)
        self.deep = deep_tower(stacked_width(shape), options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        if self.used is not None:
            embeddings = embeddings.flatten(1).index_select(1, self.used)
        x0 = stacked(embeddings, numbers)
        return {"cross": self.cross(x0), "deep": self.deep(x0)}
