"""The compressed interaction network, with its share of the output unit."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.models.kernels.forms import FormsKernel, plain_forms, tiled_forms
from crossfuse.models.kernels.pairs import crossed_pairs, pairs_by_high
from crossfuse.models.kernels.quartic import quartic


class CIN(nn.Module):
    """`X[k][h] = Σij W[k][h,i,j] · X[k-1][i] ∘ X0[j] + b[k][h]`: from X0 [B, m, D] to logits [B].

    Each layer is summed over D and weighted by `outputs[k]`. The activation is the identity.
    """

    # The trainer may put faster kernels here, in place of torch's tiles.
    training_kernel: FormsKernel | None = None
    training_quartic: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor] | None = None
    _frozen: tuple[Tensor, ...] = ()

    def __init__(self, fields: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(after, before, fields) / (before * fields) ** 0.5
            for before, after in pairwise([fields, *widths])
        )
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths)
        self.outputs = nn.ParameterList(torch.randn(width) / sum(widths) ** 0.5 for width in widths)

    def forward(self, x0: Tensor) -> Tensor:
        """The folded form; docs/models.md derives it.

        The D columns of X0 never mix, so each is taken as a vector x of m numbers. The top two
        layers reach the logit only through the output weights. Folded into those, they are linear
        and quadratic forms in x that multiply the layer beneath them, the base.
        """
        device = x0.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x0.dtype
        # Only the kernels' large products are worth their rounding.
        with torch.autocast(device, enabled=False):
            rows, fields, width = x0.shape
            x = x0.transpose(0, 1).reshape(fields, rows * width)
            top, constant, *forms = self._frozen or self._folded()
            if forms:
                first, above = forms
                columns = (self.biases[-2] @ top) @ x + self._interactions(x, first, above, dtype)
            else:
                columns = (x * (top @ x)).sum(0)
            return (columns + constant).view(rows, width).sum(1)

    def freeze(self) -> None:
        """Folds the weights once and for all, for a model that will only score."""
        with torch.no_grad():
            self._frozen = self._folded()

    def _folded(self) -> tuple[Tensor, ...]:
        """All that depends on the weights alone: the top layer's form and the constant, then the
        first layer's weights on the pair products, and those of what multiplies the base.

        With a 1 added to x, its pair products include x itself and 1, so one matrix holds a
        layer's quadratic, linear and constant weights.
        """
        fields, depth = self.weights[0].shape[2], len(self.weights)
        top = torch.einsum("h,hij->ij", self.outputs[-1], self.weights[-1])
        constant = self.outputs[-1] @ self.biases[-1]
        if depth == 1:
            return top, constant
        above = _on_pairs(
            torch.einsum("hkj,hl->kjl", self.weights[-2], top),
            torch.einsum("h,hkj->kj", self.outputs[-2], self.weights[-2]),
            self.outputs[-3] if depth > 2 else top.new_zeros(fields),
        )
        if depth == 2:
            identity = torch.eye(fields, dtype=top.dtype, device=top.device)
            first = F.pad(identity, (above.shape[1] - fields - 1, 1))
        else:
            no_linear = torch.zeros_like(self.weights[0][:, 0])
            first = _on_pairs(self.weights[0], no_linear, self.biases[0])
        return top, constant + self.outputs[-2] @ self.biases[-2], first, above

    def _interactions(self, x: Tensor, first: Tensor, above: Tensor, dtype: torch.dtype) -> Tensor:
        """Every term of the logit that involves the base or a layer below it: [m, N] to [N]."""
        fields, depth = len(x), len(self.weights)
        with_one = F.pad(x, (0, 0, 0, 1), value=1)
        own_kernel = self.training_kernel if self.training else None
        own_kernel = plain_forms if torch.compiler.is_exporting() else own_kernel
        if depth <= 3 and own_kernel is None:
            return quartic(with_one, first, above, dtype)
        if depth <= 3 and self.training and self.training_quartic is not None:
            return self.training_quartic(with_one, first, above, dtype)

        kernel, pairs = own_kernel or tiled_forms, pairs_by_high(fields + 1, x.device)
        both = kernel(with_one, torch.cat([first, above]), pairs, dtype)
        (base, above), logit = both.split([len(first), len(above)]), x.new_zeros(())
        # The layers between the first and the top two run in the usual way.
        for k in range(1, depth - 2):
            logit = logit + self.outputs[k - 1] @ base
            crossed, forms = crossed_pairs(len(base), fields, x.device), self.weights[k].flatten(1)
            base = kernel(torch.cat([base, x]), forms, crossed, dtype) + self.biases[k][:, None]
        return logit + (base * above).sum(0)

    def reference(self, x0: Tensor) -> Tensor:
        """The textbook's form: an outer product and a 1-wide convolution for each layer."""
        x, logit = x0, x0.new_zeros(len(x0))
        for weight, bias, output in zip(self.weights, self.biases, self.outputs, strict=True):
            outer = torch.einsum("bid,bjd->bijd", x, x0).flatten(1, 2)
            x = F.conv1d(outer, weight.flatten(1)[..., None], bias)
            logit = logit + x.sum(2) @ output
        return logit


def _on_pairs(quadratic: Tensor, linear: Tensor, constant: Tensor) -> Tensor:
    """Turns [H, m, m], [H, m] and [H] into weights on the distinct pair products of x and 1."""
    pairs, fields = pairs_by_high(linear.shape[1], linear.device), linear.shape[1]
    folded = (quadratic + quadratic.mT.triu(1)).flatten(1)
    on_pairs = folded.index_select(1, pairs.low * fields + pairs.high)
    return torch.cat([on_pairs, linear, constant[:, None]], 1)
