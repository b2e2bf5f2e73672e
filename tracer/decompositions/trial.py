"""Finds the ops that eager's kernel refuses although fake tensors took them, by trying the kernel."""

from typing import Any

from tracefuse.tracer.expr import Expr, hint
from tracefuse.tracer.record.real_kernels import Call, Operand, checks_values, refuses
from tracefuse.tracer.trace import Float, Kind, Op, Value, map_leaves


def _plain(x: Value | Expr | Float) -> Any:
    if isinstance(x, Expr | Float):
        return hint(x) if isinstance(x, Expr) else x.symfloat.node.hint
    shape, strides = (tuple(map(hint, sizes)) for sizes in (x.shape, x.type.strides))
    return Operand(shape, strides, x.dtype, x.device.type == "cpu")


def _call(op: Op) -> Call:
    arguments = map_leaves((op.args, op.kwargs), Value | Expr | Float, _plain)
    return Call(op.symbol.run, arguments, [*map(_plain, op.outputs)])


def eager_refuses(op: Op) -> bool:
    """Whether `op` raises on stand-in data. It is then left to torch, whose error the user gets."""
    return op.symbol.kind is not Kind.VIEW and refuses(_call(op))


def may_raise(op: Op) -> bool:
    """Whether an operator that torch runs could raise, so that it must run even if nothing reads it."""
    if op.bodies:
        return True
    call = _call(op)
    return not op.symbol.random and (checks_values(call) or refuses(call))
