"""Executors that generate code: they turn each region into a Python function that launches its kernels."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from tracefuse.executors.base import Executor, Options
from tracefuse.tracer import expr, indexing, prims
from tracefuse.tracer.decompositions.table import FUSIBLE_DTYPES, has_encoded
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.printing import define
from tracefuse.tracer.tensors import READ_ONLY_POINTER
from tracefuse.tracer.trace import Float, Kind, Op, Symbol, Trace, Value, leaves
from tracefuse.tracer.traits import has_complex

from . import pairs
from .in_place import IN_PLACE
from .loops import Kernel
from .machine import Machine
from .memory import order_library_calls, reuse_buffers
from .partition import Region, partition
from .writer import Rendered

Launcher = Callable[..., object]  # a loaded kernel, as the lines of `FusionExecutor.launch` call it
_Rendered = TypeVar("_Rendered", bound=Rendered)
_LARGE_BYTES = 4 << 20
_MAX_CAT_PARTS = 16  # every part is a branch in the kernel; beyond this, torch copies faster


@dataclass(frozen=True, eq=False)
class Fusion(Symbol):
    """The symbol of a region: `run` allocates its outputs and launches its `kernels`."""

    executor: Executor = field(kw_only=True)
    kernels: tuple[Rendered, ...] = ()


def is_region(op: Op) -> bool:
    return isinstance(op.symbol, Fusion)


def overwritten(ops: Sequence[Op]) -> set[Value | None]:
    """The values whose memory `ops` store to."""
    kernels = (k for op in ops if isinstance(op.symbol, Fusion) for k in op.symbol.kernels)
    reused = {store.reuses for k in kernels if isinstance(k, Rendered) for store in k.kernel.stores}
    return reused | {op.args[0] for op in ops if op.symbol in IN_PLACE.values()}


class FusionExecutor(Executor, Generic[_Rendered]):
    machine: Machine
    contractions: Container[Symbol] = ()  # those for which it has a main loop

    def arrange(self, steps: list[Op | Region], trace: Trace) -> list[Op | Region]:
        """A last chance to join regions, and to join their kernels into fewer launches."""
        return steps

    def render(self, kernel: Kernel) -> _Rendered:
        raise NotImplementedError

    def renderer(self) -> Callable[[Kernel], _Rendered]:
        """`render`, for the kernels of one trace."""
        return self.render

    def load(self, kernels: Sequence[_Rendered], device: torch.device) -> Sequence[Launcher]:
        """Compile the kernels; what this returns for each is known by its name to the lines of `launch`."""
        raise NotImplementedError

    def launch(self, kernel: _Rendered, tensors: Sequence[str], scalars: Sequence[str]) -> list[str]:
        """Lines of Python that run `kernel` on these variables."""
        raise NotImplementedError

    def namespace(self) -> dict[str, object]:
        """The names that those lines may use.

        `allocate` and `allocate_large` have the signature of `torch.empty_strided`.
        `reuse` readies a tensor to be written over.
        """
        return {
            "torch": torch,
            "allocate": torch.empty_strided,
            "allocate_large": torch.empty_strided,
            "reuse": lambda tensor: tensor,
        }

    def claims(self, op: Op) -> bool:
        symbol = op.symbol
        if symbol.infer is None or symbol is prims.conform or symbol.kind is Kind.OPAQUE:
            return False
        if symbol.kind is Kind.CONTRACTION and symbol not in self.contractions:
            return False
        if symbol is prims.cat and len(op.inputs) > _MAX_CAT_PARTS:
            return False
        if has_encoded(op) and not (pairs.has_rule(op) if has_complex(op) else _only_moves(op)):
            return False
        tensors = (*op.inputs, *op.outputs)
        is_fusible = all(x.dtype in FUSIBLE_DTYPES and 0 not in x.shape for x in tensors)
        return is_fusible and self.runs_on(tensors[0].device)

    def declines(self, op: Op) -> bool:
        """No kernel scatters complex numbers, and torch does that best from the index as it was written."""
        is_assignment = op.symbol is indexing.copy_with_setitem and op.result.dtype.is_complex
        return is_assignment and any(leaves(op.args[1], Value))

    def prepare(self, trace: Trace) -> Trace:
        return pairs.as_pairs(trace, self.claims)

    def fuses(self, op: Op) -> bool:
        return op.symbol.kind is not Kind.CONTRACTION

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        try:
            steps = partition(trace, claimed, self.machine)
            order_library_calls(steps, trace, options)
            reuse_buffers(steps, trace, options)
            steps = self.arrange(steps, trace)
            render = self.renderer()
            regions = {s: [*map(render, s.kernels)] for s in steps if isinstance(s, Region)}
            namespaces = {region.device: self.namespace() for region in regions}
            for device, namespace in namespaces.items() if options.load else ():
                here = {k.name: k for region in regions if region.device == device for k in regions[region]}
                namespace.update(zip(here, self.load(list(here.values()), device)))
        except Exception as error:
            options.failed(error, trace)
            return trace
        ops = (self._call(s, regions[s], namespaces[s.device]) if isinstance(s, Region) else s for s in steps)
        return trace.after(self.name, ops)

    def _call(self, region: Region, kernels: list[_Rendered], namespace: dict[str, Any]) -> Op:
        made = list(dict.fromkeys(buffer for k in kernels for buffer in k.kernel.writes))
        reads = [buffer for k in kernels for buffer in k.kernel.reads if buffer not in made]
        donors = {s.buffer: s.reuses for k in kernels for s in k.kernel.stores if s.reuses is not None}
        inputs = list(dict.fromkeys([*reads, *donors.values()]))
        sizes = leaves([(x.shape, x.type.strides) for x in (*inputs, *made)], Expr)
        wanted = [scalar for k in kernels for scalar in k.kernel.scalars]
        wanted += [variable for size in sizes for variable in expr.variables(size)]
        scalars = list(dict.fromkeys(wanted))
        names: dict[object, str] = {scalar: scalar.name for scalar in wanted}
        names |= {x: f"in{i}" for i, x in enumerate(inputs)} | {x: f"out{i}" for i, x in enumerate(made)}
        lines = [f"{names[x]} = {_memory_for(x, donors.get(x), names)}" for x in made]
        for rendered in kernels:
            kernel = rendered.kernel
            tensors = [names[x] for x in (*kernel.reads, *kernel.writes)]
            lines += self.launch(rendered, tensors, [names[s] for s in kernel.scalars])
        lines.append(f"return {', '.join(names[x] for x in region.outputs)}")
        parameters = ", ".join(names[x] for x in (*inputs, *scalars))
        source = "\n    ".join([f"def region({parameters}):", *lines]) + "\n"
        namespace["device"] = made[0].device
        if source not in namespace:  # equal regions share one function
            namespace[source] = define(source, "region", namespace)
        name = kernels[-1 if kernels[-1].kernel.is_scatter else 0].name
        symbol = Fusion(name, Kind.OPAQUE, namespace[source], executor=self, kernels=tuple(kernels))
        args = (*inputs, *(s if isinstance(s, Float) else s.expr for s in scalars))
        result = tuple(region.outputs) if len(region.outputs) > 1 else region.outputs[0]
        return Op(symbol, args, {}, result, region.ops[-1].line, tuple(region.ops))


def _only_moves(op: Op) -> bool:
    """Whether the primitive `op` does no more to its elements than to move and cast them."""
    if op.symbol.kind is Kind.SCATTER:
        return "set" in op.args
    return op.symbol.kind in (Kind.VIEW, Kind.MOVEMENT) or op.symbol in (
        prims.convert,
        prims.copy,
        prims.where,
    )


def _memory_for(x: Value, donor: Value | None, names: dict[object, str]) -> str:
    if donor is None:
        allocate = "allocate_large" if x.type.nbytes >= _LARGE_BYTES else "allocate"
        return f"{allocate}({x.shape}, {x.type.strides}, dtype={x.dtype}, device=device)"
    reused = f"reuse({names[donor]})"
    return reused if donor.type == x.type else f"{reused}.as_strided_({x.shape}, {x.type.strides})"


def pointers(kernel: Rendered, tensors: Sequence[str]) -> list[str]:
    """The code for the addresses of a kernel's buffers, of which those that it reads come first."""
    reads = len(kernel.kernel.reads)
    return [f"{x}.{READ_ONLY_POINTER if at < reads else 'data_ptr'}()" for at, x in enumerate(tensors)]
