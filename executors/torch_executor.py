"""The last resort: torch runs whatever is left, library calls such as matrix products among it."""

from tracefuse.tracer import philox, prims, torch_calls
from tracefuse.tracer.control_flow import placeholders
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, builder, leaves
from tracefuse.tracer.traits import is_torch_call

from .base import Executor, Options
from .fusion.executor import is_region

aten = torch_calls.aten
# The products' results are always contiguous, and the views' strides follow from those of their arguments.
_AS_ANNOUNCED = {
    op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.view_as_real, aten.view_as_complex)
}

free = Symbol("del", Kind.OPAQUE, lambda *values: None)


class TorchExecutor(Executor):
    name = "torch"

    def claims(self, op: Op) -> bool:
        if not op.children:
            return True
        if op.outputs and all(0 in value.shape for value in op.outputs):
            return False  # its children only allocate
        # A torch function depends on settings, and a view on strides: both may differ by now.
        return not is_torch_call(op) and op.symbol.kind is not Kind.VIEW and not _holds_views(op)

    def compile(self, trace: Trace, claimed: set[Op], options: Options) -> Trace:
        ops = (op for op in trace.ops if op.symbol is not free)  # by a subclass earlier in the list
        return _freeing(_conforming(trace.after(trace.stage, ops)))


def _holds_views(op: Op) -> bool:
    """Whether a result is a view by the op's decomposition. Later passes must know what shares memory."""
    return op.symbol.decompose is not None and all(child.symbol.kind is Kind.VIEW for child in op.children)


def _conforming(trace: Trace) -> Trace:
    """Kernels and callers count on the strides in a value's type; torch's operators do not promise them."""
    counted_on = set(leaves(trace.outputs, Value))
    for op in reversed(trace.ops):
        is_view = op.symbol.kind is Kind.VIEW
        passes_strides_on = is_view and (op.symbol.infer is None or not counted_on.isdisjoint(op.outputs))
        # A solver factors the transpose of a contiguous matrix, and its recorded gradient knows which.
        if is_region(op) or op.bodies or passes_strides_on or op.symbol.name.startswith("aten._linalg_"):
            counted_on.update(op.inputs)

    def rule(op: Op) -> list[Value] | None:
        is_primitive_view = op.symbol.kind is Kind.VIEW and op.symbol.infer is not None
        is_as_announced = op.symbol.run in (*_AS_ANNOUNCED, philox.draw_seed) or op.symbol is placeholders
        if is_region(op) or op.bodies or is_primitive_view or is_as_announced:
            return None
        builder().append(op)
        return [
            prims.conform(y, y.shape, y.type.strides, y.dtype) if y in counted_on else y for y in op.outputs
        ]

    return rewrite(trace, "torch", rule)


def _freeing(trace: Trace) -> Trace:
    """Drop each value after its last use."""
    alive = {*leaves(trace.outputs, Value)}
    ops: list[Op] = []
    for op in reversed(trace.ops):
        if dead := tuple(dict.fromkeys(value for value in (*op.inputs, *op.outputs) if value not in alive)):
            ops.append(Op(free, dead, {}, None))
        alive.update(op.inputs)
        ops.append(op)
    return trace.after("torch", reversed(ops))
