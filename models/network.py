"""Everything between the tables and the outputs."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from crossfuse.models.options import ModelOptions, RowShape

# A text's signal is spread over hundreds of linear weights. At the tables' rate the towers would
# learn the texts by heart before those had grown.
TEXT_GAIN = 10.0


class Inputs(NamedTuple):
    """A bag's columns are its embedding, padded to the widest, then a linear weight a label."""

    sums: Tensor  # [B, bags, columns]: each bag's summed table rows
    lengths: Tensor  # [B, bags + sequences]: how many rows each holds
    numbers: Tensor  # [B, n, 2]: the value, and whether it is null
    tokens: Tensor  # [B, sequences, L, D], with zeros after each one's end


class Network(nn.Module):
    """For each label, a model's towers plus the linear term. It gives [B, labels].

    An output is a logit or, in a regression, the amount itself.
    """

    prior: Tensor
    scale: Tensor
    threshold: Tensor
    powers: Tensor
    gains: Tensor
    # Whether the towers multiply matrices in bfloat16 while they train. The weights never round.
    trains_in_bfloat16 = False

    def __init__(self, shape: RowShape, options: ModelOptions) -> None:
        super().__init__()
        self.shape = shape
        self.towers = nn.ModuleList(options.build(shape) for _ in range(shape.labels))
        self.linear_columns = shape.labels * options.has_linear
        self.number_weights = nn.Parameter(torch.zeros(2 * shape.numbers, self.linear_columns))
        # The training rows' log odds: at a 0.1% click rate a bias would take thousands of steps.
        # For an amount, its mean and its standard deviation.
        self.register_buffer("prior", torch.zeros(shape.labels))
        self.register_buffer("scale", torch.ones(shape.labels))
        # The logit from which a row counts as positive.
        self.register_buffer("threshold", torch.zeros(shape.labels))
        # A list is averaged. A text's mean would fade with its length, so it takes the root.
        powers = [0.5 if bag in shape.texts else 1.0 for bag in range(shape.bags)]
        self.register_buffer("powers", torch.tensor(powers), persistent=False)
        gains = [TEXT_GAIN if bag in shape.texts else 1.0 for bag in range(shape.bags)]
        self.register_buffer("gains", torch.tensor(gains), persistent=False)

    def trainable(self) -> dict[str, nn.Parameter]:
        """By name, in the order in which an optimizer's stored state numbers them."""
        return {name: values for name, values in self.named_parameters() if values.numel()}

    def forward(self, inputs: Inputs) -> Tensor:
        arguments, linear = self.divided(inputs)
        is_rounded = self.training and self.trains_in_bfloat16
        with torch.autocast(linear.device.type, torch.bfloat16, enabled=is_rounded):
            outputs = [towers(*arguments).to(linear.dtype) for towers in self.towers]
        return self.prior + self.scale * (torch.stack(outputs, 1) + linear)

    def divided(self, inputs: Inputs) -> tuple[tuple[Tensor, ...], Tensor]:
        """What the towers are called with, and the linear term."""
        shape, (sums, lengths, numbers, tokens) = self.shape, inputs
        embeddings, weights = sums.split(
            [sums.shape[2] - self.linear_columns, self.linear_columns], 2
        )
        divisors = lengths[:, : shape.bags, None]
        if shape.texts:
            divisors, weights = divisors ** self.powers[:, None], weights * self.gains[:, None]
        if shape.crosses:
            embeddings = embeddings[:, : shape.lookups]
        arguments: tuple[Tensor, ...] = embeddings / divisors[:, : shape.lookups], numbers
        if shape.sequences:
            arguments += tokens, lengths[:, shape.bags :]
        if not self.linear_columns:
            return arguments, sums.new_zeros(len(sums), shape.labels)
        return arguments, (weights / divisors).sum(1) + numbers.flatten(1) @ self.number_weights
