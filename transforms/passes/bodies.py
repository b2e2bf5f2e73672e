"""Passes over the bodies of branches and loops, once their gradients have been taken."""

from collections.abc import Callable
from dataclasses import replace

from tracefuse.tracer import control_flow, prims
from tracefuse.tracer.analysis import producers, use_counts, viewed
from tracefuse.tracer.layout import same_layout, span
from tracefuse.tracer.rewrite import everywhere, needed_ops, rewrite
from tracefuse.tracer.trace import Body, Kind, Op, Trace, Value, builder, flatten, inline, map_leaves
from tracefuse.tracer.traits import has_effect, has_gradient, is_custom

from .outputs import own_outputs


def hoist_invariants(trace: Trace) -> Trace:
    """Compute before each loop what is the same in every step, such as autocast's copy of a weight."""
    if not any(op.bodies for op in trace.ops):
        return trace
    return everywhere(lambda part: rewrite(part, "hoist invariants", _hoisted), trace)


def _hoisted(op: Op) -> object:
    place = 5 if op.symbol is control_flow.while_backward else 3
    if not op.bodies or op.symbol is control_flow.cond or not (captured := op.args[place]):
        return None
    before = {body: _invariants(body, body.inputs[-len(captured) :]) for body in op.bodies}
    if not any(part.ops for part in before.values()):
        return None
    arguments = [x for part in before.values() for x in inline(part, captured)]

    def without(body: Body) -> Body:
        added = (y if own is body else Value(y.type) for own, part in before.items() for y in part.outputs)
        ops = tuple(part for part in body.ops if part not in before[body].ops)
        return replace(body, inputs=(*body.inputs, *added), ops=ops)

    args = map_leaves((*op.args[:place], (*captured, *arguments), *op.args[place + 1 :]), Body, without)
    return builder().append(replace(op, args=args))


def _invariants(body: Body, captured: tuple[Value, ...]) -> Trace:
    """Only arithmetic on floats, which cannot raise if the loop never runs, and that makes nothing larger."""
    known, found = set(filter(has_gradient, captured)), []
    for op in body.ops:
        is_cheap = all(part.symbol.kind in (Kind.ELEMENTWISE, Kind.VIEW) for part in flatten([op]))
        if is_cheap and op.inputs and known.issuperset(op.inputs) and not has_effect(op):
            largest = max(x.type.nbytes for x in op.inputs)
            if all(has_gradient(y) and y.type.nbytes <= largest for y in op.outputs):
                known.update(op.outputs)
                found.append(op)
    working = [op for op in found if any(part.symbol.kind is not Kind.VIEW for part in flatten([op]))]
    ops = needed_ops(found, [op.outputs for op in working])
    read = use_counts((op for op in body.ops if op not in ops), body.outputs)
    return Trace("invariants", captured, tuple(ops), tuple(y for op in ops for y in op.outputs if y in read))


def compile_bodies(trace: Trace, compiled: Callable[[Op, Body], Trace]) -> Trace:
    """Replace each body by `compiled(op, body)`, and give it arguments with the strides that it counts on."""

    def rule(op: Op) -> object:
        if not op.bodies:
            return None
        pairs = control_flow.parameters(op)
        given = iter([*op.inputs[: len(op.inputs) - len(pairs)], *(_as_taken(*pair) for pair in pairs)])
        args = map_leaves(op.args, Value, lambda _: next(given))
        args = map_leaves(args, Body, lambda body: compiled(op, body))
        return builder().append(replace(op, args=args))

    return rewrite(trace, "compile bodies", rule)


def own_results(body: Trace, op: Op, carries: int) -> Trace:
    """Give memory of their own to the outputs that become results of `op` as they are, and not in a stack."""
    count = len(body.outputs) if op.symbol is control_flow.cond else carries
    return own_outputs(body, [at if at < count else None for at in range(len(body.outputs))], body.inputs)


def spent_carries(body: Trace, op: Op, carries: int) -> list[Value]:
    """The carries that a step may write over: the last step has shown them to nothing that keeps them."""
    producer = producers(body.ops)
    kept = {viewed(y, producer) for y in body.outputs[carries:]}
    pairs = () if is_custom(op) else zip(body.inputs[:carries], body.outputs)
    return [x for x, y in pairs if viewed(y, producer) not in kept]


def _as_taken(x: Value, own: Value) -> Value:
    """`x` with the strides that a body counts on for `own`, which stands for it or for each of its rows."""
    if same_layout(own.shape, x.type.strides[x.rank - own.rank :], own.type.strides):
        return x
    rows = [span(own.shape, own.type.strides)] * (x.rank - own.rank)
    return prims.conform(x, x.shape, (*rows, *own.type.strides), x.dtype)
