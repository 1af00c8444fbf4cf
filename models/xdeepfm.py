"""xDeepFM (Lian, Zhou, Zhang, Chen, Xie and Sun 2018, arXiv:1803.05170)."""

from dataclasses import dataclass

from torch import Tensor, nn

from crossfuse.models.cin import CIN
from crossfuse.models.layers import NumberVectors, joined, mlp
from crossfuse.models.options import ModelOptions, RowShape, require_widths


@dataclass(frozen=True)
class XDeepFMOptions(ModelOptions):
    type: str = "xdeepfm"
    cin_layers: tuple[int, ...] = (64, 64, 64)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_widths("cin_layers", self.cin_layers)

    def build(self, shape: RowShape) -> nn.Module:
        return XDeepFM(shape, self)


class XDeepFM(nn.Module):
    """A CIN and an MLP read the same fields. The network adds the paper's linear term."""

    def __init__(self, shape: RowShape, options: XDeepFMOptions) -> None:
        super().__init__()
        fields = shape.lookups + shape.numbers
        self.number_vectors = NumberVectors(shape.numbers, options.embedding_dim)
        self.cin = CIN(fields, options.cin_layers)
        self.deep = mlp(
            fields * options.embedding_dim,
            options.hidden_layers,
            options.batch_norm,
            options.dropout,
        )
        self.deep_output = nn.Linear(options.hidden_layers[-1], 1)

    def forward(self, embeddings: Tensor, numbers: Tensor) -> Tensor:
        x0 = joined(embeddings, self.number_vectors(numbers))
        return self.cin(x0) + self.deep_output(self.deep(x0.flatten(1))).squeeze(1)
