"""DeepFM (Guo, Tang, Ye, Li and He 2017, arXiv:1703.04247)."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.layers import Fields, Towers, deep_tower, pairwise_sum
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class DeepFMOptions(DeepOptions):
    type: str = "deepfm"
    follows_fields = True

    def build(self, shape: RowShape) -> nn.Module:
        return DeepFM(shape, self)


class DeepFM(Towers):
    """A factorization machine and an MLP read the same fields."""

    def __init__(self, shape: RowShape, options: DeepFMOptions) -> None:
        super().__init__()
        self.fields = Fields(shape, options.embedding_dim)
        self.deep = deep_tower(shape.fields * options.embedding_dim, options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        x0 = self.fields(embeddings, numbers)
        return {"pairs": pairwise_sum(x0), "deep": self.deep(x0.flatten(1))}
