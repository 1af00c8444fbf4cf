"""The loss: log loss for classes, and half the squared standardised error for a numeric label."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from crossfuse.models.network import Network
from crossfuse.pipeline.data.loader.split import Split


class Objective:
    def __init__(self, train: Split) -> None:
        self._train = train
        # Dropping negatives raises the odds by this much. Only the loss adds it, so the network
        # learns the true odds.
        self._shift = -math.log(train.keep_negatives)

    def centre(self, network: Network) -> None:
        """Starts each output at the best constant."""
        train = self._train
        for place, target in enumerate(train.target.each):
            mean = train.means[place]
            if target.is_regression:
                network.prior[place], network.scale[place] = mean, train.deviations[place]
            else:
                network.prior[place] = math.log(mean / (1 - mean)) - self._shift

    def summed(self, outputs: Tensor, labels: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
        """The loss, weighted and summed over the rows and the labels."""
        losses = [
            ((outputs[:, n] - labels[:, n]) / scale[n]).square() / 2
            if target.is_regression
            else F.binary_cross_entropy_with_logits(
                outputs[:, n] + self._shift, labels[:, n], reduction="none"
            )
            for n, target in enumerate(self._train.target.each)
        ]
        return (torch.stack(losses) * weights).sum()
