"""Gives outputs memory of their own again, after passes that treat equal tensors as one."""

from collections.abc import Hashable, Sequence

from tracefuse.tracer import prims, torch_calls
from tracefuse.tracer.trace import Builder, Trace, Value, producers, viewed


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
