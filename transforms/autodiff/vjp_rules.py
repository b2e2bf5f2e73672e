"""Gradient rules: `rule(g, out, *args)` gives a gradient, or None, for each of the leading arguments.

A rule is the mathematics in ordinary ops, so it can be differentiated again. What is saved for
backward, and what is recomputed, is decided later. NotImplemented asks for torch's formula.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tracefuse.tracer import composites, indexing, ops, prims, recurrence
from tracefuse.tracer.expr import Size
from tracefuse.tracer.layout import Shape, inverse
from tracefuse.tracer.trace import Operand, Scalar, Symbol, Trace, Value, inline

from .torch_formula import recorded

Gradients = Sequence[Any]
RULES: dict[Symbol, Callable[..., Gradients]] = {prims.after: lambda g, *_: [g]}


def vjp_rule(*symbols: Symbol) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    def register(rule: Callable[..., Gradients]) -> Callable[..., Gradients]:
        RULES.update(dict.fromkeys(symbols, rule))
        return rule

    return register


def _like(g: Value, x: Operand) -> Value:
    return x if isinstance(x, Value) else ops.full_like(g, x)


# Elementwise: `(g, y, x)` for y = f(x).

_UNARY: dict[Symbol, Callable[[Value, Value, Value], Value]] = {
    prims.neg: lambda g, y, x: -g,
    prims.abs: lambda g, y, x: g * ops.sign(x),
    prims.exp: lambda g, y, x: g * y,
    prims.exp2: lambda g, y, x: g * y * math.log(2),
    prims.expm1: lambda g, y, x: g * (y + 1.0),
    prims.log: lambda g, y, x: g / x,
    prims.log2: lambda g, y, x: g / (x * math.log(2)),
    prims.log10: lambda g, y, x: g / (x * math.log(10)),
    prims.log1p: lambda g, y, x: g / (x + 1.0),
    prims.sqrt: lambda g, y, x: g / (2.0 * y),
    prims.rsqrt: lambda g, y, x: -0.5 * g * (y * y * y),
    prims.sin: lambda g, y, x: g * prims.cos(x),
    prims.cos: lambda g, y, x: g * -prims.sin(x),
    prims.tan: lambda g, y, x: g * (1.0 + y * y),
    prims.asin: lambda g, y, x: g * prims.rsqrt(1.0 - x * x),
    prims.acos: lambda g, y, x: g * -prims.rsqrt(1.0 - x * x),
    prims.atan: lambda g, y, x: g / (x * x + 1.0),
    prims.sinh: lambda g, y, x: g * prims.cosh(x),
    prims.cosh: lambda g, y, x: g * prims.sinh(x),
    prims.tanh: lambda g, y, x: g * (1.0 - y * y),
    prims.asinh: lambda g, y, x: g * prims.rsqrt(x * x + 1.0),
    prims.acosh: lambda g, y, x: g * prims.rsqrt(x * x - 1.0),
    prims.atanh: lambda g, y, x: g / (1.0 - x * x),
    prims.erf: lambda g, y, x: g * (2 / math.sqrt(math.pi) * prims.exp(-(x * x))),
    prims.erfc: lambda g, y, x: g * (-2 / math.sqrt(math.pi) * prims.exp(-(x * x))),
    composites.sigmoid: lambda g, y, x: g * (1.0 - y) * y,
    composites.relu: lambda g, y, x: ops.where(y <= 0, 0, g),
}
for _symbol, _derivative in _UNARY.items():
    RULES[_symbol] = lambda g, y, x, derivative=_derivative: [derivative(g, y, x)]  # type: ignore[misc]

vjp_rule(prims.floor, prims.ceil, prims.trunc, prims.round)(lambda g, y, x: [ops.full_like(g, 0)])
vjp_rule(prims.floor_div, composites.truncated_quotient)(lambda g, y, a, b: [ops.full_like(g, 0)] * 2)
vjp_rule(prims.convert, prims.copy, prims.check, prims.conform)(lambda g, *_: [g])
vjp_rule(prims.broadcast)(lambda g, *_: [g])  # the driver adds every gradient up to its input's shape
vjp_rule(prims.add)(lambda g, y, a, b: [g, g])
vjp_rule(prims.sub)(lambda g, y, a, b: [g, -g])
vjp_rule(prims.mul)(lambda g, y, a, b: [g * b, g * a])
vjp_rule(prims.div)(lambda g, y, a, b: [g / b, -g * (y / b)])
vjp_rule(prims.remainder)(lambda g, y, a, b: [g, -g * prims.floor_div(a, b)])
vjp_rule(prims.fmod)(lambda g, y, a, b: [g, -g * prims.trunc(prims.div(a, b))])
vjp_rule(prims.hypot)(lambda g, y, a, b: [g * (a / y), g * (b / y)])
vjp_rule(prims.copysign)(
    lambda g, y, a, b: [g * ops.where(ops.eq(_like(g, a), 0), 0, y / a), ops.full_like(g, 0)]
)
vjp_rule(prims.where)(
    lambda g, y, condition, a, b: [None, ops.where(condition, g, 0), ops.where(condition, 0, g)]
)
vjp_rule(prims.maximum)(lambda g, y, a, b: [_unless_beaten(g, a, b), _unless_beaten(g, b, a)])
vjp_rule(prims.minimum)(lambda g, y, a, b: [_unless_beaten(g, b, a), _unless_beaten(g, a, b)])


def _unless_beaten(g: Value, a: Operand, b: Operand) -> Value:
    """The gradient of a maximum: zero where a < b, half of `g` in a tie, else `g`."""
    return ops.where(ops.lt(a, b), 0, ops.where(ops.eq(a, b), g * 0.5, g))


@vjp_rule(prims.atan2)
def atan2(g: Value, y: Value, a: Operand, b: Operand) -> Gradients:
    a, b = _like(g, a), _like(g, b)
    square = a * a + b * b
    scale = ops.where(ops.eq(square, 0), 0, g / square)
    return [scale * b, -scale * a]


@vjp_rule(prims.pow)
def power(g: Value, y: Value, base: Operand, exponent: Operand) -> Gradients:
    base, exponent = _like(g, base), _like(g, exponent)
    by_base = ops.where(ops.eq(exponent, 0), 0, g * (exponent * ops.pow(base, exponent - 1.0)))
    return [by_base, g * ops.where(ops.eq(base, 0) & (exponent >= 0), 0, y * prims.log(base))]


@vjp_rule(composites.power)
def power_of_number(g: Value, y: Value, x: Value, exponent: Scalar) -> Gradients:
    if exponent == -0.5:  # `x ** -1.5` from the result, with its values at -0 and -inf
        return [-0.5 * g * ops.where(x <= -math.inf, 0, prims.abs(y * y * y))]
    if isinstance(exponent, int | float):
        return [g * (exponent * composites.power(x, exponent - 1)) if exponent else ops.full_like(g, 0)]
    varying = ops.full((), exponent, x.dtype, x.device)
    return [ops.where(ops.eq(varying, 0), 0, g * (varying * composites.varying_power(x, varying - 1.0)))]


@vjp_rule(composites.silu)
def silu(g: Value, y: Value, x: Value) -> Gradients:
    gate = composites.sigmoid(x)
    return [g * gate * (1.0 + x * (1.0 - gate))]


@vjp_rule(composites.gelu)
def gelu(g: Value, y: Value, x: Value) -> Gradients:
    density = prims.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return [g * (composites.normal_cdf(x) + x * density)]


@vjp_rule(composites.gelu_tanh)
def gelu_tanh(g: Value, y: Value, x: Value) -> Gradients:
    gate, scale = composites.gelu_gate(x), 2 * composites.GELU_SCALE
    slope = scale + 3 * scale * composites.GELU_CUBIC * (x * x)
    return [g * (gate + x * (gate * (1.0 - gate)) * slope)]


# Markers

vjp_rule(prims.watch, prims.stop_tangent)(lambda g, y, x: [g])
vjp_rule(prims.keep_gradient)(lambda g, y, new, old: [None, g])


def _or_zeros(gradients: Sequence[Value | None], outputs: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(ops.full_like(y, 0) if g is None else g for g, y in zip(gradients, outputs))


@vjp_rule(prims.custom_gradient)
def custom_gradient(
    gs: Any, ys: Any, outputs: Any, inputs: Any, residuals: Any, backward: Trace
) -> Gradients:
    cotangents = [
        ops.with_strides(g, slot.type.strides) for g, slot in zip(_or_zeros(gs, ys), backward.inputs)
    ]
    return [None, inline(backward, (*cotangents, *ys, *residuals))]


# Moving elements

vjp_rule(prims.reshape)(lambda g, y, x, shape: [ops.reshape(g, x.shape)])
vjp_rule(prims.permute)(lambda g, y, x, dims: [ops.permute(g, inverse(dims))])
vjp_rule(prims.flip)(lambda g, y, x, dims: [prims.flip(g, dims)])
vjp_rule(prims.narrow)(
    lambda g, y, x, dim, start, length, step: [ops.slice_scatter(ops.full_like(x, 0), g, dim, start, step)]
)
vjp_rule(prims.cat)(
    lambda g, y, parts, dim: [composites.split(g, tuple(part.shape[dim] for part in parts), dim)]
)
vjp_rule(composites.split)(lambda gs, ys, x, sizes, dim: [prims.cat(_or_zeros(gs, ys), dim)])
vjp_rule(prims.take)(lambda g, y, x, indices: [indexing.put(ops.full_like(x, 0), indices, g, "sum")])


@vjp_rule(prims.overlay)
def overlay(g: Value, y: Value, x: Value, patch: Value, dim: int, start: Size, step: Size) -> Gradients:
    return [
        ops.slice_scatter(g, ops.full_like(patch, 0), dim, start, step),
        ops.narrow(g, dim, start, patch.shape[dim], step),
    ]


@vjp_rule(indexing.copy_with_setitem, indexing.masked_assign)
def copy_with_setitem(g: Value, y: Value, x: Value, index: tuple[Any, ...], value: Operand) -> Gradients:
    """What was overwritten gets nothing. As in eager, each value at a repeated index gets the gradient."""
    by_value = indexing.sum_assigned(g, index, value.shape) if isinstance(value, Value) else None
    return [indexing.copy_with_setitem(g, index, 0), None, by_value]


@vjp_rule(indexing.masked_sum)
def masked_sum(g: Value, y: Value, x: Value, index: tuple[Any, ...], shape: Shape) -> Gradients:
    return [indexing.masked_add(ops.full_like(x, 0), index, g)]


vjp_rule(indexing.masked_add)(
    lambda g, y, x, index, value: [g, None, indexing.masked_sum(g, index, value.shape)]
)


@vjp_rule(prims.put)
def put(g: Value, y: Value, x: Value, indices: tuple[Value, ...], updates: Value, combine: str) -> Gradients:
    if combine == "set":  # as for `copy_with_setitem`
        return [prims.put(g, indices, ops.full_like(updates, 0), "set"), None, prims.take(g, indices)]
    return [g, None, prims.take(g, indices)] if combine == "sum" else NotImplemented


@vjp_rule(composites.pick)
def pick(g: Value, y: Value, x: Value, dim: int, index: Value) -> Gradients:
    return [ops.where(ops.eq(ops.positions(x.shape, dim, x.device), index), g, 0)]


@vjp_rule(recurrence.forward)
def recurrent_layer(
    gs: Any, ys: Any, cell: str, projected: Value, initial: Value, weight: Value, bias: Any, reverse: bool
) -> Gradients:
    if gs[2] is not None:  # only a second derivative has a gradient for what is kept
        return NotImplemented
    by_initial, *by_gates = recurrence.backward(cell, *_or_zeros(gs[:2], ys), ys[2], weight, reverse)
    (by_weight,) = recorded(_sum_of_outer_products, (by_gates[-1], ys[2]))
    return [None, by_gates[0], by_initial, by_weight, by_gates[-1]]


def _sum_of_outer_products(by_hidden: Tensor, kept: Tensor) -> Tensor:
    return by_hidden.flatten(0, 1).t() @ kept[0].flatten(0, 1)


# Reductions

vjp_rule(prims.sum)(lambda g, y, x, dims: [ops.expand(ops.unsqueeze(g, dims), x.shape)])


@vjp_rule(prims.amax, prims.amin)
def extreme(g: Value, y: Value, x: Value, dims: tuple[int, ...]) -> Gradients:
    """Ties share the gradient evenly."""
    winners = ops.convert(ops.eq(x, ops.unsqueeze(y, dims)), x.dtype)
    return [ops.unsqueeze(g / ops.sum(winners, dims), dims) * winners]


@vjp_rule(prims.scan)
def scan(g: Value, y: Value, x: Value, dim: int, combine: str) -> Gradients:
    if combine != "sum":
        return NotImplemented
    return [prims.flip(prims.scan(prims.flip(g, (dim,)), dim, "sum"), (dim,))]


@vjp_rule(composites.softmax)
def softmax(g: Value, y: Value, x: Value, dim: int, safe: bool) -> Gradients:
    return [y * (g - ops.sum(g * y, [dim], keepdim=True))]


@vjp_rule(composites.log_softmax)
def log_softmax(g: Value, y: Value, x: Value, dim: int) -> Gradients:
    return [g - prims.exp(y) * ops.sum(g, [dim], keepdim=True)]


@vjp_rule(composites.standardize)
def standardize(g: Value, y: Value, x: Value, dims: tuple[int, ...], eps: Scalar) -> Gradients:
    scale = prims.rsqrt(composites.moments(x, dims)[1] + eps)
    return [(g - ops.mean(g, dims, keepdim=True) - y * ops.mean(g * y, dims, keepdim=True)) * scale]


@vjp_rule(composites.variance)
def variance(g: Value, y: Value, x: Value, dims: tuple[int, ...]) -> Gradients:
    scale = 2.0 * g / math.prod(x.shape[dim] for dim in dims)
    return [ops.convert(scale, x.dtype) * composites.centred(x, dims)]


vjp_rule(composites.spread)(lambda g, y, variance: [ops.where(ops.eq(y, 0), 0, g / (2.0 * y))])
