"""Constants that a program makes on the CPU and uses on a GPU, such as `torch.tensor(0.0)` or a mask."""

from dataclasses import replace
from typing import Any

import torch

from tracefuse.tracer import prims
from tracefuse.tracer.trace import Kind, Op, Value, builder, map_leaves, substituted

_MOST_OPS = 64  # behind one constant
_PLAIN_VIEWS = (prims.broadcast, prims.reshape, prims.permute, prims.narrow)


def made_on(device: torch.device, arguments: Any) -> Any:
    """`arguments` with each such constant made again on `device`, where it fuses and needs no transfer."""

    def again(x: Value) -> Value:
        values: dict[Value, Value] = {}
        for op in _recipe(x) if x.device.type == "cpu" else ():
            args = map_leaves(substituted(op.args, values), torch.device, lambda _: device)
            result = Value(replace(op.result.type, device=device))
            values[op.result] = builder().add(op.symbol, args, {}, result)
        return values.get(x, x)

    return arguments if device.type == "cpu" else map_leaves(arguments, Value, again)


def _recipe(x: Value) -> list[Op]:
    """The primitives that make `x` from nothing, in order; none if it is made otherwise."""
    ops: dict[Op, None] = {}

    def follow(value: Value, depth: int) -> bool:
        op = builder().producers.get(value)
        if op is None or op in ops:
            return op is not None
        is_pure = op.symbol.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT) and op.symbol is not prims.check
        if depth + len(ops) >= _MOST_OPS or not (is_pure or op.symbol in _PLAIN_VIEWS):
            return False
        is_made = all(follow(operand, depth + 1) for operand in op.inputs)
        ops[op] = None
        return is_made

    return list(ops) if follow(x, 0) else []
