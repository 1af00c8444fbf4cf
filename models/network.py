"""Everything between the tables and the logit."""

import torch
from torch import Tensor, nn

from crossfuse.models.options import ModelOptions, RowShape


def table_width(options: ModelOptions) -> int:
    """The columns of a table: the embedding, then the id's weight in the linear term."""
    return options.embedding_dim + options.linear


class Network(nn.Module):
    """A model's towers plus the linear term.

    Takes each field's summed table rows [B, m, table width], how many rows each sum holds
    [B, m], and the numbers [B, n, 2] as (value, is null). Gives logits [B].
    """

    prior: Tensor
    # Whether the towers multiply matrices in bfloat16 while they train. The weights never round.
    trains_in_bfloat16 = False

    def __init__(self, shape: RowShape, options: ModelOptions) -> None:
        super().__init__()
        self.embedding_dim = options.embedding_dim
        self.towers = options.build(shape)
        self.number_weights = (
            nn.Parameter(torch.zeros(2 * shape.numbers)) if options.linear else None
        )
        # The training rows' log odds: at a 0.1% click rate a bias would take thousands of steps.
        self.register_buffer("prior", torch.zeros(()))

    def trainable(self) -> dict[str, nn.Parameter]:
        """By name, in the order in which an optimizer's stored state numbers them."""
        return {name: values for name, values in self.named_parameters() if values.numel()}

    def forward(self, sums: Tensor, lengths: Tensor, numbers: Tensor) -> Tensor:
        embeddings, linear = sums.split([self.embedding_dim, sums.shape[2] - self.embedding_dim], 2)
        is_rounded = self.training and self.trains_in_bfloat16
        with torch.autocast(sums.device.type, torch.bfloat16, enabled=is_rounded):
            logits = self.towers(embeddings / lengths[..., None], numbers)
        logits = self.prior + logits.to(sums.dtype)
        if self.number_weights is None:
            return logits
        return logits + (linear[..., 0] / lengths).sum(1) + numbers.flatten(1) @ self.number_weights
