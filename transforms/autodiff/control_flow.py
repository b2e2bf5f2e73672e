"""Gradients of branches and loops: the backward of a body is a body.

It is given the body's inputs and results, and computes again whatever else it reads. So `keep_for_backward`
first adds to those results what is costly to compute again, or drawn at random.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from tracefuse.tracer import control_flow, ops, prims
from tracefuse.tracer.analysis import dependents, descendants, producers, reach, selected
from tracefuse.tracer.control_flow import row_type
from tracefuse.tracer.errors import TracefuseError, Unsupported, located
from tracefuse.tracer.rewrite import inline_escaping, needed_ops, rewrite
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import (
    Body,
    Builder,
    Kind,
    Op,
    Symbol,
    Trace,
    Value,
    builder,
    flatten,
    leaves,
    substituted,
)
from tracefuse.tracer.traits import draws

from . import vjp
from .min_cut import split
from .torch_formula import recorded

Gradients = Sequence[Value | None]
_BY_COST = [Kind.VIEW, *(kind for kind in Kind if kind is not Kind.VIEW)]


@dataclass(frozen=True)
class _Flow:
    """The inputs and the outputs of a body through which gradients pass. Its first `carries` go round."""

    inputs: list[bool]
    outputs: list[bool]
    carries: int = 0
    captured: int = 0  # of a loop: the last inputs, which every step shares


def _parts(trace: Trace) -> list[Op]:
    return list(flatten(trace.ops, keep=vjp.is_differentiated_whole))


def _between(trace: Trace, sources: Iterable[Value], roots: Iterable[Value]) -> tuple[set[Value], set[Value]]:
    """The values that require a gradient if `sources` do, and those that the gradients of `roots` reach."""
    parts = _parts(trace)
    reached = reach(parts, list(roots), backward=True, keep=lambda op: True)
    return descendants(parts, sources, keep=lambda op: True), {x for x, bits in reached.items() if bits}


def _flow(body: Body, wanted: Sequence[bool], arriving: Sequence[bool], carries: int, captured: int) -> _Flow:
    """Of a loop. A carry that no result depends on must get no zeros, which `0 * inf` would turn to NaN."""
    inputs, outputs = list(wanted), list(arriving)
    while True:
        active, live = _between(body, compress(body.inputs, inputs), compress(body.outputs, outputs))
        before = inputs[:carries], outputs[:carries]
        for at in range(carries):
            inputs[at] |= body.outputs[at] in active
            outputs[at] |= body.inputs[at] in live
        if before == (inputs[:carries], outputs[:carries]):
            break
    carried = [a and b for a, b in zip(*before)]
    others = [flag and x in live for x, flag in zip(body.inputs[carries:], inputs[carries:])]
    return _Flow([*carried, *others], [*carried, *outputs[carries:]], carries, captured)


def _pulled_back(
    body: Body, flow: _Flow, cotangents: Sequence[Value], create_graph: bool
) -> tuple[list[Op], list[Value]]:
    """The ops that follow those of `body`, and the gradients that they give. As in eager, none is None."""
    sources, results = selected(body.inputs, flow.inputs), selected(body.outputs, flow.outputs)
    with Builder() as target:
        found = vjp.pull_back(body.ops, sources, results, cotangents, create_graph, as_backward=True)
        return target.ops, [g or ops.full_like(x, 0) for g, x in zip(found, sources)]


def _among_results(body: Body, flow: _Flow) -> dict[Value, int]:
    """The values that `body` returns after its carries, be it as copies, and their positions."""
    producer, found = producers(flatten(body.ops)), dict[Value, int]()
    for position in range(flow.carries, len(body.outputs)):
        y = body.outputs[position]
        found.setdefault(y, position)
        while y in producer and producer[y].symbol is prims.copy:
            y = producer[y].args[0]
            found.setdefault(y, position)
    return {y: at for y, at in found.items() if y.type.is_dense and y not in body.inputs[flow.carries :]}


# What is kept


def keep_for_backward(trace: Trace, requires_grad: Sequence[bool]) -> Trace:
    if not any(op.bodies for op in trace.ops):
        return trace
    watched = [op.result for op in trace.ops if op.symbol is prims.watch]
    asked = [y for op in trace.ops if op.symbol is prims.pull_back for y in op.args[0]]
    sources = [*selected(trace.inputs, requires_grad), *watched]
    return _keeping_inside(trace, sources, [*leaves(trace.outputs, Value), *asked])


def _keeping_inside(trace: Any, sources: Iterable[Value], roots: Iterable[Value]) -> Any:
    active, live = _between(trace, sources, roots)
    original = {op.outputs: op for op in trace.ops if op.symbol in (control_flow.cond, control_flow.scan)}

    def rule(op: Op) -> Sequence[Value] | None:
        if op.outputs not in original:
            return None
        wanted = [x in active for x, _ in control_flow.parameters(original[op.outputs])]
        arriving = [y in live for y in op.outputs]
        if not (any(wanted) and any(arriving)):
            return None
        keeping = _cond_keeping if op.symbol is control_flow.cond else _scan_keeping
        return keeping(op, wanted, arriving)[: len(op.outputs)]

    return rewrite(trace, "keep for backward", rule)


def _keeping(body: Body, flow: _Flow, create_graph: bool = False) -> Body:
    """`body`, which also returns what a minimum cut chooses for its backward."""
    body = _keeping_inside(body, selected(body.inputs, flow.inputs), selected(body.outputs, flow.outputs))
    cotangents = [Value(y.type.dense()) for y in selected(body.outputs, flow.outputs)]
    added, gradients = _pulled_back(body, flow, cotangents, create_graph)
    parts = _parts(body)
    free = {*body.inputs[flow.carries :], *_among_results(body, flow)}
    if flow.captured:  # what is the same in every step is not worth a stack
        drawn = [y for op in parts if draws(op) for y in op.outputs]
        changing = dependents(parts, [*body.inputs[: -flow.captured], *drawn])
        free.update(y for op in parts for y in op.outputs if y not in changing)
    steps = tuple(map(_as_fused, (*parts, *added)))
    joint = Trace(body.name, (*body.inputs, *cotangents), steps, (*body.outputs, *gradients))
    counts = len(body.inputs), len(body.outputs)
    forward, _ = split(joint, *counts, lambda op: op.symbol.kind is not Kind.OPAQUE, dict.fromkeys(free, 0))
    outputs = *body.outputs, *(x for x in forward.outputs[counts[1] :] if x not in free and x.type.is_dense)
    return replace(body, ops=tuple(inline_escaping(body.ops, outputs)), outputs=outputs)


def _as_fused(op: Op) -> Op:
    """For the cut, an op that has parts is as cheap as its dearest part."""
    kind = max((part.symbol.kind for part in flatten([op])), key=_BY_COST.index)
    return replace(op, symbol=replace(op.symbol, kind=kind))


def _cond_keeping(op: Op, wanted: list[bool], arriving: list[bool]) -> Sequence[Value]:
    count, branches = len(op.outputs), []
    keeping = [_keeping(body, _Flow(wanted, arriving)) for body in op.bodies]
    for body in keeping:
        outputs = list(body.outputs[:count])
        with Builder(list(body.ops)) as target:
            for other in keeping:
                kept = other.outputs[count:]
                outputs += kept if other is body or not kept else control_flow.placeholders_for(kept)
        branches.append(replace(body, ops=tuple(target.ops), outputs=tuple(outputs)))
    return control_flow.cond(op.args[0], *branches, op.args[3])


def _scan_keeping(op: Op, wanted: list[bool], arriving: list[bool]) -> Sequence[Value]:
    body, carries, _, captured, _ = op.args
    flow = _flow(body, wanted, arriving, len(carries), len(captured))
    return control_flow.scan(_keeping(body, flow), *op.args[1:])


# The backward


def _backward(
    body: Body, flow: _Flow, stored: Sequence[Value], cotangents: Sequence[Value], create_graph: bool
) -> Body:
    """A body that is yet to be given its inputs. `stored` stand for the outputs after the carries."""
    flow = replace(flow, outputs=[*flow.outputs, *[False] * (len(body.outputs) - len(flow.outputs))])
    added, gradients = _pulled_back(body, flow, cotangents, create_graph)
    with Builder() as target:
        known = _among_results(body, flow).items()
        values = {y: ops.with_strides(stored[at - flow.carries], y.type.strides) for y, at in known}
    read = [*gradients, *(x for op in added for x in op.inputs)]
    again = [op.reading(values) for op in inline_escaping(_parts(body), [*read, *values])]
    again = needed_ops([*target.ops, *again], [values.get(x, x) for x in read], keep_effects=False)
    if draw := next(filter(draws, flatten(again)), None):
        raise Unsupported("the gradient of a loop or a branch would need its random numbers again", draw.line)
    every = needed_ops([*again, *(op.reading(values) for op in added)], gradients)
    return replace(body, name=f"{body.name}_backward", ops=tuple(every), outputs=tuple(gradients))


def _read_by(bodies: Iterable[Body], given: Iterable[tuple[Value, Value]]) -> tuple[Any, Any]:
    """Of pairs of an input and an argument for it, the inputs that `bodies` read and their arguments."""
    read = {x for body in bodies for x in (*body.outputs, *(x for op in body.ops for x in op.inputs))}
    kept = {own: argument for own, argument in given if own in read}
    return tuple(kept), tuple(kept.values())


def _cond(op: Op, wanted: list[bool], arriving: Gradients, create_graph: bool) -> Gradients:
    pred, true, false, captured = op.args
    shared = dict(zip(false.inputs, true.inputs))  # a pass may have given each branch inputs of its own
    false = replace(
        false,
        inputs=true.inputs,
        ops=tuple(x.reading(shared) for x in false.ops),
        outputs=substituted(false.outputs, shared),
    )
    flow, given = _Flow(wanted, [g is not None for g in arriving]), list(filter(None, arriving))
    stored = [Value(y.type, "kept") for y in op.outputs]
    cotangents = [Value(g.type, "cotangent") for g in given]
    bodies = [_backward(body, flow, stored, cotangents, create_graph) for body in (true, false)]
    inputs, arguments = _read_by(
        bodies, zip((*true.inputs, *stored, *cotangents), (*captured, *op.outputs, *given))
    )
    found = iter(control_flow.cond(pred, *(replace(body, inputs=inputs) for body in bodies), arguments))
    return [next(found) if flag else None for flag in wanted]


def _step_back(
    body: Body, flow: _Flow, stored: Sequence[Value], by_rows: Sequence[Value], create_graph: bool
) -> Body:
    """The backward of a step. It carries the gradients of the carries, and the sums of the captured values'.

    Its further outputs are the gradients of the rows. It is yet to be given its inputs after the carries.
    """
    by_carries = [Value(x.type, "cotangent") for x in compress(body.inputs[: flow.carries], flow.inputs)]
    step = _backward(body, flow, stored, [*by_carries, *by_rows], create_graph)
    first, last = len(by_carries), sum(flow.inputs[: len(body.inputs) - flow.captured])
    totals = [Value(g.type, "total") for g in step.outputs[last:]]
    producer = producers(flatten(step.ops))
    with Builder(list(step.ops)) as target:
        target.line = step.ops[-1].line if step.ops else None
        sums = [_added(total, g, producer) for total, g in zip(totals, step.outputs[last:])]
    outputs = *step.outputs[:first], *sums, *step.outputs[first:last]
    needed = needed_ops(inline_escaping(target.ops, outputs), outputs)
    return replace(step, inputs=(*by_carries, *totals), ops=tuple(needed), outputs=outputs)


def _added(total: Value, g: Value, producer: Mapping[Value, Op]) -> Value:
    """`total + g`. A weight's gradient is added by its product, which can then do that in place."""
    op, is_transposed = producer.get(g), False
    while op is not None and (op.symbol is prims.copy or (op.symbol is prims.permute and g.rank == 2)):
        is_transposed ^= op.symbol is prims.permute and op.args[1] == (1, 0)
        op = producer.get(op.args[0])
    if op is None or op.symbol.run is not aten.mm.default:
        return ops.with_strides(total + g, g.type.strides)
    factors = [*map(ops.transpose, op.args[::-1])] if is_transposed else op.args
    return ops.with_strides(recorded(torch.addmm, (total, *factors))[0], g.type.strides)


def _first_gradients(step: Body, flow: _Flow, arriving: Gradients) -> tuple[Value, ...]:
    given = list(compress(arriving[: flow.carries], flow.outputs))
    given += [None] * (len(step.inputs) - len(given))
    return tuple(
        ops.with_strides(g, x.type.strides) if g else ops.full_like(x, 0) for g, x in zip(given, step.inputs)
    )


def _in_order(op: Op, flow: _Flow, wanted: list[bool], results: Sequence[Value]) -> Gradients:
    """The results of a loop of `_step_back`, as gradients of the arguments of `op`."""
    positions, shared = range(len(wanted)), len(wanted) - flow.captured
    order = [*positions[: flow.carries], *positions[shared:], *positions[flow.carries : shared]]
    found = dict(zip((at for at in order if flow.inputs[at]), results))
    return [found.get(at) or ops.full_like(op.inputs[at], 0) if wanted[at] else None for at in positions]


def _scan(op: Op, wanted: list[bool], arriving: Gradients, create_graph: bool) -> Gradients:
    body, carries, xs, captured, reverse = op.args
    count = len(carries)
    flow = _flow(body, wanted, [g is not None for g in arriving], count, len(captured))
    if not any(flow.inputs):
        return _in_order(op, flow, wanted, ())
    by_stacks = list(filter(None, arriving[count:]))
    by_rows = [Value(row_type(g), "cotangent") for g in by_stacks]

    def step_back(body: Body, results: Sequence[Value]) -> tuple[Body, list[tuple[Value, Value]]]:
        stored = [Value(row_type(y), "kept") for y in results[count:]]
        return _step_back(body, flow, stored, by_rows, create_graph), [*zip(stored, results[count:])]

    step, stacks = step_back(body, op.outputs)
    if _read_by([step], zip(body.inputs, carries))[0]:  # this gradient was not foreseen
        body = _keeping(body, flow, create_graph)
        step, stacks = step_back(body, control_flow.scan(body, *op.args[1:]))
    given = [*zip(body.inputs[count:], xs), *stacks, *zip(by_rows, by_stacks)]
    rows, stacks = _read_by([step], given)
    if not rows:  # one is needed for its length
        rows, stacks = body.inputs[count : count + 1], xs[:1]
    own, shared = _read_by([step], zip(body.inputs[count + len(xs) :], captured))
    first = _first_gradients(step, flow, arriving)
    step = replace(step, inputs=(*step.inputs, *rows, *own))
    return _in_order(op, flow, wanted, control_flow.scan(step, first, stacks, shared, not reverse))


def _while_loop(op: Op, wanted: list[bool], arriving: Gradients, create_graph: bool) -> Gradients:
    _, body, carries, captured = op.args
    count = len(carries)
    flow = _flow(body, wanted, [g is not None for g in arriving[:count]], count, len(captured))
    if not any(flow.inputs):
        return _in_order(op, flow, wanted, ())
    if draws(op):
        raise Unsupported("the gradient of a while loop would need its random numbers again", op.line)
    body = _keeping(body, flow, create_graph)
    stored = [Value(y.type, "kept") for y in body.outputs[count:]]
    step = _step_back(body, flow, stored, (), create_graph)
    first = _first_gradients(step, flow, arriving)
    step = replace(step, inputs=(*step.inputs, *stored, *body.inputs[count:]))
    return _in_order(
        op, flow, wanted, control_flow.while_backward(body, step, op.outputs[-1], first, carries, captured)
    )


def _raise(message: str, *cotangents: object) -> None:
    raise TracefuseError(message)


_refuse = Symbol("refuse", Kind.OPAQUE, _raise)


def _while_backward(op: Op, wanted: list[bool], arriving: Gradients, create_graph: bool) -> Gradients:
    """An error once it is asked for. As in eager, `create_graph=True` alone is none."""
    message = located("torch.while_loop has no second derivative", op.line)
    gradients = [Value(x.type.dense()) if flag else None for x, flag in zip(op.inputs[1:], wanted)]
    return builder().add(_refuse, (message, *arriving), {}, gradients)


_RULES: dict[Symbol, Callable[..., Gradients]] = {
    control_flow.cond: _cond,
    control_flow.scan: _scan,
    control_flow.while_loop: _while_loop,
    control_flow.while_backward: _while_backward,
}


def pulled_back(op: Op, arriving: Gradients, active: set[Value], create_graph: bool) -> tuple[Any, Gradients]:
    """The arguments of an op that has bodies, and their gradients."""
    arguments = [x for x, _ in control_flow.parameters(op)]
    wanted = [x in active for x in arguments]
    return arguments, _RULES[op.symbol](op, wanted, arriving, create_graph) if any(wanted) else ()
