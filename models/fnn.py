"""FM-supported neural network (Zhang, Du and Wang 2016, arXiv:1601.02376)."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.layers import Fields, Towers, deep_tower, pairwise_sum
from crossfuse.models.options import DeepOptions, RowShape


@dataclass(frozen=True)
class FNNOptions(DeepOptions):
    type: str = "fnn"
    pretrain_epochs: int = 2
    follows_fields = True

    def lookup_width(self, table_rows: int, shape: RowShape) -> int:
        return 1 + self.embedding_dim

    def build(self, shape: RowShape) -> nn.Module:
        return FNN(shape, self)


class FNN(Towers):
    """An MLP on each field's `(w, v)`. The trainer first has an FM learn those."""

    is_pretraining = False

    def __init__(self, shape: RowShape, options: FNNOptions) -> None:
        super().__init__()
        self.fields = Fields(shape, 1 + options.embedding_dim)
        self.deep = deep_tower(shape.fields * (1 + options.embedding_dim), options)

    def parts(self, embeddings: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        z = self.fields(embeddings, numbers)
        if self.is_pretraining:
            return {"pairs": z[..., 0].sum(1) + pairwise_sum(z[..., 1:])}
        return {"deep": self.deep(z.flatten(1))}
