"""What the tests share: an executor to compile with, and the comparison with eager."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map

import tracefuse
from tracefuse.reproduce.compare import TOLERANCE, assert_same  # noqa: F401
from tracefuse.testing import ExecutorUnderTest

EXECUTORS = ("cpu", "cuda-sim", "cuda", "torch")


class Executor(ExecutorUnderTest):
    @property
    def fuses(self):
        return self.name != "torch"

    def jit(self, fn, **options):
        """Compile strictly: a fault of ours or a graph break raises."""
        executors = [self.executor, "cpu"] if self.device == "cuda" else [self.executor]  # for step counts
        return super().jit(fn, **{"fullgraph": True, "executors": executors, **options})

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
    free = ("a library call", "writes the new value")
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
    cotangents = [g * (0.5 - 1j) if g.is_complex() else g for g in cotangents]
    gradients = torch.autograd.grad(outputs, sources, cotangents, allow_unused=True) if outputs else ()
    strides = [[s for s, size in zip(x.stride(), x.shape) if size > 1] for x in tensors if x.numel()]
    flags = [x.requires_grad for x in tensors]
    return {"results": results, "strides": strides, "flags": flags, "inputs": args, "gradients": gradients}
