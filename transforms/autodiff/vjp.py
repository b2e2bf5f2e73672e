"""Reverse-mode differentiation: from a trace to one joint trace of ordinary ops."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import dependents, descendants, selected
from tracefuse.tracer.decompositions.table import takes_torch_gradient
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.layout import Shape
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.trace import (
    Builder,
    Op,
    Trace,
    Value,
    builder,
    flatten,
    inline,
    leaves,
    map_leaves,
    substituted,
)
from tracefuse.tracer.traits import draws, has_effect, has_empty
from tracefuse.transforms.passes.overlap import held_back

from . import control_flow
from .eager_layouts import attention_cotangents, laid_out
from .torch_formula import torch_formula
from .vjp_rules import RULES


def vjp(
    trace: Trace,
    inputs: Sequence[bool] | None = None,
    outputs: Sequence[bool] | None = None,
    create_graph: bool = True,
) -> Trace:
    """The trace `(*inputs, *cotangents) -> (*outputs, *gradients)`.

    There is a cotangent for each output that `outputs` selects, and a gradient for each input that
    `inputs` selects: None if no output depends on it. By default both select every float tensor.
    Without `create_graph` the gradients may be cheaper, and must not be differentiated again.
    """
    sources = selected(trace.inputs, inputs)
    results = selected(trace.outputs, outputs)
    cotangents = tuple(Value(y.type.dense(), "cotangent") for y in results)
    with Builder(list(trace.ops)) as target:
        found = pull_back(trace.ops, sources, results, cotangents, create_graph, as_backward=True)
    returned = (*trace.outputs, *found)
    joint = inline_escaping(target.ops, returned)
    return trace.after("vjp", joint, inputs=(*trace.inputs, *cotangents), outputs=returned)


def pull_back(
    earlier: Sequence[Op],
    sources: Sequence[Value],
    results: Sequence[Value],
    cotangents: Sequence[Value],
    create_graph: bool,
    as_backward: bool = False,
    tied: Container[Value] = (),
    layouts: Mapping[Value, Shape] | None = None,
) -> list[Value | None]:
    """Add the gradients of `sources` to the trace being built, whose `earlier` ops made `results` from them.

    `as_backward` says that they will be split off, to run once some of the cotangents have arrived.
    The cotangent of a value in `tied` gets an edge to that value, along which a second derivative is zero.
    `layouts` are those of `attention_cotangents`, where `earlier` is only a part of the program.
    """
    parts = list(flatten(earlier, keep=is_differentiated_whole))
    active = descendants(parts, sources, keep=lambda op: True)
    tape = [op for op in parts if not active.isdisjoint(op.inputs) and op.symbol is not prims.stop_gradient]

    gradients: dict[Value, Value] = {}
    recomputed: dict[int, dict[Value, Value]] = {}  # for each checkpointed call

    def accumulate(value: Any, gradient: Any) -> None:
        if isinstance(value, tuple | list):
            for pair in zip(value, gradient or ()):
                accumulate(*pair)
        elif gradient is not None and isinstance(value, Value) and value in active:
            total = ops.convert(ops.sum_to(gradient, value.shape), value.dtype)
            is_constant = 0 in gradient.shape and gradient.shape != value.shape
            gradient = _tied(total, [gradient], []) if create_graph and is_constant else total
            gradients[value] = gradients[value] + gradient if value in gradients else gradient

    if layouts is None:
        layouts = attention_cotangents(
            earlier, [(y, g.type.strides) for y, g in zip(results, cotangents) if g]
        )
    target = builder()
    accumulate(results, cotangents)
    for op in reversed(tape):
        if not any(output in gradients for output in op.outputs):
            continue
        target.follow(op)
        for y in op.outputs:
            if y in tied and y in gradients:
                gradients[y] = ops.where(ops.full((), False, torch.bool, y.device), y, gradients[y])
            if y in layouts and y in gradients:
                gradients[y] = laid_out(gradients[y], layouts[y])
        arriving = [gradients.get(value) for value in op.outputs]
        with target.nested() as added:
            arguments, found = _pulled_back(op, arriving, active, create_graph)
        if as_backward:
            if any(map(draws, flatten(added))):  # only autograd's own order gives eager's numbers
                raise Unsupported("a backward draws random numbers", op.line)
            added = held_back(added, arriving)
        elif op.checkpoint is not None:
            if op.checkpoint not in recomputed:
                inside = [part for part in parts if part.checkpoint == op.checkpoint]
                recomputed[op.checkpoint] = _computed_again(inside, arriving)
            added = [new.reading(recomputed[op.checkpoint]) for new in added]
        target.ops += added
        is_telling = (as_backward and len(results) > 1) or (create_graph and has_empty(op))
        accumulate(arguments, _tied(found, arriving, added) if is_telling else found)
    # Laid out like their inputs, or autograd would copy them into `.grad`.
    return [
        ops.with_strides(gradients[x], x.type.dense().strides) if x in gradients else None for x in sources
    ]


def _computed_again(parts: list[Op], arriving: list[Value | None]) -> dict[Value, Value]:
    """Repeat a checkpointed call once a cotangent has arrived, where no later pass will cut the trace."""
    drawn = {y for op in parts if has_effect(op) for y in op.outputs}
    parts = [op for op in parts if not has_effect(op)]
    made = dict.fromkeys(y for op in parts for y in op.outputs)
    given = tuple(dict.fromkeys(x for op in parts for x in op.inputs if x not in made))
    # `after` keeps these ops from being merged with the first ones, or moved up to them.
    held = [x if x in drawn else ops.after(x, *filter(None, arriving)) for x in given]
    return dict(zip(made, inline(Trace("checkpoint", given, tuple(parts), tuple(made)), held)))


def _pulled_back(
    op: Op, arriving: list[Value | None], active: set[Value], create_graph: bool
) -> tuple[Any, Any]:
    """The arguments of `op` and their gradients, by a rule of ours or else by torch's formula."""
    if op.bodies:
        return control_flow.pulled_back(op, arriving, active, create_graph)
    if op.symbol in RULES:
        cotangents = substituted(op.result, dict(zip(op.outputs, arriving)))
        if (found := RULES[op.symbol](cotangents, op.result, *op.args)) is not NotImplemented:
            return op.args, found
    return op.inputs, torch_formula(op, [value in active for value in op.inputs], arriving, create_graph)


def _tied(gradients: Any, arriving: list[Value | None], added: list[Op]) -> Any:
    """Make constant gradients, such as the zeros of `floor` or of an empty slice, depend on a cotangent.

    As in eager, they are then absent if it never arrives, and a second derivative reaches it.
    """
    dependent = dependents(flatten(added), leaves(arriving, Value))
    anchor = next((g for g in leaves(arriving, Value) if not g.dtype.is_complex), None)

    def tie(gradient: Value) -> Value:
        if gradient in dependent or anchor is None or anchor.device != gradient.device:
            return gradient
        corner = prims.sum(anchor, tuple(range(anchor.rank))) if 0 in anchor.shape else anchor
        for dim in range(corner.rank):
            corner = ops.narrow(corner, dim, 0, 1)
        never = ops.full((), False, torch.bool, anchor.device)
        return ops.where(never, ops.convert(ops.reshape(corner, ()), gradient.dtype), gradient)

    return map_leaves(gradients, Value, tie)


def is_differentiated_whole(op: Op) -> bool:
    return op.symbol in RULES or takes_torch_gradient(op)
