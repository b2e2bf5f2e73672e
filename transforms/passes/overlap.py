"""Where collectives run: in backward if they belong there, and beside the work that does not need them."""

from collections.abc import Iterable

from tracefuse.tracer.ops import after
from tracefuse.tracer.trace import Builder, Kind, Op, Trace, Value
from tracefuse.tracer.traits import has_product, is_collective, is_wait


def held_back(ops: list[Op], cotangents: Iterable[Value | None]) -> list[Op]:
    """Keep the collectives of a backward formula in backward, even those that read no cotangent."""
    if not any(map(is_collective, ops)):
        return ops
    anchors = tuple(filter(None, cotangents))
    later = set(anchors)
    with Builder() as builder:
        for op in ops:
            if is_collective(op) and later.isdisjoint(op.inputs):
                builder.follow(op)
                op = op.reading({op.inputs[0]: after(op.inputs[0], *anchors)})
                later.update(op.inputs)
            if not later.isdisjoint(op.inputs):
                later.update(op.outputs)
            builder.append(op)
    return builder.ops


def overlapped(trace: Trace) -> Trace:
    """Start each collective once its input exists, and wait for it only where its result is first read."""
    ops: list[Op] = []
    started: set[Value] = set()
    delayed: dict[Value, list[Op]] = {}  # a wait and the views of its result, under each of their values

    def release(values: Iterable[Value]) -> None:
        for waiting in filter(None, map(delayed.get, values)):
            ops.extend(waiting)
            waiting.clear()

    for op in trace.ops:
        if is_wait(op) and op.inputs[0] in started:
            release(op.inputs)
            delayed[op.inputs[0]] = delayed[op.outputs[0]] = [op]
        elif op.symbol.kind is Kind.VIEW and len(op.inputs) == 1 and delayed.get(op.inputs[0]):
            waiting = delayed[op.inputs[0]]
            waiting.append(op)
            delayed.update(dict.fromkeys(op.outputs, waiting))
        else:
            release(op.inputs)
            if is_collective(op) and not is_wait(op):
                started.update(op.outputs)
                _start_early(op, ops)
            else:
                ops.append(op)
    release(delayed)
    return trace.after(trace.stage, ops)


def _start_early(start: Op, ops: list[Op]) -> None:
    """Move a collective up, with the views and the one matrix product that it needs.

    It passes no wait, or all results would be held at once.
    """
    moved, passed, needed = [start], [], set(start.inputs)
    while ops and ops[-1].outputs and not is_collective(ops[-1]):
        if needed.isdisjoint(ops[-1].outputs):
            passed.append(ops.pop())
        elif ops[-1].symbol.kind is Kind.VIEW or (has_product(ops[-1]) and not any(map(has_product, moved))):
            moved.append(ops.pop())
            needed.update(moved[-1].inputs)
        else:
            break
    ops += reversed([*passed, *moved])
