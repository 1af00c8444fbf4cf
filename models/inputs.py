"""The network's input, and how looked-up table rows become it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Inputs(NamedTuple):
    """A bag's columns are its embedding, padded to the widest, then a linear weight a label."""

    sums: Tensor  # [B, bags, columns]: each bag's summed table rows
    lengths: Tensor  # [B, bags + sequences]: how many rows each holds
    numbers: Tensor  # [B, numbers + ramps, 2]: the value, and whether it is null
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
