"""Backward for the cotangents that arrive, and gradients that can be differentiated again."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import networkx

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import ancestors, descendants, gradient_edges, selected
from tracefuse.tracer.errors import TracefuseError, located
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.ops import full_like
from tracefuse.tracer.rewrite import dce, needed_ops, rewrite
from tracefuse.tracer.trace import Builder, Kind, Op, Trace, Value, builder, flatten, leaves, substituted
from tracefuse.tracer.traits import draws, has_effect, has_empty

from .min_cut import Signature
from .vjp import vjp

# Torch's random operators whose results have a gradient, so that their draws cannot be held apart.
_DIFFERENTIABLE_DRAWS = (
    "aten.native_dropout",
    "aten.rrelu",
    "rrelu",
    "aten._standard_gamma",
    "aten._sample_dirichlet",
)


def specialize(backward: Trace, strides: Sequence[Shape | None]) -> Trace:
    """`strides` has an entry for each cotangent (the last inputs): None if it is absent.

    Whatever follows from absent cotangents alone is dropped, as autograd would never run it.
    Computing it from zeros instead would turn `0 * inf` into NaN.
    """
    first = len(backward.inputs) - len(strides)
    inputs = list(backward.inputs[:first])
    absent: set[Value] = set()
    present: set[Value] = set()
    values: dict[Value, Value] = {}
    with Builder() as target:
        for cotangent, arriving in zip(backward.inputs[first:], strides):
            (absent if arriving is None else present).add(cotangent)
            if arriving is not None and same_layout(cotangent.shape, cotangent.type.strides, arriving):
                inputs.append(cotangent)
            elif arriving is not None:
                inputs.append(Value(replace(cotangent.type, strides=arriving), cotangent.name))
                values[cotangent] = prims.copy(inputs[-1], cotangent.type.strides)
        for op in backward.ops:
            missing = [value for value in op.inputs if value in absent]
            if not present.isdisjoint(op.inputs):
                present.update(op.outputs)
            elif missing:
                absent.update(op.outputs)
                continue
            zeros = {value: full_like(value, 0) for value in missing}
            target.append(op.reading(values).reading(zeros))
    outputs = tuple(None if value in absent else values.get(value, value) for value in backward.outputs)
    return dce(backward.after("specialize", target.ops, inputs=tuple(inputs), outputs=outputs))


def second_order_inputs(joint: Trace, inputs: int, gradients: Any) -> tuple[list[int], tuple[Value, ...]]:
    """The positions of the inputs, and the random numbers, that `gradient_trace` must be given."""
    # The parts of an op on empty tensors read nothing, but its gradient has a history all the same.
    ops = list(flatten(joint.ops, lambda op: draws(op) or (has_empty(op) and not has_effect(op))))
    read = {value for op in needed_ops(ops, gradients, keep_effects=False) for value in op.inputs}
    held = [position for position, value in enumerate(joint.inputs[:inputs]) if value in read]
    return held, tuple(value for op in ops if draws(op) for value in op.outputs if value in read)


def gradient_trace(
    trace: Trace,
    inputs: Sequence[bool],
    outputs: Sequence[bool],
    given: Sequence[Value],
    stops: Sequence[Value] = (),
    strides: Sequence[Shape] | None = None,
) -> tuple[Trace, list[bool]]:
    """The trace `(*given, *cotangents) -> gradients`, and which of the gradients exist.

    `given` are the inputs and the random draws that it needs. There is a gradient for each selected
    input, and then for each of `stops`: values at which the gradient is taken instead of passed on.
    `strides` are as for `vjp`.
    """
    probes = {stop: Value(stop.type) for stop in stops}

    def probe(op: Op) -> list[Value]:
        builder().append(op)
        return [prims.keep_gradient(y, probes[y]) if y in probes else y for y in op.outputs]

    # The cotangent of a stop itself is passed on, so the outputs stay.
    probed = replace(
        rewrite(trace, "probe", probe), inputs=(*trace.inputs, *probes.values()), outputs=trace.outputs
    )
    joint = vjp(probed, [*inputs, *[True] * len(probes)], outputs, strides=strides)
    originals = {probe: stop for stop, probe in probes.items()}
    gradients = substituted(joint.outputs[len(trace.outputs) :], originals)
    ops = []
    for op in flatten(joint.ops, keep=lambda op: draws(op) or not has_effect(op)):
        if not draws(op):
            ops.append(op.reading(originals))
        elif op.symbol.name.startswith(_DIFFERENTIABLE_DRAWS) and not set(op.outputs).isdisjoint(given):
            raise TracefuseError(located(f"{op.symbol} cannot be differentiated again under jit", op.line))
    cotangents = joint.inputs[len(probed.inputs) :]
    # The plain backward reads none of the other inputs, so a formula can only want their types.
    held = set(given)
    with Builder() as unheld:
        ones = {x: full_like(x, 1) for x in trace.inputs if x not in held}
    ops = [*unheld.ops, *(op.reading(ones) for op in ops)]
    result = joint.after(
        "gradients", ops, inputs=(*given, *cotangents), outputs=tuple(leaves(gradients, Value))
    )
    return dce(result, keep_effects=False), [value is not None for value in gradients]


def feeding_outputs(trace: Trace, outputs: Sequence[bool]) -> dict[int, list[int]]:
    """For each selected output that is computed from others of them, the positions of those."""
    own = {value: 1 << position for position, value in enumerate(trace.outputs) if outputs[position]}
    behind: dict[Value, int] = {}  # a bit for each output
    for op in flatten(trace.ops) if len(own) > 1 else ():
        for results, arguments in gradient_edges(op):
            bits = functools.reduce(operator.or_, (behind.get(x, 0) | own.get(x, 0) for x in arguments), 0)
            behind.update(dict.fromkeys(results, bits))
    found = {p: behind.get(value, 0) for p, value in enumerate(trace.outputs) if outputs[p]}
    ordered = sorted(found, key=lambda position: found[position].bit_count())  # each after those that feed it
    return {p: [other for other in found if found[p] >> other & 1] for p in ordered if found[p]}


def independent_groups(trace: Trace, inputs: Sequence[bool], outputs: Sequence[bool]) -> list[int]:
    """A number for each selected output; those whose histories share no op get different numbers."""
    active = descendants(trace.ops, selected(trace.inputs, inputs))
    history: Any = networkx.utils.UnionFind()
    for op in flatten(trace.ops):
        for results, arguments in gradient_edges(op):
            made = [value for value in results if value in active]
            earlier = [value for value in arguments if value in history.parents]
            # A view or cast of an input saves nothing, so it may be passed any number of times.
            if made and (earlier or not (op.symbol.kind is Kind.VIEW or op.symbol is prims.convert)):
                history.union(*made, *earlier)
    return [id(history[value]) for value, flag in zip(trace.outputs, outputs) if flag]


def unrelated_inputs(trace: Trace, signature: Signature) -> set[int]:
    """Inputs that require a gradient and get none. Backward must not go on to their graphs and free them."""
    reached = ancestors(trace.ops, selected(trace.outputs, signature.differentiable), through_none=True)
    unrelated = {i for i, x in enumerate(trace.inputs) if signature.requires_grad[i] and x not in reached}
    return unrelated if len(unrelated) < sum(signature.requires_grad) else set()
