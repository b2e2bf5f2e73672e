"""Expands the derivatives and `vmap`s that a program takes itself, which the recorder has only marked.

One pass in order meets the innermost first. Each becomes ordinary ops, which the next one transforms in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import ancestors
from tracefuse.tracer.errors import Unsupported
from tracefuse.tracer.rewrite import inline_escaping, rewrite
from tracefuse.tracer.trace import Builder, Op, Trace, Value, builder, flatten, leaves, substituted
from tracefuse.tracer.traits import is_collective

from .jvp import push_forward
from .vjp import pull_back
from .vmap import batch

_STARTS = (prims.watch, prims.example)
_IDENTITIES = (prims.watch, prims.stop_tangent)


@dataclass
class _Expansion:
    differentiated: set[Value]  # the values that a derivative is taken through
    escaped: set[Value] = field(default_factory=set)  # values of one example, after their `vmap` has ended


def has_markers(trace: Trace) -> bool:
    return any(op.symbol in _RULES or op.symbol in _STARTS for op in trace.ops)


def expand_markers(trace: Trace) -> Trace:
    """Work out what the markers of a decomposed trace ask for."""
    values: dict[Value, Value] = {}
    starts: dict[Value, int] = {}  # where each was defined
    expansion = _Expansion(_differentiated(trace))
    with Builder() as target:
        for op in trace.ops:
            op = op.reading(values)
            if not expansion.escaped.isdisjoint(op.inputs):
                raise _escape(op)
            if op.symbol not in _RULES:
                starts.update(dict.fromkeys(op.outputs if op.symbol in _STARTS else (), len(target.ops)))
                target.append(op)
                continue
            start = min((starts.get(x, 0) for x in op.args[1]), default=len(target.ops))
            found = _RULES[op.symbol](op, start, expansion)
            target.follow(op)
            values.update(
                (old, ops.with_strides(new, old.type.strides)) for old, new in zip(op.outputs, found)
            )
    outputs = substituted(trace.outputs, values)
    if not expansion.escaped.isdisjoint(leaves(outputs, Value)):
        raise _escape(trace.ops[-1])
    return _without_identities(trace.after("function transforms", target.ops, outputs=outputs))


def _differentiated(trace: Trace) -> set[Value]:
    if any(op.symbol is prims.push_forward for op in trace.ops):  # a tangent passes where a gradient stops
        return {y for op in trace.ops for y in op.outputs}
    roots = [y for op in trace.ops if op.symbol is prims.pull_back for y in op.args[0]]
    return ancestors(trace.ops, [*roots, *leaves(trace.outputs, Value)])


def _escape(op: Op) -> Unsupported:
    return Unsupported(
        "a batched tensor leaves vmap by a write, or as an output whose out_dims is None", op.line
    )


def _pulled_back(op: Op, start: int, expansion: _Expansion) -> list[Value]:
    roots, sources, cotangents, required = op.args
    create_graph = not expansion.differentiated.isdisjoint(op.outputs)
    found = pull_back(builder().ops[start:], sources, roots, cotangents, create_graph)
    if any(flag and g is None for g, flag in zip(found, required)):
        raise Unsupported("whether a gradient is None shows only once it has been worked out", op.line)
    return [g or ops.full_like(y, 0) for g, y in zip(found, op.outputs)]


def _taken_from(start: int, results: Sequence[Value]) -> list[Op]:
    scope = inline_escaping(builder().ops[start:], results)
    if collective := next(filter(is_collective, flatten(scope)), None):
        raise Unsupported("jvp or vmap meets a collective", collective.line)
    del builder().ops[start:]
    return scope


def _pushed_forward(op: Op, start: int, expansion: _Expansion) -> list[Value]:
    results, sources, given, strict = op.args
    tangents = push_forward(_taken_from(start, results), dict(zip(sources, given)))
    if strict and any(y not in tangents for y in results):
        raise Unsupported("with strict=True, an output of jvp is independent of the inputs", op.line)
    return [tangents.get(y) or ops.full_like(y, 0) for y in results]


def _stacked(op: Op, start: int, expansion: _Expansion) -> list[Value]:
    results, examples, size, randomness = op.args
    scope = _taken_from(start, results)
    markers = {op for op in scope if op.symbol is prims.example and op.result in examples}
    given = {marker.result: marker.args[0] for marker in markers}
    batched = batch([op for op in scope if op not in markers], given, size, randomness)
    expansion.escaped.update(batched)
    return [batched.get(y) or ops.expand(y, (size, *y.shape)) for y in results]


_RULES = {prims.pull_back: _pulled_back, prims.push_forward: _pushed_forward, prims.stack_examples: _stacked}


def with_watched_sources(trace: Trace) -> Trace:
    """Mark the intermediates whose gradients are wanted, as decomposing may merge equal values."""
    wanted = {x for op in trace.ops if op.symbol is prims.pull_back for x in op.args[1]}
    wanted -= {*trace.inputs, *(op.result for op in trace.ops if op.symbol is prims.watch)}
    if not wanted:
        return trace

    def rule(op: Op) -> list[Value]:
        builder().append(op)
        return [prims.watch(y) if y in wanted else y for y in op.outputs]

    opened = trace.after(trace.stage, inline_escaping(trace.ops, [*wanted, *trace.outputs]))
    return rewrite(opened, trace.stage, rule)


def _without_identities(trace: Trace) -> Trace:
    trace = trace.after(trace.stage, inline_escaping(trace.ops, trace.outputs))
    return rewrite(
        trace, trace.stage, lambda op: op.args[0] if op.symbol in _IDENTITIES else None, descend=True
    )
