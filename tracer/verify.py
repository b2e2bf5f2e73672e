"""The invariants of a trace. Kernels trust them, so tests check them after every pass."""

from collections.abc import Iterable

from .errors import located
from .trace import Op, Trace, Value, leaves


class InvalidTrace(ValueError):
    """A trace breaks an invariant."""


def broken(op: Op, how: str) -> InvalidTrace:
    return InvalidTrace(located(f"{op.symbol} {how}", op.line))


def check(trace: Trace, nested: bool = True) -> None:
    """Raise `InvalidTrace` unless each value is defined once, before its use, and (if `nested`) each op's
    children compute its result from its arguments."""
    defined = _check_ops(trace.ops, trace.inputs, nested)
    for value in leaves(trace.outputs, Value):
        if value not in defined:
            raise InvalidTrace(f"the trace returns {value}, which no op defines")


def _check_ops(
    ops: Iterable[Op], given: Iterable[Value], nested: bool, parent: Op | None = None
) -> set[Value]:
    defined = set(given)
    for op in ops:
        if not isinstance(op, Op):
            raise InvalidTrace(f"the trace holds {type(op).__name__} among its ops")
        for value in op.inputs:
            if value not in defined and parent:
                raise broken(parent, f"has a stale decomposition, which reads {value}; use `op.reading`")
            if value not in defined:
                raise broken(op, f"reads {value}, which no earlier op defines")
        if not defined.isdisjoint(op.outputs):
            raise broken(op, "defines a value that is defined already")
        if nested and op.children and not _check_ops(op.children, op.inputs, True, op).issuperset(op.outputs):
            raise broken(op, "has a stale decomposition, which does not define its result")
        for body in op.bodies:
            check(body, nested and body.stage != "torch")  # a region's children are only a record
        defined.update(op.outputs)
    return defined
