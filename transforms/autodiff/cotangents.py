"""Specialises a backward trace on the cotangents that arrive."""

from collections.abc import Sequence
from dataclasses import replace

from tracefuse.tracer import ops, prims
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.trace import Builder, Trace, Value
from tracefuse.transforms.passes.simplify import dce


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
    with Builder() as builder:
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
            zeros = {value: ops.full_like(value, 0) for value in missing}
            builder.append(op.reading(values).reading(zeros))
    outputs = tuple(None if value in absent else values.get(value, value) for value in backward.outputs)
    return dce(backward.after("specialize", builder.ops, inputs=tuple(inputs), outputs=outputs))
