"""A running average of the towers' weights, which is what validates and is stored."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# Its key among the optimizer's state.
TRAINED = "weights"


class WeightAverage:
    """An average that reaches back over about `share` of the steps so far. With 0 there is none.

    So it suits a run of any length, which a fixed decay wouldn't (Shamir and Zhang 2013).
    """

    def __init__(self, weights: Sequence[Tensor], share: float) -> None:
        self._share = share
        self._weights = [values.detach() for values in weights] if share else []
        self._means = [values.clone() for values in self._weights]

    def update(self, step: int) -> None:
        if self._means:
            torch._foreach_lerp_(self._means, self._weights, 1 / (1 + self._share * (step - 1)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the average in the weights' place for a while."""
        trained = [values.clone() for values in self._weights]
        _copy(self._weights, self._means)
        try:
            yield
        finally:
            _copy(self._weights, trained)

    def state(self) -> dict[str, Tensor]:
        """The weights as trained, by `PARAMETER_INDEX.NAME`. The model's file has their average."""
        return {f"{place}.{TRAINED}": values for place, values in enumerate(self._weights)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Takes the network's weights as the average, and gives it any that `state` has."""
        _copy(self._means, self._weights)
        for key, values in self.state().items():
            values.copy_(state.get(key, values))


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
