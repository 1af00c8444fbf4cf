"""Everything between the tables and the outputs: the inputs, the towers and the linear term."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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


class ColumnSpan(NamedTuple):
    """Some of the columns of a bag's table."""

    field: int
    first_column: int
    width: int


class InputBuilder:
    """Makes the network's `Inputs` from looked-up rows, in training, scoring and ONNX alike.

    `widths` has each bag's embedding width, and `linear` the linear term's. `spans` says what the
    pooled columns are, in the order in which the lookup puts them side by side.
    """

    def __init__(
        self, widths: Sequence[int], linear: int, spans: Sequence[ColumnSpan], device: torch.device
    ) -> None:
        widest = max(widths, default=0)
        self._bags, self._width = len(widths), widest + linear
        stored = [(span.field, span.first_column + n) for span in spans for n in range(span.width)]
        # Indices that put the columns in field order, and pad narrow fields with a zero column.
        self._columns = None
        if stored != sorted(stored) or any(width < widest for width in widths):
            places, zero = {column: place for place, column in enumerate(stored)}, len(stored)
            columns = []
            for field, width in enumerate(widths):
                own = [places[field, n] for n in range(width + linear)]
                columns += own[:width] + [zero] * (widest - width) + own[width:]
            self._columns = torch.tensor(columns, device=device)

    def __call__(
        self, pooled: Tensor | None, lengths: Tensor, numbers: Tensor, tokens: Tensor | None = None
    ) -> Inputs:
        """`pooled` is [B, columns]. It is None without bags, as `tokens` is without sequences."""
        rows = numbers.shape[0]
        if pooled is None:
            sums = numbers.new_zeros(rows, 0, self._width)
        else:
            if self._columns is not None:
                pooled = F.pad(pooled, (0, 1)).index_select(1, self._columns)
            sums = pooled.unflatten(1, (self._bags, -1))
            sums = sums[..., : self._width] if sums.shape[2] > self._width else sums
        return Inputs(
            sums, lengths, numbers, numbers.new_empty(rows, 0, 0, 0) if tokens is None else tokens
        )


def summed_rows(values: Tensor, lengths: Tensor) -> Tensor:
    """From a row for each id [N, D] to each bag's sum [bags, D]."""
    bags = torch.repeat_interleave(lengths.long(), output_size=len(values))
    return values.new_zeros(len(lengths), values.shape[1]).index_add_(0, bags, values)


def padded_tokens(values: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """From a row for each token [N, D], field by field, to [rows, fields, longest, D]."""
    counts, owners = lengths.flatten().long(), torch.arange(lengths.numel(), device=lengths.device)
    shifts = owners * longest - (counts.cumsum(0) - counts)
    places = shifts.repeat_interleave(counts, output_size=len(values))
    places += torch.arange(len(values), device=values.device)
    padded = values.new_zeros(len(counts) * longest, values.shape[1]).index_copy(0, places, values)
    return padded.view(*lengths.shape, longest, values.shape[1]).transpose(0, 1)


class Network(nn.Module):
    """For each label, a model's towers plus the linear term. It gives [B, labels].

    An output is a logit or, in a regression, the prediction itself.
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
        self.linear_columns = shape.labels if options.has_linear else 0
        self.number_weights = nn.Parameter(torch.zeros(2 * shape.numbers, self.linear_columns))
        # The training rows' log odds: at a 0.1% click rate a bias would take thousands of steps.
        # For a numeric label, its mean and its standard deviation.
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
        """The parameters by name, in the order that an optimizer's stored state follows."""
        return {name: values for name, values in self.named_parameters() if values.numel()}

    def forward(self, inputs: Inputs) -> Tensor:
        arguments, linear = self.divided(inputs)
        is_rounded = self.training and self.trains_in_bfloat16
        with torch.autocast(linear.device.type, torch.bfloat16, enabled=is_rounded):
            outputs = [_checked(each, each(*arguments)).to(linear.dtype) for each in self.towers]
        return self.prior + self.scale * (torch.stack(outputs, 1) + linear)

    def divided(self, inputs: Inputs) -> tuple[tuple[Tensor, ...], Tensor]:
        """Splits the inputs into the towers' arguments, and the linear term's output."""
        shape, (sums, lengths, numbers, tokens) = self.shape, inputs
        embedding_columns = sums.shape[2] - self.linear_columns
        embeddings, weights = sums.split([embedding_columns, self.linear_columns], 2)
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


def _checked(towers: nn.Module, output: Tensor) -> Tensor:
    if output.dim() != 1:
        error = ValueError(f"{type(towers).__name__} must return [B], not {list(output.shape)}")
        for code in (towers.forward.__code__, getattr(towers, "parts", towers.forward).__code__):
            error.add_note(f'File "{code.co_filename}", line {code.co_firstlineno}')
        raise error
    return output
