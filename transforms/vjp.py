"""Reverse-mode differentiation: from a trace to one joint trace of ordinary ops."""

from collections.abc import Sequence
from typing import Any

from ..tracer import ops, prims
from ..tracer.decompositions import rule_for
from ..tracer.decompositions.borrowed import BORROWED
from ..tracer.decompositions.driver import without_hidden_values
from ..tracer.trace import Builder, Op, Trace, Value, flatten, leaves, substituted
from .torch_formula import torch_formula
from .vjp_rules import RULES


def vjp(trace: Trace, inputs: Sequence[bool] | None = None, outputs: Sequence[bool] | None = None) -> Trace:
    """The trace `(*inputs, *cotangents) -> (*outputs, *gradients)`.

    There is a cotangent for each output that `outputs` selects, and a gradient for each input that
    `inputs` selects: None if no output depends on it. By default both select every float tensor.
    """
    sources = _selected(trace.inputs, inputs)
    results = _selected(trace.outputs, outputs)
    varying = set(sources)
    tape = []
    for op in flatten(trace.ops, keep=_is_differentiated_whole):
        if op.symbol is not prims.stop_gradient and not varying.isdisjoint(op.inputs):
            varying.update(filter(_has_gradient, op.outputs))
            tape.append(op)

    cotangents = tuple(Value(result.type.dense(), "cotangent") for result in results)
    gradients: dict[Value, Value] = {}

    def accumulate(value: Any, gradient: Any) -> None:
        if isinstance(value, tuple | list):
            for pair in zip(value, gradient or ()):
                accumulate(*pair)
        elif gradient is not None and isinstance(value, Value) and value in varying:
            gradient = ops.convert(ops.sum_to(gradient, value.shape), value.dtype)
            gradients[value] = gradients[value] + gradient if value in gradients else gradient

    with Builder(list(trace.ops)) as builder:
        accumulate(results, cotangents)
        for op in reversed(tape):
            if not any(output in gradients for output in op.outputs):
                continue
            builder.line = op.line
            if op.symbol in RULES:
                arriving = substituted(op.result, {output: gradients.get(output) for output in op.outputs})
                accumulate(op.args, RULES[op.symbol](arriving, op.result, *op.args))
            else:
                wanted = [value in varying for value in op.inputs]
                accumulate(op.inputs, torch_formula(op, wanted, [gradients.get(v) for v in op.outputs]))
        # Laid out like their inputs, or autograd would copy them into `.grad`.
        found = [
            ops.with_strides(gradients[x], x.type.dense().strides) if x in gradients else None
            for x in sources
        ]
    returned = (*trace.outputs, *found)
    joint = without_hidden_values(builder.ops, returned)
    return trace.after("vjp", joint, inputs=(*trace.inputs, *cotangents), outputs=returned)


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Value) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _selected(values: Sequence[Any], mask: Sequence[bool] | None) -> list[Value]:
    chosen = map(_has_gradient, values) if mask is None else mask
    return list(leaves([value for value, flag in zip(values, chosen, strict=True) if flag], Value))


def _is_differentiated_whole(op: Op) -> bool:
    if op.symbol in RULES:
        return True
    decomposition = rule_for(op.symbol)
    return (
        decomposition.torch_gradient
        if decomposition
        else getattr(op.symbol.run, "overloadpacket", None) in BORROWED
    )
