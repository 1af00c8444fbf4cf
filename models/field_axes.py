"""Moves a network's weights to one with other fields, without each model saying how.

Comparing networks of a few sizes shows which axes of which weights run over the fields. Such an
axis has an equal run of places for each lookup, and then one for each scaled number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from crossfuse.models.network import Network
from crossfuse.models.options import ModelOptions, RowShape

# The network's weights that are named after their field, and so need no moving.
OF_ONE_FIELD = "ramps.", "attention."


@dataclass(frozen=True)
class FieldChange:
    """For each new lookup and each new number, its place among the `old` ones, or None."""

    old: RowShape
    lookups: Sequence[int | None]
    numbers: Sequence[int | None]

    @property
    def is_none(self) -> bool:
        before = [*range(self.old.lookups)], [*range(self.old.numbers)]
        return ([*self.lookups], [*self.numbers]) == before


def empty_network(shape: RowShape, options: ModelOptions) -> Network:
    with torch.device("meta"):
        return Network(shape, options)


class FieldAxes:
    def __init__(self, options: ModelOptions, change: FieldChange) -> None:
        self._change = change
        if change.is_none:
            return

        def weights(lookups: int, numbers: int) -> dict[str, Tensor]:
            shape = RowShape(lookups, numbers, labels=change.old.labels)
            widths = (options.lookup_width(0, shape),) * lookups
            return empty_network(replace(shape, widths=widths), options).state_dict()

        self._base = weights(2, 2)
        self._with_lookup = weights(3, 2)
        self._with_number = weights(2, 3)

    def carry(self, name: str, old: Tensor, fresh: Tensor, mute_numbers: bool = False) -> Tensor:
        """`old`, with the dropped fields' places cut out and the new ones' taken from `fresh`.

        A new lookup's rows start near zero, so it changes no score at first. A new number doesn't
        either if `mute_numbers` zeroes the weights through which it joins the lookups.
        """
        if name.startswith(OF_ONE_FIELD):
            return old if old.shape == fresh.shape else fresh
        if self._change.is_none:
            return old
        is_old = torch.ones(fresh.shape, dtype=torch.bool)
        for axis in range(old.dim()):
            each_lookup, each_number = (
                larger[name].shape[axis] - self._base[name].shape[axis]
                for larger in (self._with_lookup, self._with_number)
            )
            if not (each_lookup or each_number):
                continue
            start = self._change.old.lookups * each_lookup
            lookups = _places(self._change.lookups, each_lookup, 0)
            numbers = _places(self._change.numbers, each_number, start)
            places = torch.tensor(lookups + numbers).long()
            spare = old.new_zeros(*old.shape[:axis], 1, *old.shape[axis + 1 :])
            old = torch.cat([spare, old], axis).index_select(axis, places + 1)
            is_old.index_fill_(axis, (places < 0).nonzero().flatten(), False)
            if mute_numbers and each_lookup:
                fresh = fresh.index_fill(axis, torch.arange(len(lookups), len(places)), 0)
        return torch.where(is_old, old, fresh)


def _places(fields: Sequence[int | None], each: int, start: int) -> list[int]:
    return [-1 if at is None else start + at * each + n for at in fields for n in range(each)]
