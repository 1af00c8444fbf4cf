"""For a process that has Triton: on a card, or as a script under its interpreter."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from crossfuse.models.cin import CIN
from crossfuse.models.kernels import triton_forms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def results(form, tower, x):
    logits = form(x)
    upstream = torch.linspace(-1, 2, len(x), device=x.device, dtype=logits.dtype)
    return [logits, *torch.autograd.grad(logits, [x, *tower.parameters()], upstream)]


def compare(shape, widths, tolerance, wrap=lambda tower: tower):
    torch.manual_seed(0)
    tower = CIN(shape[1], widths).to(DEVICE)
    for bias in tower.biases:
        bias.detach().normal_(std=0.3)
    tower.training_kernel = triton_forms.triton_forms
    x = (0.7 * torch.randn(shape, device=DEVICE)).requires_grad_()
    found = results(wrap(tower), tower, x)
    wanted = results(tower.double().reference, tower, x.detach().double().requires_grad_())
    for ours, plain in zip(found, wanted, strict=True):
        assert (ours - plain).norm() <= tolerance * plain.norm(), (shape, widths, ours, plain)


def values():
    # Past a block in every direction, and short of one.
    for shape, widths in [
        ((1, 1, 1), [1, 1]),
        ((0, 3, 2), [2, 2, 2]),
        ((23, 12, 3), [37, 5, 3]),
        ((3, 2, 5), [65, 3, 2, 4, 3]),
        ((131, 2, 9), [3, 2]),
    ]:
        compare(shape, widths, 1e-5)


def bfloat16():
    compare((64, 39, 16), [200] * 3, 0.03, torch.autocast(DEVICE, torch.bfloat16))


def one_graph():
    """A break in the graph would cut a CUDA graph in two."""
    compare((5, 3, 4), [4] * 4, 1e-5, torch.compile(backend="aot_eager", fullgraph=True))


def machine_code():
    sizes = {"K": 400, "P": 820, "STEPS": 64, "SIZE": 40} | triton_forms.SHARE
    for name in ("values_kernel", "form_slopes_kernel", "x_slopes_kernel"):
        kernel = getattr(triton_forms, name)
        for dtype in ("bf16", "fp32"):
            types = dict.fromkeys(["x", "forms", "forms_by_pair", "grad"], f"*{dtype}")
            types |= {"low": "*i64", "high": "*i64", "N": "i32"} | dict.fromkeys(sizes, "constexpr")
            signature = {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}
            constants = {key: size for key, size in sizes.items() if key in signature}
            # As the launcher finds of aligned tensors and a batch of 4,096.
            places = [n for n, kind in enumerate(signature.values()) if kind != "constexpr"]
            hints = {(place,): [["tt.divisibility", 16]] for place in places}
            built = triton.compile(
                ASTSource(kernel, signature, constants, hints),
                GPUTarget("cuda", 90, 32),
                triton_forms.LAUNCH,
            )
            # An A100 gives a program 163 KB of shared memory, and smaller cards 99 KB.
            assert built.asm["cubin"] and built.metadata.shared <= 99 << 10, (
                name,
                dtype,
                built.metadata.shared,
            )
            assert "wgmma" in built.asm["ptx"], (name, dtype)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
