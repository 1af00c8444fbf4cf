"""An LSTM over a text (Hochreiter and Schmidhuber 1997)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from crossfuse.models.options import RowShape, SequenceOptions
from crossfuse.models.sequence import TextTowers, greatest


@dataclass(frozen=True)
class LSTMOptions(SequenceOptions):
    type: str = "lstm"
    state_dim: int = 128

    def build(self, shape: RowShape) -> nn.Module:
        return TextTowers(shape, self, lambda: Recurrence(self), self.state_dim)


class Recurrence(nn.Module):
    """The greatest value that each unit of the state takes along the text."""

    def __init__(self, options: LSTMOptions) -> None:
        super().__init__()
        self.lstm = nn.LSTM(options.embedding_dim, options.state_dim, batch_first=True)

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        # Rounding would build up along the text.
        with torch.autocast(tokens.device.type, enabled=False):
            return greatest(self.lstm(tokens)[0], is_real)
