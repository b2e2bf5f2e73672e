"""Keeps the errors that eager raises for bad operands, where the result is not wholly used.

A kernel checks an index when it follows it, so it misses those of the elements that it never computes.
Such a result is computed in full, as in eager.
"""

from collections.abc import Iterator, Sequence

from tracefuse.tracer import prims
from tracefuse.tracer.decompositions.trial import may_raise
from tracefuse.tracer.layout import inverse
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, flatten, leaves

# Does nothing, but needs its arguments in memory.
keep = Symbol("bounds_checks.keep", Kind.VIEW, lambda *values: None)

Dims = frozenset[int]
_LOOPS = (Kind.REDUCTION, Kind.SCAN, Kind.SCATTER)


def keep_checks(trace: Trace) -> Trace:
    return _keep_faults(_keep_torch_errors(trace))


def _keep_torch_errors(trace: Trace) -> Trace:
    """An operator that is left to torch, and that could raise, runs even if nothing reads its result."""
    live, result = set(leaves(trace.outputs, Value)), []
    for op in reversed(trace.ops):
        is_dead = bool(op.outputs) and live.isdisjoint(op.outputs)
        is_empty = bool(op.outputs) and all(0 in y.shape for y in op.outputs)  # what reads it needs no data
        if (is_dead or is_empty) and any(
            leaf.symbol.kind is Kind.OPAQUE and may_raise(leaf) for leaf in flatten([op])
        ):
            result.append(Op(keep, op.outputs, {}, None, op.line))
            is_dead = False
        live.update(() if is_dead else op.inputs)
        result.append(op)
    return trace.after("keep errors", reversed(result)) if len(result) > len(trace.ops) else trace


def _keep_faults(trace: Trace) -> Trace:
    ops = list(flatten(trace.ops))
    if not any(map(_checked, ops)):
        return trace
    positional, foreign = _origins(trace, ops)
    # For each value that is needed, the dims along which some reader may skip elements.
    skipped: dict[Value, Dims] = dict.fromkeys(leaves(trace.outputs, Value), frozenset())

    def is_missed(op: Op) -> bool:
        checked = _checked(op)
        if foreign.isdisjoint(checked):
            return False
        if op.result not in skipped:
            return True
        return op.symbol is not prims.put and any(dim < checked[0].rank for dim in skipped[op.result])

    result: list[Op] = []
    for op in reversed(trace.ops):
        parts = list(flatten([op]))[::-1]
        whole = all(skipped.get(value) == frozenset() for value in op.outputs)
        _pass_back(parts, skipped, positional)
        if not whole and any(map(is_missed, parts)):
            result.append(Op(keep, op.outputs, {}, None, op.line, checkpoint=op.checkpoint))
            skipped.update(dict.fromkeys(op.outputs, frozenset()))
            _pass_back(parts, skipped, positional)
        result.append(op)
    return trace.after("keep checks", reversed(result)) if len(result) > len(trace.ops) else trace


def _checked(op: Op) -> Sequence[Value]:
    if op.symbol in (prims.take, prims.put):
        return op.args[1]
    return op.args[1:] if op.symbol is prims.check else ()


def _origins(trace: Trace, ops: list[Op]) -> tuple[set[Value], set[Value]]:
    """The values that follow from positions alone, and those that may hold any number of the caller's."""
    positional: set[Value] = set()
    foreign = set(trace.inputs)
    for op in ops:
        if op.symbol.kind is not Kind.OPAQUE and positional.issuperset(op.inputs):
            positional.update(op.outputs)
        # A choice between positions, as in an argmax, is a position whatever decides it.
        sources = {prims.where: op.args[1:], prims.put: op.args[::2], prims.take: op.args[:1]}
        if op.symbol.kind is Kind.OPAQUE or not foreign.isdisjoint(
            leaves(sources.get(op.symbol, op.inputs), Value)
        ):
            foreign.update(op.outputs)
    return positional, foreign


def _pass_back(ops: list[Op], skipped: dict[Value, Dims], positional: set[Value]) -> None:
    for op in ops:
        if not op.outputs or not skipped.keys().isdisjoint(op.outputs):
            for value, dims in _reads(op, skipped.get(op.outputs[0]) if op.outputs else None, positional):
                skipped[value] = min(skipped.get(value, dims), dims, key=lambda d: (len(d), -sum(d)))


def _reads(op: Op, skipped: Dims | None, positional: set[Value]) -> Iterator[tuple[Value, Dims]]:
    """Each input of `op`, and the dims along which it may not be read in full."""
    symbol, skipped = op.symbol, skipped or frozenset()
    for position, value in enumerate(op.inputs):
        everywhere = frozenset(range(value.rank))
        if symbol.kind is Kind.OPAQUE or symbol.kind in _LOOPS:
            yield value, frozenset()
        elif symbol is prims.where and op.args[0] in positional:
            yield value, everywhere
        elif symbol is prims.narrow or (symbol is prims.overlay and position == 0):
            yield value, skipped | {op.args[1 if symbol is prims.narrow else 2]}
        elif symbol is prims.take:
            yield value, everywhere & skipped if position else everywhere
        elif symbol is prims.permute:
            yield value, frozenset(dim for dim, to in enumerate(inverse(op.args[1])) if to in skipped)
        elif symbol is prims.reshape:
            yield value, everywhere if skipped else skipped
        else:
            yield value, skipped if symbol.infer else everywhere
