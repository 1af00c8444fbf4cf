"""A model's output for rows that take some fields from one real row, and the rest from another."""

import torch
from torch import Tensor

from crossfuse.models.inputs import Inputs
from crossfuse.pipeline.serve.predictor import Predictor

# Values in one call of the network.
CALL_VALUES = 1 << 21


class FieldSwaps:
    """Swaps raw columns and crosses between rows. A text's several lookups move together.

    A mean vector would be cheaper to stand in for a field, but a network never sees one, and
    answers it with interactions that no real row has.
    """

    def __init__(self, predictor: Predictor, rows: Inputs, label: int) -> None:
        self._network, self._rows, self._label = predictor.network, rows, label
        shape = predictor.network.shape
        owners = [field.source for field in shape.named]
        self.fields = list(dict.fromkeys(owners))
        places = torch.tensor([self.fields.index(owner) for owner in owners])
        lookups = shape.bags + shape.sequences
        # For each of the inputs, the player of each of its fields.
        numbers = torch.cat([places[lookups:], places[[*shape.ramps]]])
        self._owners = Inputs(
            places[: shape.bags], places[:lookups], numbers, places[shape.bags : lookups]
        )

    def values(self, own: Tensor, others: Tensor, is_own: Tensor) -> Tensor:
        """Outputs [R, sets] for R pairs of rows. `is_own` is [R or 1, sets, fields]."""
        sets, is_own = is_own.shape[1], is_own.expand(len(own), -1, -1)
        size = max(CALL_VALUES // sum(values[0].numel() for values in self._rows), 1)
        outputs = []
        for calls in torch.arange(len(own) * sets).split(size):
            at = calls // sets
            sources = torch.where(is_own[at, calls % sets], own[at, None], others[at, None])
            mixed = (
                values[sources[:, owners], torch.arange(len(owners))]
                for values, owners in zip(self._rows, self._owners, strict=True)
            )
            outputs.append(self._network.predict(Inputs(*mixed))[:, self._label])
        return torch.cat(outputs).view(len(own), sets).double()

    def parts(self, own: Tensor) -> dict[str, Tensor]:
        """What each tower, and the linear term, adds to each row's output."""
        arguments, linear = self._network.divided(Inputs(*(values[own] for values in self._rows)))
        is_shared = self._network.shares_towers
        towers = self._network.towers[0 if is_shared else self._label]
        named = getattr(towers, "parts", lambda *inputs: {"towers": towers(*inputs)})(*arguments)
        named = {k: v[:, self._label] for k, v in named.items()} if is_shared else named
        return {k: v.double() for k, v in (named | {"linear term": linear[:, self._label]}).items()}
