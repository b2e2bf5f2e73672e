"""Readies the bodies of branches and loops to run."""

from collections.abc import Callable
from dataclasses import replace

from tracefuse.tracer import control_flow, prims
from tracefuse.tracer.layout import same_layout, span
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Body, Op, Trace, Value, builder, map_leaves


def compile_bodies(trace: Trace, compiled: Callable[[Body, int], Trace]) -> Trace:
    """Replace each body by `compiled(body, returned)`; see `control_flow.returned`."""

    def rule(op: Op) -> object:
        if not op.bodies:
            return None
        pairs = control_flow.parameters(op)
        given = iter([*op.inputs[: len(op.inputs) - len(pairs)], *(_as_taken(*pair) for pair in pairs)])
        args = map_leaves(op.args, Value, lambda _: next(given))
        args = map_leaves(args, Body, lambda body: compiled(body, control_flow.returned(op, body)))
        return builder().append(replace(op, args=args))

    return rewrite(trace, "compile bodies", rule)


def _as_taken(x: Value, own: Value) -> Value:
    """`x` with the strides that a body counts on for `own`, which stands for it or for each of its rows."""
    if same_layout(own.shape, x.type.strides[x.rank - own.rank :], own.type.strides):
        return x
    rows = [span(own.shape, own.type.strides)] * (x.rank - own.rank)
    return prims.conform(x, x.shape, (*rows, *own.type.strides), x.dtype)
