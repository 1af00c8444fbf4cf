"""The compressed interaction network, with its share of the output unit."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Pair products computed at once. A tile of this size stays in a processor's cache.
CPU_TILE_VALUES = 1 << 20


class CIN(nn.Module):
    """`X[k][h] = Σij W[k][h,i,j] · X[k-1][i] ∘ X0[j] + b[k][h]`: from X0 [B, m, D] to logits [B].

    Each layer is summed over D and weighted by `outputs[k]`. The activation is the identity.
    """

    pairs: Tensor

    def __init__(self, fields: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(after, before, fields) / (before * fields) ** 0.5
            for before, after in pairwise([fields, *widths])
        )
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths)
        self.outputs = nn.ParameterList(torch.randn(width) / sum(widths) ** 0.5 for width in widths)
        self.register_buffer("pairs", torch.triu_indices(fields, fields), persistent=False)

    def forward(self, x0: Tensor) -> Tensor:
        """The folded form; docs/models.md derives it.

        The D columns of X0 never mix, so each is taken as a vector x of m numbers. The top two
        layers reach the logit only through the output weights. Folded into those, they are linear
        and quadratic forms in x that multiply the layer beneath them, the base.
        """
        rows, fields, width = x0.shape
        x = x0.transpose(0, 1).reshape(fields, rows * width)
        top = torch.einsum("h,hij->ij", self.outputs[-1], self.weights[-1])
        constant = self.outputs[-1] @ self.biases[-1]
        if len(self.weights) == 1:
            columns = (x * (top @ x)).sum(0)
        else:
            constant = constant + self.outputs[-2] @ self.biases[-2]
            columns = (self.biases[-2] @ top) @ x + self._interactions(x, top)
        return (columns + constant).view(rows, width).sum(1)

    def _interactions(self, x: Tensor, top: Tensor) -> Tensor:
        """Every term of the logit that involves the base or a layer below it: [m, N] to [N]."""
        linear = torch.einsum("h,hkj->kj", self.outputs[-2], self.weights[-2])
        quadratic = self._on_pairs(torch.einsum("hkj,hl->kjl", self.weights[-2], top))
        unfolded = len(self.weights) - 2
        first = self._on_pairs(self.weights[0]) if unfolded else None
        tile_size = CPU_TILE_VALUES // self.pairs.shape[1] if x.is_cpu else x.shape[1]

        logits = []
        for tile in x.split(max(tile_size, 1), dim=1):
            products = tile.index_select(0, self.pairs[0]) * tile.index_select(0, self.pairs[1])
            base, logit = tile, tile.new_zeros(tile.shape[1])
            for k in range(unfolded):
                if k == 0:
                    base = first @ products
                else:
                    base = self.weights[k].flatten(1) @ (base[:, None] * tile).flatten(0, 1)
                base = base + self.biases[k][:, None]
                logit = logit + self.outputs[k] @ base
            above = torch.addmm(linear @ tile, quadratic, products)
            logits.append(logit + (base * above).sum(0))
        return torch.cat(logits)

    def _on_pairs(self, forms: Tensor) -> Tensor:
        """Turns m×m quadratic forms into weights on the m(m+1)/2 distinct pair products."""
        i, j = self.pairs
        return (forms + forms.mT.triu(1))[:, i, j]

    def reference(self, x0: Tensor) -> Tensor:
        """The textbook's form: an outer product and a 1-wide convolution for each layer."""
        x, logit = x0, x0.new_zeros(len(x0))
        for weight, bias, output in zip(self.weights, self.biases, self.outputs, strict=True):
            outer = torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2)
            x = F.conv1d(outer, weight.flatten(1)[..., None], bias)
            logit = logit + x.sum(2) @ output
        return logit
