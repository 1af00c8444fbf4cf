"""`forms.py` in Triton. The pair products are made in registers, and never reach memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula
from triton.language import tensor

from crossfuse.models.kernels.pairs import Pairs

# A program's share: so many forms, pairs and columns.
SHARE = {"FORMS": 64, "PAIRS": 64, "COLUMNS": 64}
# The forms' gradient is summed in so many runs of columns. Atomics would make it vary by run.
RUNS = 16
LAUNCH = {"num_warps": 4, "num_stages": 2}
# For float32: three TF32 products on the tensor cores are about as exact as one in "ieee", whose
# sums don't fit the registers.
PRECISION = tl.constexpr("tf32x3")


@triton.jit
def _rows(matrix: tensor, rows: tensor, is_row: tensor, columns: tensor, width: tensor) -> tensor:
    """`matrix[rows][:, columns]`, with zeros outside it."""
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return tl.load(matrix + places, is_row[:, None] & (columns < width)[None, :], other=0.0)


@triton.jit
def _store(
    matrix: tensor, rows: tensor, is_row: tensor, columns: tensor, width: tensor, values: tensor
) -> None:
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(matrix + places, values, is_row[:, None] & (columns < width)[None, :])


@triton.jit
def _products(
    x: tensor, low: tensor, high: tensor, p: tensor, P: tl.constexpr, columns: tensor, N: tensor
) -> tensor:
    left = _rows(x, tl.load(low + p, p < P, other=0), p < P, columns, N)
    return left * _rows(x, tl.load(high + p, p < P, other=0), p < P, columns, N)


@triton.jit
def values_kernel(
    x: tensor, forms: tensor, low: tensor, high: tensor, values: tensor, N: tensor,
    K: tl.constexpr, P: tl.constexpr,
    FORMS: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.program_id(1) * FORMS + tl.arange(0, FORMS)
    total = tl.zeros((FORMS, COLUMNS), tl.float32)
    for start in range(0, P, PAIRS):
        p = start + tl.arange(0, PAIRS)
        products = _products(x, low, high, p, P, columns, N)
        total = tl.dot(_rows(forms, k, k < K, p, P), products, total, input_precision=PRECISION)
    _store(values, k, k < K, columns, N, total)


@triton.jit
def form_slopes_kernel(
    x: tensor, grad: tensor, low: tensor, high: tensor, sums: tensor, N: tensor,
    K: tl.constexpr, P: tl.constexpr, STEPS: tl.constexpr,
    FORMS: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    p = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    k, run = tl.program_id(1) * FORMS + tl.arange(0, FORMS), tl.program_id(2)
    total = tl.zeros((FORMS, PAIRS), tl.float32)
    for step in range(STEPS):
        columns = (run * STEPS + step) * COLUMNS + tl.arange(0, COLUMNS)
        products = tl.trans(_products(x, low, high, p, P, columns, N))
        total = tl.dot(
            _rows(grad, k, k < K, columns, N), products, total, input_precision=PRECISION
        )
    _store(sums, run * K + k, k < K, p, P, total)


@triton.jit
def x_slopes_kernel(
    x: tensor, forms_by_pair: tensor, grad: tensor, low: tensor, high: tensor, slopes: tensor,
    N: tensor, K: tl.constexpr, P: tl.constexpr, SIZE: tl.constexpr,
    FORMS: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.program_id(1) * FORMS + tl.arange(0, FORMS)
    total = tl.zeros((FORMS, COLUMNS), tl.float32)
    for start in range(0, P, PAIRS):
        p = start + tl.arange(0, PAIRS)
        weights = tl.zeros((PAIRS, COLUMNS), tl.float32)
        for first in range(0, K, FORMS):
            k = first + tl.arange(0, FORMS)
            by_pair = _rows(forms_by_pair, p, p < P, k, K)
            upstream = _rows(grad, k, k < K, columns, N)
            weights = tl.dot(by_pair, upstream, weights, input_precision=PRECISION)
        lows, highs = tl.load(low + p, p < P, other=0), tl.load(high + p, p < P, other=0)
        total = _add_to_rows(total, rows, lows, weights, _rows(x, highs, p < P, columns, N))
        total = _add_to_rows(total, rows, highs, weights, _rows(x, lows, p < P, columns, N))
    _store(slopes, rows, rows < SIZE, columns, N, total)


@triton.jit
def _add_to_rows(
    total: tensor, rows: tensor, targets: tensor, weights: tensor, partners: tensor
) -> tensor:
    """A product with zeros and ones takes each pair's slope to its row, with no atomics."""
    choice = tl.where(rows[:, None] == targets[None, :], 1.0, 0.0).to(partners.dtype)
    return tl.dot(choice, (weights * partners).to(partners.dtype), total, input_precision=PRECISION)


def _blocks(count: int, name: str) -> int:
    return triton.cdiv(count, SHARE[name])


# As operators, so that torch.compile and CUDA graphs take them whole.
@torch.library.custom_op("crossfuse::pair_forms", mutates_args=())
def _values(x: Tensor, forms: Tensor, low: Tensor, high: Tensor, dtype: torch.dtype) -> Tensor:
    (count, pairs), columns = forms.shape, x.shape[1]
    values = x.new_empty(count, columns)
    grid = (_blocks(columns, "COLUMNS"), _blocks(count, "FORMS"))
    x, forms = x.to(dtype).contiguous(), forms.to(dtype).contiguous()
    values_kernel[grid](x, forms, low, high, values, columns, count, pairs, **SHARE, **LAUNCH)
    return values


@torch.library.custom_op("crossfuse::pair_forms_backward", mutates_args=())
def _slopes(
    grad: Tensor, x: Tensor, forms: Tensor, low: Tensor, high: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    (count, pairs), (size, columns) = forms.shape, x.shape
    slopes, sums = x.new_empty(x.shape), forms.new_empty(RUNS, count, pairs)
    grad, x, by_pair = (values.to(dtype).contiguous() for values in (grad, x, forms.T))
    steps = triton.cdiv(_blocks(columns, "COLUMNS"), RUNS)
    form_slopes_kernel[_blocks(pairs, "PAIRS"), _blocks(count, "FORMS"), RUNS](
        x, grad, low, high, sums, columns, count, pairs, steps, **SHARE, **LAUNCH
    )
    x_slopes_kernel[_blocks(columns, "COLUMNS"), _blocks(size, "FORMS")](
        x, by_pair, grad, low, high, slopes, columns, count, pairs, size, **SHARE, **LAUNCH
    )
    return slopes, sums.sum(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.dtype = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_slopes(grad, *ctx.saved_tensors, ctx.dtype), None, None, None


def _operations(*shapes: Any, out_shape: Any) -> int:
    return 2 * shapes[1].numel() * shapes[0][1]


# For the benchmark's count of arithmetic.
register_flop_formula(torch.ops.crossfuse.pair_forms)(_operations)
register_flop_formula(torch.ops.crossfuse.pair_forms_backward)(
    lambda _, *shapes, out_shape: 2 * _operations(*shapes, out_shape=out_shape)
)
_values.register_autograd(_backward, setup_context=_save)
_values.register_fake(lambda x, forms, *_: x.new_empty(len(forms), x.shape[1]))
_slopes.register_fake(lambda _, x, forms, *__: (x.new_empty(x.shape), forms.new_empty(forms.shape)))


def triton_forms(x: Tensor, forms: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    return _values(x, forms, pairs.low, pairs.high, dtype)
