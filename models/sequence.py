"""What TextCNN and the LSTM share: each text is read by itself, and one unit joins the rest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.models.layers import Dropout, output_unit, stacked, stacked_width
from crossfuse.models.options import RowShape, SequenceOptions

GROUP_ROWS = 32


class TextTowers(nn.Module):
    """A reader takes tokens [B, L, D] and a mask of the real ones [B, L], and gives [B, width]."""

    def __init__(
        self, shape: RowShape, options: SequenceOptions, reader: Callable[[], nn.Module], width: int
    ) -> None:
        super().__init__()
        texts = shape.sequences - len(shape.histories)
        self.readers = nn.ModuleList(reader() for _ in range(texts))
        self.dropout = Dropout(options.dropout)
        self.output = output_unit(texts * width + stacked_width(shape))

    def forward(
        self, embeddings: Tensor, numbers: Tensor, tokens: Tensor, counts: Tensor
    ) -> Tensor:
        # A GPU would wait for the lengths, and an exported graph can't depend on them.
        by_length = self.training and tokens.is_cpu and len(tokens) > GROUP_ROWS
        read = read_by_length if by_length else read_padded
        texts = [read(reader, tokens[:, n], counts[:, n]) for n, reader in enumerate(self.readers)]
        features = self.dropout(torch.cat(texts, 1).to(tokens.dtype))
        return self.output(torch.cat([features, stacked(embeddings, numbers)], 1))


def read_padded(reader: nn.Module, tokens: Tensor, counts: Tensor) -> Tensor:
    is_real = torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None]
    # The tables start near zero, where these layers would see nothing. Padding stays zero.
    return reader(F.layer_norm(tokens, tokens.shape[-1:], eps=1e-3), is_real)


def read_by_length(reader: nn.Module, tokens: Tensor, counts: Tensor) -> Tensor:
    """Reads texts of similar length together, since most of a whole batch would be padding."""
    counts, order = counts.sort(stable=True)
    tokens = tokens.index_select(0, order)
    groups = zip(tokens.split(GROUP_ROWS), counts.split(GROUP_ROWS), strict=True)
    read = [read_padded(reader, own[:, : int(lengths[-1])], lengths) for own, lengths in groups]
    return torch.cat(read).index_select(0, order.argsort())


def greatest(values: Tensor, is_real: Tensor) -> Tensor:
    """The maximum over the real places of [B, L, C]. `amax` has a slower backward pass."""
    return values.masked_fill(~is_real[..., None], -torch.inf).max(1).values
