"""xDeepFM (Lian, Zhou, Zhang, Chen, Xie and Sun 2018, arXiv:1803.05170)."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.cin import CIN
from crossfuse.models.layers import Fields, Towers, deep_tower
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class XDeepFMOptions(DeepOptions):
    type: str = "xdeepfm"
    cin_layers: tuple[int, ...] = (64, 64, 64)
    follows_fields = True

    def build(self, shape: RowShape) -> nn.Module:
        return XDeepFM(shape, self)


class XDeepFM(Towers):
    """A CIN and an MLP read the same fields. The network adds the paper's linear term."""

    def __init__(self, shape: RowShape, options: XDeepFMOptions) -> None:
        super().__init__()
        self.fields = Fields(shape, options.embedding_dim)
        self.cin = CIN(shape.fields, options.cin_layers)
        self.deep = deep_tower(shape.fields * options.embedding_dim, options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x0 = self.fields(embeddings, numbers)
        return {"cin": self.cin(x0), "deep": self.deep(x0.flatten(1))}
