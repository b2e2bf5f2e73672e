"""Pointwise operators."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tracefuse.tracer import composites, ops, prims, reference
from tracefuse.tracer.expr import Expr
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Float, Operand, TensorType, Value

from .table import decomposes


def promoted(x: Any, dtype: torch.dtype) -> Any:
    """An operand as eager's arithmetic sees it: cast to `dtype`, then widened if that is a half type."""
    if isinstance(x, Value):
        is_scalar = x.rank == 0 and x.dtype.is_floating_point
        return ops.convert(x if is_scalar else ops.convert(x, dtype), ops.compute_dtype(dtype))
    if x is None or isinstance(x, Expr | Float):
        return x
    return float(x) if dtype.is_floating_point else bool(x) if dtype == torch.bool else x


def as_tensor(x: Operand, out: TensorType) -> Value:
    return x if isinstance(x, Value) else ops.full((), x, ops.compute_dtype(out.dtype), out.device)


def _rounds_scalars(out: TensorType) -> bool:
    """On the CPU, eager rounds a scalar operand to a half type before it computes."""
    return out.dtype in ops.HALVES and out.device.type == "cpu"


def _operand(x: Any, out: TensorType) -> Any:
    if _rounds_scalars(out) and isinstance(x, int | float):
        x = reference.full((), x, out.dtype, out.device).item()
    elif _rounds_scalars(out):
        x = ops.tensor(x, out.dtype, out.device)
    return promoted(x, out.dtype)


def _scaling(combine: Callable[..., Value]) -> Callable[..., Value]:
    """The exception: a scalar that is the second operand of `mul` or `div` keeps float32's precision."""

    def rule(out: TensorType, x: Operand, y: Operand) -> Value:
        is_scalar = _rounds_scalars(out) and isinstance(y, Value) and y.rank == 0
        x, y = _operand(x, out), promoted(y, torch.float32 if is_scalar else out.dtype)
        return combine(x if isinstance(y, Value) else as_tensor(x, out), y)

    return rule


def pointwise_rule(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a formula over operands that have been promoted and broadcast."""

    def rule(out: TensorType, x: Operand, *operands: Any, **settings: Any) -> Any:
        given = [_operand(v, out) if isinstance(v, Value) else promoted(v, out.dtype) for v in (x, *operands)]
        if not any(isinstance(operand, Value) for operand in given):
            given[0] = as_tensor(given[0], out)
        return formula(*ops.broadcast(*given), **settings)

    return rule


def pointwise(*operators: Any, **options: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda formula: decomposes(*operators, **options)(pointwise_rule(formula))


_PRIMITIVES = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc neg abs bitwise_not bitwise_and bitwise_or bitwise_xor maximum minimum
    atan2 hypot copysign"""
for _name in _PRIMITIVES.split():
    pointwise(getattr(aten, _name))(getattr(prims, _name))
decomposes(aten.mul)(_scaling(ops.mul))
pointwise(aten.lgamma, torch_gradient=True)(prims.lgamma)
pointwise(aten.bitwise_left_shift, aten.__lshift__)(prims.shift_left)
pointwise(aten.bitwise_right_shift, aten.__rshift__)(prims.shift_right)
pointwise(aten.reciprocal)(lambda x: 1.0 / x)
pointwise(aten.frac)(lambda x: x - prims.trunc(x))
pointwise(aten.deg2rad)(lambda x: x * (math.pi / 180))
pointwise(aten.rad2deg)(lambda x: x * (180 / math.pi))
pointwise(aten.angle, torch_gradient=True)(
    lambda x: ops.where(ops.is_nan(x), x, ops.convert(x < 0, x.dtype) * math.pi)
)
pointwise(aten.heaviside, torch_gradient=True)(
    lambda x, at_zero: ops.where(ops.eq(x, 0), at_zero, ops.convert(x > 0, x.dtype))
)
pointwise(aten.sigmoid)(composites.sigmoid)
pointwise(aten.relu)(composites.relu)
pointwise(aten.silu)(composites.silu)
pointwise(aten.gelu)(
    lambda x, approximate="none": (composites.gelu if approximate == "none" else composites.gelu_tanh)(x)
)
pointwise(aten.sign, aten.sgn, torch_gradient=True)(lambda x: x if x.dtype == torch.bool else ops.sign(x))


def _rounding(primitive: Any) -> Callable[[Value], Value]:
    return lambda x: primitive(x) if x.dtype.is_floating_point else x


pointwise(aten.floor)(_rounding(prims.floor))
pointwise(aten.ceil)(_rounding(prims.ceil))
pointwise(aten.trunc)(_rounding(prims.trunc))
pointwise(aten.round.default)(_rounding(prims.round))


@pointwise(aten.round.decimals, torch_gradient=True)
def round_decimals(x: Value, decimals: int) -> Any:
    if not x.dtype.is_floating_point or not isinstance(decimals, int) or abs(decimals) > 30:
        return NotImplemented
    scale = 10.0 ** abs(decimals)
    return prims.round(x * scale) / scale if decimals >= 0 else prims.round(x / scale) * scale


def _ignoring_nan(choose: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, b: ops.where(ops.is_nan(a), b, ops.where(ops.is_nan(b), a, choose(a, b)))


pointwise(aten.fmax, torch_gradient=True)(_ignoring_nan(prims.maximum))
pointwise(aten.fmin, torch_gradient=True)(_ignoring_nan(prims.minimum))


@decomposes(aten.nextafter, torch_gradient=True)
def nextafter(out: TensorType, x: Value, y: Value) -> Any:
    if out.dtype in ops.HALVES:
        return NotImplemented
    return prims.nextafter(*ops.broadcast(ops.convert(x, out.dtype), ops.convert(y, out.dtype)))


def _scaled_sum(combine: Callable[..., Value], swap: bool = False) -> Callable[..., Value]:
    def rule(out: TensorType, x: Operand, y: Operand, alpha: Any = 1) -> Value:
        x, y = (y, x) if swap else (x, y)
        if alpha == 1 and all(isinstance(v, Value) and v.dtype == out.dtype for v in (x, y)):
            return combine(x, y)  # in the operands' own dtype, so that a gradient passes through untouched
        x, y = _operand(x, out), _operand(y, out)
        if alpha != 1 or not isinstance(x, Value):
            y = as_tensor(y, out)
        return combine(x, y if alpha == 1 else y * _operand(alpha, out))

    return rule


decomposes(aten.add)(_scaled_sum(ops.add))
decomposes(aten.sub)(_scaled_sum(ops.sub))
decomposes(aten.rsub)(_scaled_sum(ops.sub, swap=True))
pointwise(aten.addcmul)(lambda x, a, b, value=1: x + (a if value == 1 else a * promoted(value, x.dtype)) * b)
pointwise(aten.addcdiv)(lambda x, a, b, value=1: x + (a if value == 1 else a * promoted(value, x.dtype)) / b)


def _dividing(primitive: Any, x: Operand, y: Operand) -> Any:
    """Add the check for an integer division by zero, for which eager raises on the CPU."""
    like = x if isinstance(x, Value) else y
    assert isinstance(like, Value)
    if not like.dtype.is_floating_point and like.device.type == "cpu" and (y == 0 or not isinstance(y, int)):
        y = ops.tensor(y, like.dtype, like.device)
        y = ops.check(y, ops.ne(y, 0))
    if primitive is prims.trunc_div and like.dtype.is_floating_point:
        return composites.truncated_quotient(*ops.broadcast(x, y))
    return primitive(*ops.broadcast(x, y))


def _rounded(x: Operand, out: TensorType) -> Value:
    """An operand rounded to the result's dtype, for ops so discontinuous that the rounding matters."""
    return ops.tensor(x, out.dtype, out.device)


@decomposes(aten.div)
def div(out: TensorType, x: Operand, y: Operand, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _scaling(ops.div)(out, x, y)
    if out.dtype in ops.HALVES:
        return NotImplemented  # eager rounds each step, and differently on each device
    primitive = prims.floor_div if rounding_mode == "floor" else prims.trunc_div
    return pointwise_rule(partial(_dividing, primitive))(out, x, y)


decomposes(aten.floor_divide)(partial(div, rounding_mode="floor"))


def _modulo(primitive: Any) -> Callable[..., Value]:
    def rule(out: TensorType, x: Operand, y: Operand) -> Any:
        if out.dtype.is_floating_point:
            x, y = (ops.widen(_rounded(v, out)) for v in (x, y))
        return pointwise_rule(partial(_dividing, primitive))(out, x, y)

    return rule


decomposes(aten.remainder)(_modulo(prims.remainder))
decomposes(aten.fmod)(_modulo(prims.fmod))


@decomposes(aten.pow)
def power(out: TensorType, x: Operand, exponent: Operand) -> Any:
    is_integral = not out.dtype.is_floating_point
    if out.dtype == torch.bool or (is_integral and isinstance(exponent, int | Expr) and exponent < 0):
        return NotImplemented
    x, exponent = _operand(x, out), _operand(exponent, out)
    if isinstance(exponent, Value):
        return ops.pow(x, exponent)
    return composites.power(as_tensor(x, out), exponent)


@pointwise(aten.clamp, torch_gradient=True)
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else prims.maximum(x, low)
    return x if high is None else prims.minimum(x, high)


pointwise(aten.clamp_min, torch_gradient=True)(prims.maximum)
pointwise(aten.clamp_max, torch_gradient=True)(prims.minimum)


@decomposes(aten.linalg_cross, torch_gradient=True)
def cross(out: TensorType, x: Value, y: Value, dim: int = -1) -> Any:
    if out.dtype == torch.bool:
        return NotImplemented
    dim, (x, y) = dim % x.rank, map(ops.widen, ops.broadcast(x, y))
    if dim != x.type.order[-1]:  # whole planes are picked by their address, where parts would need masks

        def rolled(v: Value, by: int) -> Value:
            planes = prims.remainder(prims.iota(3, v.device) + by, 3)
            return ops.move_dim(prims.take(ops.move_dim(v, dim, 0), (planes,)), 0, dim)

        return rolled(x, 1) * rolled(y, 2) - rolled(x, 2) * rolled(y, 1)
    a, b = ([ops.narrow(v, dim, at, 1) for at in range(3)] for v in (x, y))
    return prims.cat(tuple(a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))), dim)


# Comparisons and logic


@cache
def _result_type(*kinds: Any) -> torch.dtype:
    return torch.result_type(
        *(torch.empty([1] * k[1], dtype=k[0], device="meta") if isinstance(k, tuple) else k() for k in kinds)
    )


def result_type(*operands: Operand) -> torch.dtype:
    numbers: dict[type, type] = {Expr: int, Float: float}
    return _result_type(
        *(
            (x.dtype, min(x.rank, 1)) if isinstance(x, Value) else numbers.get(type(x), type(x))
            for x in operands
        )
    )


def _comparison(compare: Callable[..., Value]) -> Callable[..., Value]:
    def rule(out: TensorType, x: Operand, y: Operand) -> Value:
        dtype = result_type(x, y)
        return compare(
            *(ops.convert(v, dtype) if isinstance(v, Value) else promoted(v, dtype) for v in (x, y))
        )

    return rule


decomposes(aten.eq)(_comparison(ops.eq))
decomposes(aten.ne)(_comparison(ops.ne))
decomposes(aten.lt)(_comparison(ops.lt))
decomposes(aten.le)(_comparison(ops.le))
decomposes(aten.gt)(_comparison(lambda x, y: ops.lt(y, x)))
decomposes(aten.ge)(_comparison(lambda x, y: ops.le(y, x)))
pointwise(aten.logical_not)(prims.bitwise_not)
pointwise(aten.logical_and)(prims.bitwise_and)
pointwise(aten.logical_or)(prims.bitwise_or)
pointwise(aten.logical_xor)(prims.bitwise_xor)
decomposes(aten.isnan)(lambda out, x: ops.is_nan(x))
decomposes(aten.signbit)(lambda out, x: prims.signbit(x) if x.dtype.is_floating_point else x < 0)


def _infinity_test(test: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda out, x: test(x) if x.dtype.is_floating_point else ops.full((), False, torch.bool, x.device)


decomposes(aten.isinf)(_infinity_test(lambda x: ops.eq(prims.abs(x), math.inf)))
decomposes(aten.isposinf)(_infinity_test(lambda x: ops.eq(x, math.inf)))
decomposes(aten.isneginf)(_infinity_test(lambda x: ops.eq(x, -math.inf)))


@decomposes(aten.where.self)
def where(out: TensorType, condition: Value, a: Value, b: Value) -> Value:
    return ops.where(ops.convert(condition, torch.bool), ops.convert(a, out.dtype), ops.convert(b, out.dtype))


@decomposes(aten.masked_fill)
def masked_fill(out: TensorType, x: Value, mask: Value, fill: Operand) -> Any:
    return (
        ops.where(mask, ops.tensor(fill, out.dtype, out.device), x)
        if fits(fill, out.dtype)
        else NotImplemented
    )


def fits(fill: Operand, dtype: torch.dtype) -> bool:
    """False where eager may refuse to store this number in `dtype`."""
    if isinstance(fill, complex):
        return dtype.is_complex and fits(fill.real, dtype) and fits(fill.imag, dtype)
    dtype = dtype.to_real()
    if not isinstance(fill, int | float) or dtype == torch.bool:
        return True
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min <= fill <= limits.max or (dtype.is_floating_point and not math.isfinite(fill))
