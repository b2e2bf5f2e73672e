"""Puts the checks of a write's indices, and the reads of the old values, ahead of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import producers, viewed
from tracefuse.tracer.rewrite import needed_ops
from tracefuse.tracer.trace import Builder, Kind, Op, Trace, Value, leaves
from tracefuse.tracer.traits import is_matmul

from .bounds_checks import keep
from .versions import Fuses, Version, Window

in_range = replace(keep, name="in_range")  # stands for a check until `checks_first` has placed it


def checks_first(trace: Trace, fuses: Fuses) -> Trace:
    """Check at the very start, and at once, all indices that follow from the inputs by plain arithmetic.

    The writes after the last step that may fail then need no journal.
    """
    known = set(trace.inputs)
    for op in trace.ops:
        if fuses(op) and op.symbol.kind is not Kind.SCATTER and known.issuperset(op.inputs):
            known.update(op.outputs)
    early = [op.args[0] for op in trace.ops if op.symbol is in_range and op.args[0] in known]
    with Builder(needed_ops(trace.ops, early, keep_effects=False)) as target:
        moved = set(target.ops)

        def require(conditions: Sequence[Value]) -> None:
            is_valid = reduce(ops.bitwise_and, conditions)
            target.add(keep, (prims.check(is_valid, is_valid),), {}, None)

        for device in dict.fromkeys(x.device for x in early):
            target.follow(target.ops[-1])
            require([x for x in early if x.device == device])
        for op in trace.ops:
            if op.symbol is not in_range:
                target.ops += [] if op in moved else [op]
            elif op.args[0] not in known:
                target.follow(op)
                require(op.args)
    return trace.after("writes", target.ops)


def reads_first(trace: Trace, fuses: Fuses) -> Trace:
    """Store what is read from a tensor before a write and used after it, or fusion would delay the read."""
    producer = producers(trace.ops)
    last_use: dict[Value, float] = {x: at for at, op in enumerate(trace.ops) for x in op.inputs}
    last_use |= dict.fromkeys(leaves(trace.outputs, Value), len(trace.ops))
    readers: dict[Value, list[Value]] = {op.args[0]: [] for op in trace.ops if op.symbol is prims.write}
    sources = {x: {x} for x in readers}
    copies: dict[Value, Value] = {}
    with Builder() as target:
        for at, op in enumerate(trace.ops):
            target.follow(op)
            if op.symbol is prims.write and (base := op.args[0]) in readers:
                own = {*op.args[3]} if _reads_in_step(op, readers[base], producer) else {*op.inputs[1:]}
                late = [x for x in readers.pop(base) if last_use.get(x, 0) > at or x in own]
                views = [x for x in late if viewed(x, producer) is base]
                lasting = [x for x in views if last_use[x] > at]
                is_cheaper = sum(x.type.nbytes for x in late) < base.type.nbytes
                if late and is_cheaper and last_use[base] == at and all(x.type.is_dense for x in lasting):
                    copies |= {x: prims.copy(x, x.type.dense().strides) for x in views if x not in copies}
                    stored = dict.fromkeys(copies.get(x) or viewed(x, producer) for x in late)
                    target.add(keep, tuple(stored), {}, None)
            elif (
                op.outputs
                and (op.symbol.kind is Kind.VIEW or fuses(op) or is_matmul(op))
                and op.symbol.kind is not Kind.SCATTER
            ):
                read = {base for x in op.inputs for base in sources.get(x, ()) if base in readers}
                for y in op.outputs:
                    sources[y] = sources.get(y, set()) | read
                    for base in read:
                        readers[base].append(y)
            target.append(op.reading(copies))
    return trace.after("writes", target.ops, outputs=tuple(copies.get(y, y) for y in trace.outputs))


def _reads_in_step(write: Op, readers: Collection[Value], producer: Mapping[Value, Op]) -> bool:
    """Whether each element of a slice is computed from no other one of the tensor, as in `x[1:] += y`."""
    base, _, place, indices, updates, *_ = write.args
    wanted, first = Window(Version(base), *place), Window.whole(Version(base))

    def window_of(x: Value) -> Window | None:
        op = producer.get(x)
        if x is base or op is None or op.symbol not in (prims.permute, prims.narrow, prims.reshape):
            return first if x is base else None
        return (inner := window_of(op.args[0])) and inner.through(op)

    def without_ones(window: Window) -> Any:
        return window.offset, [pair for pair in zip(window.shape, window.strides) if pair[0] != 1]

    pending, seen, reading = [updates], set(), {base, *readers}
    while pending and not indices:
        if (x := pending.pop()) in reading and x not in seen:
            seen.add(x)
            if (window := window_of(x)) is not None:
                if without_ones(window) != without_ones(wanted):
                    return False
            elif producer[x].symbol.kind is Kind.ELEMENTWISE or producer[x].symbol is prims.reshape:
                pending += producer[x].inputs
            else:
                return False
    return not indices
