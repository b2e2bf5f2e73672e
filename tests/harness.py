"""What the tests share: an executor to compile with, and the comparison with eager."""

import copy
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import tracefuse
from tracefuse.executors import BUILT_IN

EXECUTORS = ("cpu", "cuda-sim", "cuda", "torch")
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}


@dataclass(frozen=True)
class Executor:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def fuses(self):
        return self.name != "torch"

    def unavailable(self):
        if self.name == "cuda" and not torch.cuda.is_available():
            return "no GPU is present"
        return BUILT_IN[self.name].missing()

    def jit(self, fn, **options):
        """Compile strictly: a fault of ours or a graph break raises."""
        return tracefuse.jit(fn, executors=[self.name], **{"on_error": "raise", "fullgraph": True, **options})

    def check(self, fn, *args, fused=True, **options):
        """Compare values, strides, changed inputs and gradients with eager's; return the compiled function.

        With `fused`, a generating executor must have left nothing but library calls to torch.
        """
        compiled = self.jit(fn, **options)
        assert_same(run(compiled, args, self.device), run(fn, args, self.device))
        if fused and self.fuses:
            assert computed_by_torch(compiled) == []
        return compiled


def computed_by_torch(compiled):
    free = ("a library call", "seeds the kernels", "writes the new value")
    return [f.op for f in tracefuse.explain(compiled).fallbacks if not f.reason.startswith(free)]


def like(x, device):
    """A leaf with the values, strides and alignment of `x`."""
    if not isinstance(x, torch.Tensor):
        return copy.deepcopy(x)
    storage = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage()).to(device, copy=True)
    return (
        storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)
    )


def run(fn, args, device):
    args = tree_map(lambda x: like(x, device), args)
    results = fn(*args)
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
    outputs = [x for x in tensors if x.requires_grad]
    sources = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    cotangents = [(torch.rand(x.shape, generator=generator) + 0.5).to(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, sources, cotangents, allow_unused=True) if outputs else ()
    strides = [[s for s, size in zip(x.stride(), x.shape) if size > 1] for x in tensors if x.numel()]
    flags = [x.requires_grad for x in tensors]
    return {"results": results, "strides": strides, "flags": flags, "inputs": args, "gradients": gradients}


def assert_same(got, want):
    (gots, got_structure), (wants, want_structure) = tree_flatten(got), tree_flatten(want)
    assert got_structure == want_structure
    for a, b in zip(gots, wants):
        if isinstance(b, torch.Tensor):
            tolerance = TOLERANCE.get(b.real.dtype, 0.0)
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        elif isinstance(b, float):
            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
        else:
            assert a == b
