"""Gives the backward of attention on a GPU its cotangent with the strides that it has in eager.

cuDNN caches that backward's plan without those strides. A call with other strides than an earlier one, eager
or compiled, reads its cotangent wrongly. Our rules choose their own layouts, so eager's are found by
following torch's formulas.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import ancestors, gradient_edges, producers, viewed
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import Builder, Op, Trace, Value, builder, flatten
from tracefuse.tracer.traits import is_attention_backward, is_fused_attention, is_library_call

from .torch_formula import recorded, torch_formula


def _is_operator(op: Op) -> bool:
    return isinstance(op.symbol.run, OpOverload)


def _is_gpu_attention(op: Op) -> bool:
    return is_fused_attention(op) and op.outputs[0].device.type != "cpu"


def _downstream(operators: Iterable[Op]) -> set[Value]:
    """Values whose cotangents' layouts reach attention. A library call lays out its gradients by itself."""
    found: set[Value] = set()
    for op in operators:
        if _is_gpu_attention(op):
            found.add(op.outputs[0])
        elif not found.isdisjoint(op.inputs) and not is_library_call(op):
            for results, arguments in gradient_edges(op):
                found.update(() if found.isdisjoint(arguments) else results)
    return found


def layouts_reach_attention(trace: Trace) -> bool:
    """Whether attention's cotangent depends on how those of the outputs are laid out."""
    return not _downstream(flatten(trace.ops, _is_operator)).isdisjoint(trace.outputs)


def attention_cotangents(
    forward: Sequence[Op], arriving: Iterable[tuple[Value, Shape]]
) -> dict[Value, Shape]:
    """The strides of the cotangent of each attention's output, given those of some results of `forward`."""
    operators, arriving = list(flatten(forward, _is_operator)), list(arriving)
    followed = _downstream(operators)
    if not followed:
        return {}
    reached = ancestors(forward, [value for value, _ in arriving])
    found: dict[Value, Value] = {}

    def accumulate(value: Value, strides: Shape) -> None:
        gradient = Value(replace(value.type, strides=strides))
        found[value] = recorded(torch.add, (found[value], gradient))[0] if value in found else gradient

    with Builder():  # only the types are of use
        for value, strides in arriving:
            accumulate(value, strides)
        for op in reversed(operators):
            if followed.isdisjoint(op.inputs) or reached.isdisjoint(op.outputs):
                continue
            cotangents = [found.get(y) for y in op.outputs]
            if is_library_call(op):
                cotangents[0] = Value(op.outputs[0].type.dense())
            for value, strides in _gradient_strides(op, cotangents, followed) if any(cotangents) else ():
                accumulate(value, strides)
    outputs = (op.outputs[0] for op in operators if _is_gpu_attention(op))
    return {value: found[value].type.strides for value in outputs if value in found}


def _gradient_strides(
    op: Op, cotangents: Sequence[Value | None], followed: set[Value]
) -> list[tuple[Value, Shape]]:
    if _is_operator(op):
        gradients = torch_formula(op, [x in followed for x in op.inputs], cotangents, create_graph=False)
        return [(x, g.type.strides) for x, g in zip(op.inputs, gradients) if g is not None]
    # A marker, a copy or an assignment of ours, which keeps the layout of its cotangent.
    like = next(filter(None, cotangents)).type
    arguments = (x for _, arguments in gradient_edges(op) for x in arguments if x in followed)
    return [(x, (like if x.shape == like.shape else like.dense(x.shape)).strides) for x in arguments]


def laid_out(cotangent: Value, strides: Shape) -> Value:
    if same_layout(cotangent.shape, cotangent.type.strides, strides):
        return cotangent
    if replace(cotangent.type, strides=strides).is_dense:
        return ops.with_strides(cotangent, strides)
    return prims.conform(cotangent, cotangent.shape, strides, cotangent.dtype)


def with_eager_layouts(backward: Trace, forward: Trace, arriving: Iterable[tuple[Value, Shape]]) -> Trace:
    """Adapt `backward`, which was made for other strides, to cotangents of `forward` that have these."""
    wanted, producer = attention_cotangents(forward.ops, arriving), producers(backward.ops)

    def rule(op: Op) -> Any:
        if not is_attention_backward(op):
            return None
        # Its operands may be results of attention too, but they come before its own output.
        outputs = [base for base in (viewed(x, producer) for x in op.inputs) if base in wanted]
        if not outputs:
            return None
        cotangent = laid_out(op.args[0], wanted[outputs[-1]])
        return builder().append(replace(op, args=(cotangent, *op.args[1:])))

    return rewrite(backward, "eager layouts", rule)
