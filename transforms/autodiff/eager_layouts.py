"""Gives the backward of attention on a GPU its cotangent with the strides that it has in eager.

cuDNN caches that backward's plan without those strides. A call with other strides than an earlier one, eager
or compiled, reads its cotangent wrongly. Our rules choose their own layouts, so eager's are found by
following torch's formulas.

The gradient of a half-precision input of four dims that has a history gets them too, as attention may have
made that input. They are a guess where the cotangent passes through an `autograd.Function` on its way from
the nearest product, or arrives with gaps while sizes vary.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.analysis import ancestors, gradient_edges, producers, viewed
from tracefuse.tracer.layout import Shape, same_layout
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_private import OpOverload
from tracefuse.tracer.trace import Builder, Op, Trace, Value, builder, flatten, leaves
from tracefuse.tracer.traits import is_attention_backward, is_fused_attention, is_library_call

from .torch_formula import recorded, torch_formula

# Their gradients are their cotangents as they come.
_PASSING = (prims.copy, prims.conform, prims.convert, prims.check, prims.watch, prims.keep_gradient)


def _is_operator(op: Op) -> bool:
    return isinstance(op.symbol.run, OpOverload)


def _steps(forward: Iterable[Op]) -> list[Op]:
    """The ops that are one node each in eager's graph."""
    return list(flatten(forward, lambda op: _is_operator(op) or op.symbol is indexing.copy_with_setitem))


def attention_outputs(forward: Iterable[Op]) -> list[Value]:
    calls = filter(is_fused_attention, flatten(forward))
    return [op.outputs[0] for op in calls if op.outputs[0].device.type != "cpu"]


def maybe_attended(inputs: Iterable[Value]) -> list[Value]:
    """Of inputs that have a history, those that cuDNN's attention may have made, as before a graph break."""
    return [x for x in inputs if x.device.type == "cuda" and x.rank == 4 and x.dtype in ops.HALVES]


def _downstream(steps: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """Values whose cotangents' layouts reach `sources`. A library call lays out its gradients by itself."""
    found = set(sources)
    for op in steps:
        if not found.isdisjoint(op.inputs) and not is_library_call(op):
            for results, arguments in gradient_edges(op):
                found.update(() if found.isdisjoint(arguments) else results)
    return found


def after_attention(trace: Trace) -> set[Value]:
    """The values whose cotangents' layouts decide that of an attention's."""
    return _downstream(_steps(trace.ops), attention_outputs(trace.ops))


def attention_cotangents(
    forward: Sequence[Op], arriving: Iterable[tuple[Value, Shape]]
) -> dict[Value, Shape]:
    return eager_strides(forward, list(arriving), attention_outputs(forward))


def eager_strides(
    forward: Sequence[Op], arriving: Sequence[tuple[Value, Shape]], wanted: Sequence[Value]
) -> dict[Value, Shape]:
    """The strides of the cotangents of `wanted`, given those that some results of `forward` get."""
    if not wanted:
        return {}
    steps = _steps(forward)
    followed, reached = _downstream(steps, wanted), ancestors(forward, [value for value, _ in arriving])
    found: dict[Value, Value] = {}

    def accumulate(value: Value, strides: Shape) -> None:
        gradient = Value(replace(value.type, strides=strides))
        found[value] = recorded(torch.add, (found[value], gradient))[0] if value in found else gradient

    with Builder():  # only the types are of use
        for value, strides in arriving:
            accumulate(value, strides)
        for op in reversed(steps):
            if followed.isdisjoint(op.inputs) or reached.isdisjoint(op.outputs):
                continue
            cotangents = [found.get(y) for y in op.outputs]
            if is_library_call(op):
                cotangents[0] = Value(op.outputs[0].type.dense())
            for value, strides in _gradient_strides(op, cotangents, followed) if any(cotangents) else ():
                accumulate(value, strides)
    return {value: found[value].type.strides for value in wanted if value in found}


def _gradient_strides(
    op: Op, cotangents: Sequence[Value | None], followed: set[Value]
) -> list[tuple[Value, Shape]]:
    if _is_operator(op):
        gradients = torch_formula(op, [x in followed for x in op.inputs], cotangents, create_graph=False)
        return [(x, g.type.strides) for x, g in zip(op.inputs, gradients) if g is not None]
    cotangent = next(filter(None, cotangents))
    arguments = (x for _, arguments in gradient_edges(op) for x in arguments if x in followed)
    return [(x, _strides_without_formula(op, x, cotangent)) for x in arguments]


def _strides_without_formula(op: Op, x: Value, cotangent: Value) -> Shape:
    if op.symbol is prims.custom_gradient:
        # Its backward was recorded for one layout. If it kept that, it is taken to keep any.
        _, inputs, _, backward = op.args
        gradient = backward.outputs[inputs.index(x)] or x
        is_same_shape = gradient.shape == x.shape
        if is_same_shape and gradient.type.strides != backward.inputs[0].type.strides:
            return gradient.type.strides
        passes = True
    elif op.symbol is indexing.copy_with_setitem:
        passes = any(leaves(op.args[1], Value))
    else:
        passes = op.symbol in _PASSING
    # What remains is a write through a view, whose gradient torch lays out like the base.
    return (cotangent.type if passes and x.shape == cotangent.shape else x.type.dense()).strides


def laid_out(cotangent: Value, strides: Shape) -> Value:
    if same_layout(cotangent.shape, cotangent.type.strides, strides):
        return cotangent
    if replace(cotangent.type, strides=strides).is_dense:
        return ops.with_strides(cotangent, strides)
    return prims.conform(cotangent, cotangent.shape, strides, cotangent.dtype)


def with_eager_layouts(
    backward: Trace,
    forward: Trace,
    arriving: Sequence[tuple[Value, Shape]],
    leaving: Mapping[int, Value],
) -> Trace:
    """Adapt `backward`, which was made for other strides, to cotangents of `forward` that have these.

    `leaving` has, by the position of their gradients, inputs whose gradients get eager's layout too.
    """
    attended, producer = attention_outputs(forward.ops), producers(backward.ops)
    wanted = eager_strides(forward.ops, arriving, [*attended, *leaving.values()])

    def rule(op: Op) -> Any:
        if not is_attention_backward(op):
            return None
        # Its operands may be results of attention too, but they come before its own output.
        outputs = [
            base for base in (viewed(x, producer) for x in op.inputs) if base in wanted and base in attended
        ]
        if not outputs:
            return None
        cotangent = laid_out(op.args[0], wanted[outputs[-1]])
        return builder().append(replace(op, args=(cotangent, *op.args[1:])))

    backward = rewrite(backward, "eager layouts", rule)
    gradients = list(backward.outputs)
    with Builder(list(backward.ops)) as target:
        for position, x in leaving.items():
            if gradients[position] is not None and x in wanted:
                gradients[position] = laid_out(gradients[position], wanted[x])
    return backward.after("eager layouts", target.ops, outputs=tuple(gradients))
