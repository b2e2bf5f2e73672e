"""Cuts a trace where the set of outputs that depend on it changes.

Each segment becomes one node of autograd's graph, so an output has edges only to what it was computed from.
A program that returns one loss is one segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracefuse.tracer import prims
from tracefuse.tracer.analysis import descendants, gradient_edges, reach, selected, union
from tracefuse.tracer.rewrite import inline_escaping
from tracefuse.tracer.trace import Builder, Op, Trace, Value, flatten, leaves

from .eager_layouts import attention_cotangents
from .vjp import is_differentiated_whole, pull_back


@dataclass(frozen=True, eq=False)
class Segment:
    reach: int  # a bit for each output of the trace that depends on it
    ops: list[Op]
    inputs: list[Value]  # that get a gradient: the trace's inputs, or outputs of earlier segments
    outputs: list[Value]  # that get a cotangent: the trace's outputs first, then what later segments read


def with_distinct_outputs(trace: Trace, differentiable: Sequence[bool]) -> Trace:
    """Decomposing may have merged an output with an input or with another, and each has its own gradient."""
    seen, outputs = set(trace.inputs), []
    with Builder(list(trace.ops)) as target:
        for value, flag in zip(trace.outputs, differentiable):
            outputs.append(prims.keep_gradient(value, value) if flag and value in seen else value)
            seen.add(value)
    return replace(trace, ops=tuple(target.ops), outputs=tuple(outputs))


def cut(trace: Trace, requires_grad: Sequence[bool], differentiable: Sequence[bool]) -> list[Segment]:
    """The segments, each after those that it reads."""
    parts = list(flatten(trace.ops, keep=is_differentiated_whole))
    sources, results = selected(trace.inputs, requires_grad), selected(trace.outputs, differentiable)
    active = descendants(parts, sources, keep=lambda op: True)
    roots = [y if flag else None for y, flag in zip(trace.outputs, differentiable)]
    bits = reach(parts, roots, backward=True, keep=lambda op: True)
    members: dict[int, list[Op]] = {}
    home: dict[Value, int] = {}
    for op in parts:
        mask = union(bits[y] for y in op.outputs if y in active)
        if mask:
            members.setdefault(mask, []).append(op)
            home.update(dict.fromkeys(op.outputs, mask))
    for y in results:  # one that has lost its gradient in a decomposition still needs a node
        members.setdefault(home.setdefault(y, bits[y]), [])

    inputs: dict[int, dict[Value, None]] = {mask: {} for mask in members}
    outputs: dict[int, dict[Value, None]] = {mask: {} for mask in members}
    for y in results:
        outputs[home[y]][y] = None
    for mask, ops in members.items():
        for x in (x for op in ops for _, arguments in gradient_edges(op) for x in arguments):
            if x in active and home.get(x) != mask:
                inputs[mask][x] = None
                if x in home:
                    outputs[home[x]][x] = None
    place = {x: position for position, x in enumerate(sources)}
    return [
        Segment(mask, members[mask], sorted(inputs[mask], key=lambda x: place.get(x, -1)), [*outputs[mask]])
        for mask in sorted(members, key=int.bit_count, reverse=True)
    ]


def uncut(trace: Trace, requires_grad: Sequence[bool], differentiable: Sequence[bool]) -> list[Segment]:
    """The whole trace as one segment, for tools that want one backward function."""
    sources, results = selected(trace.inputs, requires_grad), selected(trace.outputs, differentiable)
    return [Segment(-1, list(trace.ops), sources, results)]


def joint_trace(trace: Trace, segments: Sequence[Segment]) -> Trace:
    """`(*inputs, *cotangents) -> (*outputs, *gradients)`, with those of one segment after another."""
    inputs, outputs = list(trace.inputs), list(trace.outputs)
    ends = {y for part in segments for y in part.outputs}.intersection(trace.outputs)
    layouts = attention_cotangents(trace.ops, [(y, y.type.dense().strides) for y in outputs if y in ends])
    with Builder(list(trace.ops)) as target:
        for part in segments:
            cotangents = [Value(y.type.dense(), "cotangent") for y in part.outputs]
            inputs += cotangents
            outputs += pull_back(
                part.ops, part.inputs, part.outputs, cotangents, False, True, layouts=layouts
            )
    ops = inline_escaping(target.ops, outputs)
    return trace.after("vjp", ops, inputs=tuple(inputs), outputs=tuple(outputs))


def backwards_of(backward: Trace, segments: Sequence[Segment]) -> list[Trace]:
    """The share of each segment in the backward of their joint trace, with the saved values that it reads."""
    count = len(backward.inputs) - sum(len(part.outputs) for part in segments)
    saved, remaining, gradients = (
        backward.inputs[:count],
        iter(backward.inputs[count:]),
        iter(backward.outputs),
    )
    cotangents = [[next(remaining) for _ in part.outputs] for part in segments]
    owner = {value: at for at, values in enumerate(cotangents) for value in values}
    own: list[list[Op]] = [[] for _ in segments]
    recomputed: dict[Value, Op] = {}
    for op in backward.ops:
        at = next((owner[x] for x in op.inputs if x in owner), None)
        if at is None:
            recomputed.update(dict.fromkeys(op.outputs, op))
        else:
            own[at].append(op)
            owner.update(dict.fromkeys(op.outputs, at))

    order = {op: position for position, op in enumerate(backward.ops)}
    found = []
    for part, ops, given in zip(segments, own, cotangents):
        outputs = tuple(next(gradients) for _ in part.inputs)
        pending, read = [*leaves(outputs, Value), *(x for op in ops for x in op.inputs)], set()
        while pending:
            value = pending.pop()
            if value not in read and value in recomputed:
                ops.append(recomputed[value])
                pending += ops[-1].inputs
            read.add(value)
        inputs = (*(x for x in saved if x in read), *given)
        found.append(
            backward.after(
                backward.stage, sorted(set(ops), key=order.__getitem__), inputs=inputs, outputs=outputs
            )
        )
    return found
