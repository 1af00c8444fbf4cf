"""Wide & Deep (Cheng and others 2016, arXiv:1606.07792)."""

from dataclasses import dataclass

from torch import nn

from crossfuse.models.dnn import DNN
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class WideDeepOptions(DeepOptions):
    """The wide part is the network's linear term, with a weight for each value of each cross."""

    type: str = "wide_deep"
    crosses: tuple[tuple[str, ...], ...] = ()
    follows_fields = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.linear:
            raise ValueError("wide_deep's wide part is the linear term. Without it, use dnn")
        if any(len(set(cross)) < max(len(cross), 2) for cross in self.crosses):
            raise ValueError("each of crosses must list two or more columns: [[site, hour]]")
        if len(set(map(frozenset, self.crosses))) < len(self.crosses):
            raise ValueError("crosses lists the same columns twice")

    def build(self, shape: RowShape) -> nn.Module:
        return DNN(shape, self)
