"""Puts the `custom_gradient`s of `subclass_gradients.py`, which are recorded late, where they belong."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tracefuse.tracer import prims
from tracefuse.tracer.errors import UnsupportedContext
from tracefuse.tracer.trace import Builder, Op, Value, flatten
from tracefuse.tracer.traits import has_effect


@dataclass(frozen=True)
class Node:
    order: int  # in which autograd made it
    ops: list[Op]  # the last is its `custom_gradient`, as yet without residuals
    markers: list[Op]  # that define its plain results until then


def splice(builder: Builder, nodes: list[Node], inputs: Iterable[Value]) -> None:
    """The nodes keep their order, and each comes no later than its plain results."""
    waiting = sorted(nodes, key=lambda node: -node.order)
    places = {marker: node for node in nodes for marker in node.markers}
    known, ops = set(inputs), []

    def add(op: Op) -> None:
        ops.append(op)
        known.update(y for part in flatten([op]) for y in part.outputs)

    def add_up_to(order: float) -> None:
        while waiting and waiting[-1].order <= order:
            *blanks, op = waiting.pop().ops
            for blank in blanks:
                add(blank)
            add(_closed(op, known, builder.producers))
            builder.producers.update(dict.fromkeys(op.outputs, ops[-1]))

    for op in builder.ops:
        if op not in places:
            add(op)
        elif op is places[op].markers[-1]:
            add_up_to(places[op].order)
    add_up_to(float("inf"))
    builder.ops[:] = ops


def _closed(op: Op, known: set[Value], producers: dict[Value, Op]) -> Op:
    """`op` with its residuals. A view that is first taken later, or in another node, is taken again."""
    raw, targets, _, backward = op.args
    defined, body = set(backward.inputs), []
    residuals: dict[Value, None] = {}
    refusal = UnsupportedContext("the backward of a tensor subclass needs a later value", op.line)

    def need(value: Value) -> None:
        if value in defined:
            return
        if value in known:
            residuals[value] = None
            return
        maker = producers.get(value)
        if maker is None or has_effect(maker) or maker.symbol is prims.custom_gradient:
            raise refusal
        take(maker)

    def take(part: Op) -> None:
        for value in part.inputs:
            need(value)
        body.append(part)
        defined.update(part.outputs)

    if not known.issuperset(targets):
        raise refusal
    for part in backward.ops:
        take(part)
    for value in backward.outputs:
        need(value)
    backward = replace(backward, inputs=(*backward.inputs, *residuals), ops=tuple(body))
    return replace(op, args=(raw, targets, tuple(residuals), backward))
