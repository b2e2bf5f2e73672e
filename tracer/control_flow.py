"""Branches and loops: ops that take bodies as arguments.

A body reads only its inputs and the program's scalars. What the user's function closed over is `captured`,
and comes last among the inputs. A loop's body begins its inputs and its outputs with the carries, which are
dense. The loop starts from copies, so a compiled body may write over them. No result shares memory with an
argument.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .expr import Size, same
from .layout import dense_strides
from .trace import Body, Kind, Op, Symbol, TensorType, Value

Tensors = Sequence[Tensor]
Function = Callable[..., Tensors]
Values = tuple[Value, ...]
Types = tuple[TensorType, ...]


def _cond(pred: Tensor, true: Function, false: Function, captured: Tensors) -> Tensors:
    return (true if pred else false)(*captured)


def _while_loop(test: Function, body: Function, carries: Tensors, captured: Tensors) -> Tensors:
    count, carries = 0, [x.clone() for x in carries]
    while test(*carries, *captured)[0]:
        carries = body(*carries, *captured)
        count += 1
    return *carries, torch.full((), count, device=carries[0].device)


def _while_backward(
    forward: Function,
    backward: Function,
    count: Tensor,
    gradients: Tensors,
    carries: Tensors,
    captured: Tensors,
) -> Tensors:
    steps, carries, gradients = [], [x.clone() for x in carries], [x.clone() for x in gradients]
    for _ in range(int(count)):
        results = forward(*carries, *captured)
        carries = results[: len(carries)]
        steps.append(results[len(carries) :])
    while steps:
        gradients = backward(*gradients, *steps.pop(), *captured)
    return gradients


def _scan(body: Function, carries: Tensors, xs: Tensors, captured: Tensors, reverse: bool) -> Tensors:
    order = slice(None, None, -1 if reverse else 1)
    count, carries, ys = len(carries), [x.clone() for x in carries], []
    for row in zip(*[x.unbind()[order] for x in xs]):
        results = body(*carries, *row, *captured)
        carries = results[:count]
        ys.append(results[count:])
    return *carries, *[torch.stack(rows).contiguous() for rows in zip(*ys[order])]


def row_type(x: Value) -> TensorType:
    return replace(x.type, shape=x.shape[1:], strides=x.type.strides[1:])


def stack_type(y: Value, length: Size) -> TensorType:
    return TensorType((length, *y.shape), y.dtype, y.device, dense_strides((length, *y.shape)))


def is_alike(a: TensorType, b: TensorType) -> bool:
    """Whether two types agree but for their strides."""
    has_shape = len(a.shape) == len(b.shape) and all(map(same, a.shape, b.shape))
    return has_shape and (a.dtype, a.device) == (b.dtype, b.device)


def _types(values: Sequence[Value]) -> Types:
    return tuple(x.type for x in values)


def _require_alike(what: str, given: Types, expected: Sequence[Value]) -> None:
    if len(given) != len(expected) or not all(map(is_alike, given, _types(expected))):
        raise TypeError(f"{what} must be like {', '.join(map(repr, expected))}")


def _carried(body: Body, carries: Values, others: Types) -> Types:
    _require_alike(f"the arguments of {body.name}", (*_types(carries), *others), body.inputs)
    own = body.inputs[: len(carries)]
    _require_alike(f"the first results of {body.name}", _types(body.outputs[: len(carries)]), own)
    return _types(own)


def _cond_types(pred: Value, true: Body, false: Body, captured: Values) -> Types:
    for body in (true, false):
        _require_alike(f"the arguments of {body.name}", _types(captured), body.inputs)
    _require_alike(f"the results of {false.name}", _types(false.outputs), true.outputs)
    return _types(true.outputs)


def _while_types(test: Body, body: Body, carries: Values, captured: Values) -> Types:
    return *_carried(body, carries, _types(captured)), TensorType((), torch.int64, carries[0].device, ())


def _while_backward_types(forward: Body, backward: Body, count: Value, gradients: Values, *_: Any) -> Types:
    return _types(backward.inputs[: len(gradients)])


def _scan_types(body: Body, carries: Values, xs: Values, captured: Values, reverse: bool) -> Types:
    stacks = (stack_type(y, xs[0].shape[0]) for y in body.outputs[len(carries) :])
    return *_carried(body, carries, (*map(row_type, xs), *_types(captured))), *stacks


def _placeholders(*types: Any) -> Tensors:
    return tuple(
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, dtype, device, strides in types
    )


cond = Symbol("control_flow.cond", Kind.OPAQUE, _cond, _cond_types)
# Gives the last carries, and the number of iterations.
while_loop = Symbol("control_flow.while_loop", Kind.OPAQUE, _while_loop, _while_types)
# No type has the length of what a while loop would keep. So this runs `forward` for `count` iterations,
# and then `backward`, which carries the gradients, on the further results of each, from the last.
while_backward = Symbol("control_flow.while_backward", Kind.OPAQUE, _while_backward, _while_backward_types)
# Runs its body on each row of `xs`, of which there is at least one. Gives the last carries, and the
# body's further results in stacks.
scan = Symbol("control_flow.scan", Kind.OPAQUE, _scan, _scan_types)
placeholders = Symbol(
    "control_flow.placeholders",
    Kind.OPAQUE,
    _placeholders,
    lambda *types: tuple(TensorType(*t) for t in types),
)


def placeholders_for(values: Sequence[Value]) -> Values:
    """What a branch gives where the other keeps `values` for backward. Nothing reads it."""
    return placeholders(*((x.shape, x.dtype, x.device, x.type.strides) for x in values))


def parameters(op: Op) -> list[tuple[Value, Value]]:
    """The inputs of `op` that its bodies take, each with what stands for it, or its rows, in a body."""
    own = op.bodies[0].inputs
    if op.symbol is while_backward:
        own = (*op.bodies[1].inputs[: len(op.outputs)], *own)
    return list(zip(op.inputs[len(op.inputs) - len(own) :], own))


def carried(op: Op, body: Body) -> int:
    """How many of the first outputs of `body` are its first inputs in the next step."""
    if op.symbol is cond or (op.symbol is while_loop and body is op.bodies[0]):
        return 0
    if op.symbol is while_backward:
        return len(op.args[4 if body is op.bodies[0] else 3])
    return len(op.args[1 if op.symbol is scan else 2])
