"""Backward for the cotangents that arrive, and gradients that can be differentiated again."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tracefuse.tracer import prims
from tracefuse.tracer.errors import TracefuseError, located
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.ops import full_like
from tracefuse.tracer.rewrite import dce, inline_escaping, needed_ops, rewrite
from tracefuse.tracer.trace import Builder, Op, Trace, Value, builder, flatten, leaves
from tracefuse.tracer.traits import draws, has_effect, has_empty

from .eager_layouts import attention_cotangents
from .segments import Segment
from .vjp import pull_back

# Torch gives these a second derivative of zeros, where others without one, such as `clamp`, give None.
_PIECEWISE_LINEAR = re.compile(
    r"aten\.(abs|relu|leaky_relu|threshold|hardtanh|hardshrink|softshrink|nll_loss(2d)?_forward"
    r"|\w*(max|avg)_pool\w+|(reflection|replication)_pad\w+)\."
)
# Torch's random operators whose results have a gradient, so that their draws cannot be held apart.
_DIFFERENTIABLE_DRAWS = (
    "control_flow.",
    "aten.native_dropout",
    "aten.rrelu",
    "rrelu",
    "aten._standard_gamma",
    "aten._sample_dirichlet",
)


def specialize(
    backward: Trace, strides: Sequence[Shape | None], wanted: Sequence[bool] | None = None
) -> Trace:
    """`strides` has an entry for each cotangent (the last inputs): None if it is absent.

    Whatever follows from absent cotangents alone is dropped, as autograd would never run it.
    Computing it from zeros instead would turn `0 * inf` into NaN. So is what only leads to gradients that are
    not `wanted`.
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
    if wanted is not None:
        outputs = tuple(value if flag else None for value, flag in zip(outputs, wanted))
    trace = backward.after("specialize", target.ops, inputs=tuple(inputs), outputs=outputs)
    return dce(trace, keep_effects=wanted is None)


def _flat_results(trace: Trace) -> set[Value]:
    def is_flat(op: Op) -> bool:
        return _PIECEWISE_LINEAR.match(op.symbol.name) is not None

    return {op.outputs[0] for op in flatten(trace.ops, keep=is_flat) if is_flat(op)}


def second_order_inputs(trace: Trace, joint: Trace) -> tuple[list[int], tuple[Value, ...]]:
    """The positions of the inputs, and the random numbers, that `gradient_trace` must be given."""
    # The parts of an op on empty tensors read nothing, but its gradient has a history all the same.
    ops = list(flatten(joint.ops, lambda op: draws(op) or (has_empty(op) and not has_effect(op))))
    ends = [*joint.outputs[len(trace.outputs) :], *_flat_results(trace)]
    needed = needed_ops((op for op in ops if not draws(op)), ends, keep_effects=False)
    read = {value for op in needed for value in op.inputs}
    held = [position for position, value in enumerate(trace.inputs) if value in read]
    return held, tuple(value for op in ops if draws(op) for value in op.outputs if value in read)


def gradient_trace(
    trace: Trace,
    segment: Segment,
    strides: Sequence[Shape | None],
    wanted: Sequence[bool] | None,
    given: Sequence[Value],
    links: Sequence[Value],
) -> tuple[Trace, list[bool]]:
    """The trace `(*given, *links, *cotangents) -> gradients` of a segment, and which of the gradients exist.

    It starts again from `given`: inputs and random draws. `links` are outputs that the caller holds. They are
    computed again too, but a second derivative goes to the caller's tensors, and on from there.
    `strides` and `wanted` are as for `specialize`.
    """
    arriving = {y: layout for y, layout in zip(segment.outputs, strides) if layout is not None}
    cotangents = [Value(replace(y.type, strides=layout), "cotangent") for y, layout in arriving.items()]
    tied, layouts = _flat_results(trace), attention_cotangents(trace.ops, arriving.items())
    with Builder(list(trace.ops)) as target:
        gradients = pull_back(segment.ops, segment.inputs, [*arriving], cotangents, True, True, tied, layouts)
    if wanted is not None:
        gradients = [g if flag else None for g, flag in zip(gradients, wanted)]
    ops, held = [], set(given)
    for op in flatten(
        inline_escaping(target.ops, gradients), keep=lambda op: draws(op) or not has_effect(op)
    ):
        if not draws(op):
            ops.append(op)
        elif op.symbol.name.startswith(_DIFFERENTIABLE_DRAWS) and not held.isdisjoint(op.outputs):
            raise TracefuseError(located(f"{op.symbol} cannot be differentiated again under jit", op.line))
    # The plain backward reads none of the other inputs and draws, so a formula can only want their types.
    drawn = [y for op in flatten(trace.ops, keep=draws) if draws(op) for y in op.outputs]
    with Builder() as unheld:
        ones = {x: full_like(x, 1) for x in (*trace.inputs, *drawn) if x not in held}
    stand_ins = {y: Value(y.type) for y in links}

    def link(op: Op) -> list[Value]:
        builder().append(op)
        return [prims.keep_gradient(y, stand_ins[y]) if y in stand_ins else y for y in op.outputs]

    result = trace.after(
        "gradients",
        [*unheld.ops, *(op.reading(ones) for op in ops)],
        inputs=(*given, *stand_ins.values(), *cotangents),
        outputs=tuple(leaves(gradients, Value)),
    )
    result = dce(rewrite(result, "gradients", link), keep_effects=False)
    return result, [value is not None for value in gradients]
