"""Gives outputs the memory and the strides that they have in eager, which earlier passes do not keep."""

from collections.abc import Hashable, Sequence

from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.trace import Builder, Trace, Value


def own_outputs(trace: Trace, owners: Sequence[Hashable | None], foreign: Sequence[Value]) -> Trace:
    """Copy each output that shares memory with a `foreign` input, a constant or another owner's output.

    Outputs with the same entry in `owners` may share; one whose entry is None may share with anything.
    """
    producer = producers(trace.ops)
    taken: dict[Value, Hashable] = dict.fromkeys(foreign, object())
    taken.update({op.result: object() for op in trace.ops if op.symbol is torch_calls.constant})
    copies: dict[tuple[Value, Hashable], Value] = {}
    outputs = list(trace.outputs)
    with Builder(list(trace.ops)) as builder:
        for position, (value, owner) in enumerate(zip(trace.outputs, owners, strict=True)):
            if (
                value is not None
                and owner is not None
                and taken.setdefault(viewed(value, producer), owner) != owner
            ):
                if (value, owner) not in copies:
                    copies[value, owner] = prims.copy(
                        value, (value.type.dense() if _is_expanded(value) else value.type).strides
                    )
                outputs[position] = copies[value, owner]
    return trace.after("own outputs", builder.ops, outputs=tuple(outputs)) if copies else trace


def _is_expanded(x: Value) -> bool:
    return any(stride == 0 and size != 1 for size, stride in zip(x.shape, x.type.strides))


def exact_strides(trace: Trace, strides: Sequence[Shape]) -> Trace:
    """Give the outputs eager's strides in the dims of size 1 too, which passes treat as free."""
    outputs = list(trace.outputs)
    with Builder(list(trace.ops)) as builder:
        for position, (value, wanted) in enumerate(zip(trace.outputs, strides)):
            if value.type.strides != wanted and same_layout(value.shape, value.type.strides, wanted):
                outputs[position] = prims.conform(value, value.shape, wanted, value.dtype)
    changed = len(builder.ops) > len(trace.ops)
    return trace.after("exact strides", builder.ops, outputs=tuple(outputs)) if changed else trace
