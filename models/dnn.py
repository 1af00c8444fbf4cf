"""An MLP on the stacked embeddings: the baseline of the DCN paper."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.layers import Towers, deep_tower, stacked, stacked_width
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class DNNOptions(DeepOptions):
    type: str = "dnn"
    follows_fields = True

    def build(self, shape: RowShape) -> nn.Module:
        return DNN(shape, self)


class DNN(Towers):
    def __init__(self, shape: RowShape, options: DeepOptions) -> None:
        super().__init__()
        self.deep = deep_tower(stacked_width(shape), options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        return {"deep": self.deep(stacked(embeddings, numbers))}
