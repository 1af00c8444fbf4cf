"""The loss: a weighted sum over the labels, of log loss for classes or a numeric label's own."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from crossfuse.models.network import Network
from crossfuse.pipeline.data.loader.split import Split


class Objective:
    def __init__(self, train: Split) -> None:
        self._train = train
        # Dropping negatives raises the first label's odds by this much. Only the loss adds it, so
        # the network learns the true odds.
        self._shift = -math.log(train.keep_negatives)

    def centre(self, network: Network) -> None:
        """Starts each output at the best constant."""
        train, conditions = self._train, self._train.target.conditions
        for place, target in enumerate(train.target.each):
            mean = train.means[place]
            if not target.is_regression:
                mean = self._rate(place) / (self._rate(conditions[place]) if target.given else 1)
                network.prior[place] = math.log(mean / max(1 - mean, 1e-12))
            elif target.loss == "tweedie":
                network.prior[place] = math.log(mean)
            else:
                network.prior[place], network.scale[place] = mean, train.deviations[place]

    def summed(self, outputs: Tensor, labels: Tensor, weights: Tensor, scale: Tensor) -> Tensor:
        """The loss, weighted and summed over the rows and the labels."""
        losses = []
        for place, target in enumerate(self._train.target.each):
            output, label = outputs[:, place], labels[:, place]
            if not place:
                losses.append(self._loss(place, output + self._shift, label, scale))
                continue
            counts = target.loss_weight * ~label.isnan()
            if self._shift:
                # A negative that is kept stands for those that were dropped.
                counts = counts * torch.where(labels[:, 0] > 0, 1, 1 / self._train.keep_negatives)
            losses.append(counts * self._loss(place, output, label.nan_to_num(), scale))
        return (torch.stack(losses) * weights).sum()

    def _loss(self, place: int, output: Tensor, label: Tensor, scale: Tensor) -> Tensor:
        train, target = self._train, self._train.target.each[place]
        if not target.is_regression:
            return F.binary_cross_entropy_with_logits(output, label, reduction="none")
        if target.loss != "tweedie":
            label = label.log1p() if target.loss == "log" else label
            return ((output - label) / scale[place]).square() / 2
        # Half the deviance with power 1.5, in units of the mean. Dividing by the deviation gives
        # its first gradients the size of the squared loss's.
        mean, deviation = train.means[place], train.deviations[place]
        root = ((output - math.log(mean)) / 2).clamp(-15, 15).exp()
        return 2 * (root - (label / mean).sqrt()).square() / root * (mean / deviation)

    def _rate(self, place: int) -> float:
        """A label's share of positives, had no negative been dropped."""
        mean = self._train.means[place]
        return mean if place else mean / (mean + (1 - mean) / self._train.keep_negatives)
