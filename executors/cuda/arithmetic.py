"""Arithmetic in fewer instructions: a division by a number, and functions whose result becomes a half type.

The choice is made on the whole program, so a value that backward recomputes has the bits of forward's.

A division by a number becomes a multiplication, as in eager on CUDA, unless the quotient is then rounded to
an integer or the reciprocal would not be a normal number.
"""

from collections.abc import Callable, Container

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Float, Kind, Op, Operand, Symbol, Trace, Value, leaves
from tracefuse.transforms.passes.rewrites import made_by

_STEPS = {prims.floor, prims.ceil, prims.trunc, prims.round, prims.floor_div, prims.remainder, prims.fmod}


def cheaper_arithmetic(trace: Trace, claimed: Container[Op]) -> Trace:
    own = {op.result for op in trace.ops if op in claimed}
    exact, stepped = _needed_in_full(trace, claimed), _rounded_to_integers(trace)

    def rule(op: Op) -> Value | None:
        if op.symbol not in _APPROXIMATIONS or op.result not in own or op.result in stepped:
            return None
        if op.symbol is prims.div and not isinstance(op.args[1], Value):
            return _times_reciprocal(*op.args)
        may_approximate = op.result.dtype == torch.float32 and op.result not in exact
        return _APPROXIMATIONS[op.symbol](*op.args) if may_approximate else None

    return rewrite(trace, "cheaper arithmetic", rule)


def _times_reciprocal(x: Value, divisor: Operand) -> Value | None:
    """As eager divides by a number on CUDA: the reciprocal is taken in float64, and then rounded."""
    if x.dtype not in (torch.float32, torch.float64):
        return None
    if isinstance(divisor, Expr | Float):
        return x * ops.convert(1.0 / ops.full((), divisor, torch.float64, x.device), x.dtype)
    assert isinstance(divisor, int | float)
    tiny = torch.finfo(x.dtype).tiny
    return x * (1 / divisor) if tiny <= abs(divisor) <= 1 / tiny else None


def _approximate_quotient(x: Operand, divisor: Value) -> Value:
    terms = made_by(prims.add, divisor)
    is_logistic = 1 in terms and any(made_by(prims.approx_exp, term) for term in terms)
    if not is_logistic:
        return prims.approx_div(x, divisor)
    reciprocal = prims.approx_reciprocal(divisor)
    return reciprocal if x == 1 else reciprocal * x


_APPROXIMATIONS: dict[Symbol, Callable[..., Value]] = {
    prims.exp: prims.approx_exp,
    prims.tanh: prims.approx_tanh,
    prims.div: _approximate_quotient,
}


def _is_step(op: Op) -> bool:
    if op.symbol is prims.convert:
        return op.result.dtype in ops.FLOAT8 or not op.result.dtype.is_floating_point
    return op.symbol in _STEPS


def _needed_in_full(trace: Trace, claimed: Container[Op]) -> set[Value]:
    """The values that reach a result, torch, or a comparison without being rounded to a half type first."""
    found = set(leaves(trace.outputs, Value))
    for op in reversed(trace.ops):
        if (
            op not in claimed
            or not op.result.dtype.is_floating_point
            or (op.result in found and op.result.dtype not in ops.HALVES)
        ):
            found.update(op.inputs)
    return found


def _rounded_to_integers(trace: Trace) -> set[Value]:
    """The values that elementwise ops lead to a rounding to integers, where one bit can make a whole step."""
    found: set[Value] = set()
    for op in reversed(trace.ops):
        is_elementwise = op.symbol.kind in (Kind.ELEMENTWISE, Kind.VIEW)
        if _is_step(op) or (is_elementwise and not found.isdisjoint(op.outputs)):
            found.update(x for x in op.inputs if x.dtype.is_floating_point)
    return found
