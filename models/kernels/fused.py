"""`forms.py` and `quartic.py` for a CPU, on the C code in fused.c. It needs a C compiler."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import register_flop_formula

from crossfuse.models.kernels.pairs import Pairs, pairs_by_high, pairs_by_low
from crossfuse.models.kernels.quartic import sorted_terms

# Every processor's blocks in fused_block.h divide a matrix of these multiples.
HEIGHT, WIDTH = 96, 64
FLAGS = "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"


def c_compiler() -> list[str] | None:
    """The command that Triton would take too: $CC, else gcc, else clang."""
    commands = [shlex.split(os.environ.get("CC", "")) or [name] for name in ("gcc", "clang")]
    return next((command for command in commands if shutil.which(command[0])), None)


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    """Compiling takes about a second, so each process builds its own and none can be stale."""
    if (compiler := c_compiler()) is None:
        raise OSError("there is no C compiler")
    with tempfile.TemporaryDirectory(prefix="crossfuse-") as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "fused.so")
        command = [*compiler, *FLAGS, str(source), "-o", str(built)]
        command += ["-DBFLOAT16"] if dtype == torch.bfloat16 else []
        compiled = subprocess.run(command, capture_output=True, text=True, check=False)
        if compiled.returncode:
            raise OSError(f"{compiler[0]} failed: {' '.join(compiled.stderr.split())[:300]}")
        return ctypes.CDLL(str(built))


class _Operand(ctypes.Structure):
    """The rows of `values` [size, N] or, with `low` and `high`, their pair products."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "scale", "low", "high")),
        *((name, ctypes.c_long) for name in ("size", "rows")),
    )


def _operand(values: Tensor, pairs: list[Tensor], scale: Tensor | None = None) -> Any:
    tensors = values, scale, *(pairs or (None, None))
    assert all(tensor.is_contiguous() for tensor in tensors if tensor is not None)
    assert values.dtype == torch.float32
    addresses = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
    return ctypes.byref(_Operand(*addresses, len(values), len(pairs[0] if pairs else values)))


def _run(function: Any, *arguments: Any) -> None:
    typed = (
        ctypes.c_void_p(value.data_ptr())
        if isinstance(value, Tensor)
        else ctypes.c_long(value)
        if isinstance(value, int)
        else value
        for value in arguments
    )
    if function(*typed, torch.get_num_threads()):
        raise RuntimeError("The fused CIN was refused memory, or the use of AMX.")


# As operators, so that the benchmark can count their arithmetic.
@torch.library.custom_op("crossfuse::fused_multiply", mutates_args=())
def _multiply(
    matrix: Tensor,
    spans: Tensor,
    values: Tensor,
    pairs: list[Tensor],
    scale: Tensor | None,
    x: Tensor,
    x_pairs: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """`matrix` times an operand. Its row r is zero outside `spans[0, r]` to `spans[1, r]`.

    With `x_pairs`, the product weighs those pairs of x, and this gives their gradient in x.
    """
    code, (rows, depth) = library(dtype), matrix.shape
    is_packed = ctypes.c_int.in_dll(code, "numbers_per_word").value == 2
    matrix = matrix.to(torch.bfloat16 if is_packed else torch.float32)
    matrix = F.pad(matrix, (0, -depth % WIDTH, 0, -rows % HEIGHT)).contiguous()
    out = x.new_empty(len(x) if x_pairs else rows, x.shape[1])
    operands = _operand(values, pairs, scale), _operand(x if x_pairs else out, x_pairs)
    _run(code.multiply, matrix, matrix.shape[1], *spans, *operands, out, x.shape[1])
    return out


@torch.library.custom_op("crossfuse::fused_outer_sum", mutates_args=())
def _outer_sum(
    spans: Tensor,
    values: Tensor,
    pairs: list[Tensor],
    scale: Tensor | None,
    x: Tensor,
    x_pairs: list[Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """An operand times the transpose of x's pair products. It is right only inside `spans`."""
    rows, count = spans.shape[1], len(x_pairs[0])
    shape = rows + -rows % HEIGHT, count + -count % WIDTH
    sums = x.new_zeros(torch.get_num_threads(), *shape)
    operands = _operand(values, pairs, scale), _operand(x, x_pairs)
    _run(library(dtype).outer_sum, *operands, spans[1], sums, *shape, x.shape[1])
    return sums[:, :rows, :count].sum(0)


def _operations(spans: Tensor, values: Tensor, *_: Any, out_val: Tensor) -> int:
    return 2 * int((spans[1] - spans[0]).sum()) * values.shape[1]


register_flop_formula(torch.ops.crossfuse.fused_outer_sum, get_raw=True)(_operations)
register_flop_formula(torch.ops.crossfuse.fused_multiply, get_raw=True)(
    lambda _, *arguments, out_val: _operations(*arguments, out_val=out_val)
)


def fused_forms(x: Tensor, forms: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    return _Forms.apply(x.contiguous(), forms, [pairs.low, pairs.high], dtype)


def fused_quartic(x: Tensor, first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    (factors, pairs), (size, columns) = first.shape, x.shape
    spans, _, places = _staircase(size)
    if int(spans[1].sum()) * columns + factors * pairs**2 >= 2 * factors * pairs * columns:
        both = fused_forms(x, torch.cat([first, second]), pairs_by_high(size, x.device), dtype)
        return torch.mul(*both.chunk(2)).sum(0)
    terms = first.new_zeros(pairs * pairs).index_add(0, places, (first.T @ second).flatten())
    return _Expanded.apply(x.contiguous(), terms.view(pairs, pairs), dtype)


class _Forms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forms: Tensor, pairs: Any, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, forms)
        ctx.pairs, ctx.dtype = pairs, dtype
        return _multiply(forms, _whole_rows(forms), x, pairs, None, x, [], dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, forms = ctx.saved_tensors
        shared: tuple[Any, ...] = grad.contiguous(), [], None, x, ctx.pairs, ctx.dtype
        grad_x = _multiply(forms.T, _whole_rows(forms.T), *shared)
        return grad_x, _outer_sum(_whole_rows(forms), *shared), None, None


class _Expanded(torch.autograd.Function):
    """`terms[r, p]` weighs right pair r times left pair p, as in quartic.py."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
        (left, right), (spans, _, _) = _both_orders(len(x)), _staircase(len(x))
        right_slopes = _multiply(terms, spans, x, left, None, x, right, dtype)
        ctx.save_for_backward(x, terms, right_slopes)
        ctx.dtype = dtype
        return (x * right_slopes).sum(0) / 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, terms, right_slopes = ctx.saved_tensors
        (left, right), (spans, transposed, _) = _both_orders(len(x)), _staircase(len(x))
        shared = x, right, grad.contiguous(), x, left, ctx.dtype
        grad_x = _multiply(terms.T, transposed, *shared).addcmul_(right_slopes, grad)
        return grad_x, _outer_sum(spans, *shared), None


def _whole_rows(matrix: Tensor) -> Tensor:
    return torch.tensor([[0], [matrix.shape[1]]]).repeat(1, len(matrix))


def _both_orders(size: int) -> list[list[Tensor]]:
    orders = (order(size, torch.device("cpu")) for order in (pairs_by_high, pairs_by_low))
    return [[pairs.low, pairs.high] for pairs in orders]


@cache
def _staircase(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The spans of the matrix of terms and of its transpose, and each two pairs' place in it."""
    (_, highs), (lows, _) = _both_orders(size)
    stops, starts = torch.searchsorted(highs, lows, right=True), torch.searchsorted(lows, highs)
    rights, lefts = sorted_terms(size, torch.device("cpu"))
    return (
        torch.stack([torch.zeros_like(stops), stops]),
        torch.stack([starts, torch.full_like(starts, len(starts))]),
        rights * len(lows) + lefts,
    )
