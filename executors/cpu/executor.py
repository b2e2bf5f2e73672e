"""The "cpu" executor."""

import ctypes
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from tracefuse.executors.base import Options
from tracefuse.executors.build import toolchain
from tracefuse.executors.fusion.anchors import AnchoredKernel
from tracefuse.executors.fusion.attention import AttentionKernel
from tracefuse.executors.fusion.executor import FusionExecutor, Launcher, pointers
from tracefuse.executors.fusion.loops import Kernel
from tracefuse.executors.fusion.runs import join_runs
from tracefuse.executors.fusion.structure import structure
from tracefuse.executors.fusion.writer import Rendered
from tracefuse.tracer import prims
from tracefuse.tracer.errors import CompileError
from tracefuse.tracer.expr import hint
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Float, Op, Symbol, Trace, flatten
from tracefuse.transforms.passes.attention.operators import ATTENTIONS

from . import alone, build, linking
from .channels_last import channels_last
from .codegen import render
from .contractions.attention import attention_loop, call_of_torch, render_attention
from .contractions.attention_rules import generate_attention, has_main_loop, takes_over
from .contractions.convolutions import convolution_loop, render_convolution
from .contractions.integers import generate_integer_products
from .contractions.products import generate_products, product_loop, render_product
from .masks import vectorize_masks
from .memory import allocate_large
from .passes import products_on_huge_pages
from .recurrence import compile_recurrences
from .runs import CpuRun, fault
from .short_runs import split_short_runs

# Our kernels take these element by element, and torch's loops for them are two to four times as fast.
_FASTER_IN_TORCH = (
    aten.lgamma.default,
    aten.grid_sampler_2d.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices.default,
    aten.max_pool3d_with_indices_backward.default,
)
_WORTH_A_CALL = 1 << 16  # bytes of the result
_MAIN_LOOPS: dict[Symbol, Callable[[AnchoredKernel], Rendered]] = {
    prims.product: render_product,
    prims.convolution: render_convolution,
}


class CpuExecutor(FusionExecutor[Rendered]):
    name = "cpu"
    machine = render.MACHINE
    prelude = build.PRELUDE
    contractions = _MAIN_LOOPS

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def missing(self) -> str | None:
        if toolchain.compiler() is None:
            return "no C++ compiler was found: install g++ or clang++, or set CXX"
        return None

    def claims(self, op: Op) -> bool:
        return has_main_loop(op, super().claims) if op.symbol in ATTENTIONS else super().claims(op)

    def declines(self, op: Op) -> bool:
        is_faster = op.symbol.run in _FASTER_IN_TORCH or _pools_unevenly(op)
        return (is_faster and op.outputs[0].type.nbytes >= _WORTH_A_CALL) or super().declines(op)

    def declines_alone(self, op: Op) -> bool:
        return alone.is_faster_in_torch(op)

    @contextmanager
    def head_start(self, trace: Trace) -> Iterator[None]:
        """Compile the main loops while the kernels that call them are worked out."""
        loops = dict.fromkeys(
            filter(None, map(self._expected_loop, flatten(trace.ops, lambda op: op.symbol in ATTENTIONS)))
        )
        with ExitStack() as stack:
            with suppress(CompileError, OSError):  # `load` meets it again, and there it is reported
                if loops:
                    stack.enter_context(linking.loading_main_loops(loops))
            yield

    def _expected_loop(self, op: Op) -> str | None:
        if op.symbol is prims.convolution:
            return convolution_loop(op)
        if self.claims(op) if op.symbol in ATTENTIONS else takes_over(op):
            return attention_loop(op)
        return product_loop(op)

    def prepare(self, trace: Trace) -> Trace:
        for rewrite in (
            super().prepare,
            vectorize_masks,
            channels_last,
            split_short_runs,
            generate_integer_products,
            generate_products,
            products_on_huge_pages,
        ):
            trace = rewrite(trace)
        return compile_recurrences(generate_attention(trace))

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        fused = super().compile(trace, claimed, options)
        return join_runs(fused, self, CpuRun) if options.load and options.joins_launches else fused

    def render(self, kernel: Kernel) -> Rendered:
        if isinstance(kernel, AttentionKernel):
            return render_attention(kernel)
        if isinstance(kernel, AnchoredKernel):
            return _MAIN_LOOPS[kernel.anchors[0].symbol](kernel)
        return render.render(kernel)

    def renderer(self) -> Callable[[Kernel], Rendered]:
        written: dict[Hashable, Rendered] = {}

        def render_once(kernel: Kernel) -> Rendered:
            if isinstance(kernel, AttentionKernel):  # its score is a trace, which has no key
                return self.render(kernel)
            key = structure(kernel)
            if key not in written:
                written[key] = self.render(kernel)
            return replace(written[key], kernel=kernel)

        return render_once

    def load(self, kernels: Sequence[Rendered], device: torch.device) -> list[Launcher]:
        libraries = linking.load(kernels)
        return [bind(library, k.name, slots_of(k)) for k, library in zip(kernels, libraries)]

    def launch(self, kernel: Rendered, tensors: Sequence[str], scalars: Sequence[str]) -> list[str]:
        arguments = ", ".join([*pointers(kernel, tensors), *scalars, "threads()"])
        on_fault = call_of_torch(kernel.kernel, tensors) or [f"raise fault({kernel.name!r})"]
        return [f"if {kernel.name}({kernel.name}.pack({arguments})):", *(f"    {line}" for line in on_fault)]

    def namespace(self) -> dict[str, object]:
        own = {"threads": torch.get_num_threads, "fault": fault, "allocate_large": allocate_large}
        return super().namespace() | own


def _pools_unevenly(op: Op) -> bool:
    """Whether the windows of an adaptive pool differ in size, so that ours would gather."""
    if op.symbol.run not in (aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default):
        return False
    return any(
        hint(size) % hint(count) for size, count in zip(op.inputs[0].shape, op.result.shape) if count != 0
    )


def slots_of(rendered: Rendered) -> str:
    """The `struct` format of a kernel's arguments. The last is the number of threads."""
    kernel = rendered.kernel
    scalars = "".join("d" if isinstance(scalar, Float) else "q" for scalar in kernel.scalars)
    return "P" * (len(kernel.reads) + len(kernel.writes)) + scalars + "q"


def bind(library: ctypes.CDLL, name: str, slots: str) -> Launcher:
    """The kernel as a function, which is called as `f(f.pack(*arguments))`."""
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)((name, library))
    function.pack = struct.Struct(slots).pack
    return function
