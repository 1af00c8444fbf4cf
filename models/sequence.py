"""What TextCNN and the LSTM share: each text is read by itself, and one unit joins the rest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.models.layers import Dropout, output_unit, stacked, stacked_width
from crossfuse.models.options import RowShape, SequenceOptions


class TextTowers(nn.Module):
    """A reader takes tokens [B, L, D] and a mask of the real ones [B, L], and gives [B, width]."""

    def __init__(
        self, shape: RowShape, options: SequenceOptions, reader: Callable[[], nn.Module], width: int
    ) -> None:
        super().__init__()
        self.readers = nn.ModuleList(reader() for _ in range(shape.sequences))
        self.dropout = Dropout(options.dropout)
        self.output = output_unit(shape.sequences * width + stacked_width(shape))

    def forward(
        self, embeddings: Tensor, numbers: Tensor, tokens: Tensor, counts: Tensor
    ) -> Tensor:
        is_real = torch.arange(tokens.shape[2], device=tokens.device) < counts[..., None]
        # The tables start near zero, where these layers would see nothing. Padding stays zero.
        tokens = F.layer_norm(tokens, tokens.shape[-1:], eps=1e-3)
        read = [reader(tokens[:, n], is_real[:, n]) for n, reader in enumerate(self.readers)]
        features = self.dropout(torch.cat(read, 1).to(tokens.dtype))
        return self.output(torch.cat([features, stacked(embeddings, numbers)], 1))


def greatest(values: Tensor, is_real: Tensor) -> Tensor:
    """Over the real places of [B, L, C]."""
    return values.masked_fill(~is_real[..., None], -torch.inf).amax(1)
