"""Transforms that look on and change no result: a NaN finder, and ranges for torch's profiler."""

import functools
import math
import threading
from typing import Any

import torch
from torch import Tensor

from tracefuse.tracer import prims
from tracefuse.tracer.errors import NonFiniteError, located
from tracefuse.tracer.printing import type_text
from tracefuse.tracer.rewrite import everywhere, rewrite
from tracefuse.tracer.torch_private import _profiler_enabled
from tracefuse.tracer.trace import (
    Kind,
    Op,
    Symbol,
    Trace,
    Value,
    builder,
    flatten,
    leaves,
)
from tracefuse.tracer.traits import has_gradient

from .authoring.editing import watch, watch_gradient
from .interface import Transform


class find_nans(Transform):
    """Raise `NonFiniteError` at the first op, forward or backward, that gives a NaN or makes an infinity.

    An infinity that the program spells out passes, as does the -inf of a mask. With `inf=False` all do.

    Every op's result is stored and looked at, so the program is slower than eager. A backward with
    `create_graph=True` is not checked, and one that the program runs itself is reported as part of its
    forward.
    """

    exact = True

    def __init__(self, inf: bool = True) -> None:
        self.inf = inf

    def __call__(self, trace: Trace) -> Trace:
        return everywhere(self._watched, trace)

    def _watched(self, trace: Trace) -> Trace:
        unset: set[Value] = set()
        returned, given = set(trace.outputs), set(trace.inputs)
        # An infinity that only becomes an integer or a condition, as in T5's position buckets, is harmless.
        felt = set(_floats(trace.outputs))
        for op in reversed(trace.ops):
            felt.update(() if felt.isdisjoint(op.outputs) else _floats(op.inputs))

        def rule(op: Op) -> list[Value]:
            is_view = _only(op, Kind.VIEW)
            if is_view and op.symbol is not prims.custom_gradient:
                builder().append(op)
            else:
                check = functools.partial(self.check_gradient, f"the backward of {_name(op)} gives", op)
                builder().append(op.reading({x: watch_gradient(check, x) for x in _floats(op.inputs)}))
            # Memory from `torch.empty` holds anything, for as long as parts of it are only moved about.
            only_moves = _only(op, Kind.VIEW, Kind.MOVEMENT, prims.copy)
            if "empty" in op.symbol.name or (only_moves and not unset.isdisjoint(op.inputs)):
                unset.update(op.outputs)
            elif is_view:
                given.update(() if given.isdisjoint(op.inputs) else op.outputs)
            elif results := _floats(op.outputs):
                inf = self.inf and not felt.isdisjoint(results)
                watch(functools.partial(self.check_result, op, given, inf), results, _floats(op.inputs))
            check = functools.partial(self.check_gradient, f"the result of {_name(op)} is given", op)
            return [watch_gradient(check, y) if y in returned and has_gradient(y) else y for y in op.outputs]

        return rewrite(trace, "find nans", rule)

    def check_result(self, op: Op, given: set[Value], inf: bool, results: Any, operands: Any) -> None:
        """`given` are the trace's inputs and their views, which no check has seen."""
        for result in (result for result in results if not result.isfinite().all()):
            faults = {value: fault for value, x in zip(_floats(op.inputs), operands) if (fault := _fault(x))}
            is_mask = result.is_floating_point() and not result.isposinf().any()
            is_meant = _spells_infinity(op) or (faults and (is_mask or given.isdisjoint(faults)))
            if result.isnan().any() or (inf and not is_meant):
                notes = (
                    f"{x.name or 'an operand'} ({type_text(x.type)}) holds {f}" for x, f in faults.items()
                )
                cause = f"; {' and '.join(notes)}" if faults else ", from finite operands"
                raise NonFiniteError(located(f"forward: {_name(op)} gives {_fault(result)}{cause}", op.line))

    def check_gradient(self, event: str, op: Op, gradient: Tensor) -> None:
        if not gradient.isfinite().all() and (self.inf or gradient.isnan().any()):
            raise NonFiniteError(located(f"backward: {event} a gradient with {_fault(gradient)}", op.line))


def _only(op: Op, *allowed: Kind | Symbol) -> bool:
    return all(part.symbol.kind in allowed or part.symbol in allowed for part in flatten([op]))


def _name(op: Op) -> str:
    return "an autograd.Function" if op.symbol is prims.custom_gradient else op.symbol.name


def _floats(values: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(filter(has_gradient, dict.fromkeys(values)))


def _spells_infinity(op: Op) -> bool:
    constants = leaves((op.args, op.kwargs), float | Tensor)
    return any(math.isinf(x) if isinstance(x, float) else x.isinf().any() for x in constants)


def _fault(x: Tensor) -> str:
    for name, bad in (("NaN", x.isnan()), ("inf", x.isinf())):
        if count := int(bad.sum()):
            return f"{name} in {count} of {x.numel()} elements, first at {bad.nonzero()[0].tolist()}"
    return ""


class profiler_ranges(Transform):
    """Give each kernel and library call a range in torch's profiler, named for it and the user's line."""

    def executed(self, trace: Trace, phase: str) -> Trace:
        ops = []
        for op in trace.ops:
            if op.outputs and op.symbol.kind is not Kind.VIEW:
                label = f"{phase} {op.symbol}" + (f" ({op.line})" if op.line else "")
                ops.append(Op(_mark, (label,), {}, None))
            ops.append(op)
        return trace.after("profiler ranges", [*ops, Op(_mark, (None,), {}, None)])


class _Open(threading.local):
    range: Any = None


_open = _Open()


def _next_range(label: str | None) -> None:
    if _open.range is not None:
        _open.range.__exit__(None, None, None)
        _open.range = None
    if label is not None and _profiler_enabled():
        _open.range = torch.profiler.record_function(label).__enter__()


# Ends the range that is open, and begins another. Like a view, it computes nothing.
_mark = Symbol("profiler_range", Kind.VIEW, _next_range)
