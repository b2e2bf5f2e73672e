"""Special functions, from their series and asymptotic expansions.

They are worked out in float64 to float32's accuracy, so torch keeps the calls that want a float64 result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import TensorType, Value

from .table import decomposes

_EULER = 0.5772156649015329
_TERMS = 30


def special(*operators: Any) -> Callable[[Callable[[Value], Value]], Callable[[Value], Value]]:
    def register(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
        def rule(out: TensorType, x: Value) -> Any:
            if out.dtype == torch.float64:
                return NotImplemented
            return _single(formula(ops.convert(ops.convert(x, out.dtype), torch.float64)))

        decomposes(*operators, torch_gradient=True)(rule)
        return formula

    return register


def _single(x: Value) -> Value:
    """Compute in float32 where that is enough: its functions are vectorised, and float64's are not."""
    return ops.convert(x, torch.float32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, highest = coefficients
    return reduce(lambda total, c: total * x + c, reversed(lower[:-1]), x * highest + lower[-1])


@special(aten.digamma)
def digamma(x: Value) -> Value:
    """Reflect to the positive side, and step up by 6 to where the expansion holds."""
    positive = ops.where(x < 0, 1.0 - x, x)
    far = positive + 6.0
    tail = _polynomial(1.0 / (far * far), [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132])
    steps = reduce(ops.add, (1.0 / (positive + float(k)) for k in range(1, 6)), 1.0 / positive)
    value, part = prims.log(far) - 0.5 / far - tail - steps, x - prims.trunc(x)
    return ops.where(
        x < 0, ops.where(ops.eq(part, 0), math.nan, value - math.pi / prims.tan(math.pi * part)), value
    )


@special(aten.special_erfcx)
def erfcx(x: Value) -> Value:
    far = _polynomial(0.5 / (x * x), [1, -1, 3, -15]) / (x * math.sqrt(math.pi))
    return ops.where(x > 25, far, prims.exp(x * x) * prims.erfc(x))


@special(aten.special_log_ndtr)
def log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return ops.where(x < -1, prims.log(0.5 * erfcx(-t)) - t * t, prims.log1p(-0.5 * prims.erfc(t)))


@special(aten.special_spherical_bessel_j0)
def spherical_bessel(x: Value) -> Value:
    return ops.where(ops.eq(x, 0), 1, ops.where(ops.eq(prims.abs(x), math.inf), 0, prims.sin(x) / x))


# Bessel functions of order 0 and 1. `sign` is 1 for the modified ones, I and K, and -1 for J and Y.


def _series(x: Value, order: int, sign: int, weight: Callable[[int], float] = lambda k: 1) -> Value:
    terms = [weight(k) / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    total = _polynomial(x * x * (sign / 4), terms)
    return total * x * 0.5 if order else total


def _logarithmic_series(x: Value, order: int, sign: int) -> Value:
    """What Y and K have in common near zero."""

    def weight(k: int) -> float:
        return sum(1 / i for n in (k, k + order) for i in range(1, n + 1)) / 2 - _EULER

    total = prims.log(0.5 * x) * _series(x, order, sign) - _series(x, order, sign, weight)
    return total + sign / x if order else total


def _hankel(order: int) -> list[float]:
    return [
        math.prod((4 * order**2 - (2 * i - 1) ** 2) / (8 * i) for i in range(1, k + 1)) for k in range(16)
    ]


def _with_parity(value: Value, x: Value, order: int) -> Value:
    return ops.where(x < 0, -value, value) if order else value


def _bessel_i(x: Value, order: int, scaled: bool) -> Value:
    size = prims.abs(x)
    near, far = (
        _series(size, order, 1),
        _polynomial(-1.0 / size, _hankel(order)) / prims.sqrt(2 * math.pi * size),
    )
    if scaled:
        near = near * prims.exp(-size)
    else:  # eager's exponential overflows a little before the result would
        far = far * ops.convert(prims.exp(_single(size)), x.dtype)
    return _with_parity(ops.where(size < 12, near, far), x, order)


def _bessel_k(x: Value, order: int, scaled: bool) -> Value:
    near = _logarithmic_series(x, order, 1) * (1.0 if order else -1.0)
    far = _polynomial(1.0 / x, _hankel(order)) * prims.sqrt(math.pi / 2 / x)
    near, far = (near * prims.exp(x), far) if scaled else (near, far * prims.exp(-x))
    return ops.where(ops.eq(x, 0), math.inf, ops.where(x < 8, near, far))


def _wave(x: Value, order: int, lag: float) -> Value:
    """The Bessel function J far from zero; with a `lag` of a quarter turn, Y."""
    phase, inverse_square = x - ((2 * order + 1) * math.pi / 4 + lag), -1.0 / (x * x)
    even, odd = (_polynomial(inverse_square, _hankel(order)[start::2]) for start in (0, 1))
    phase = _single(phase - prims.round(phase * (0.5 / math.pi)) * (2 * math.pi))
    cos, sin = (ops.convert(wave(phase), x.dtype) for wave in (prims.cos, prims.sin))
    return prims.sqrt(2 / math.pi / x) * (even * cos - odd / x * sin)


def _bessel_j(x: Value, order: int) -> Value:
    size = prims.abs(x)
    return _with_parity(ops.where(size < 12, _series(size, order, -1), _wave(size, order, 0)), x, order)


def _bessel_y(x: Value, order: int) -> Value:
    near = _logarithmic_series(x, order, -1) * (2 / math.pi)
    return ops.where(ops.eq(x, 0), -math.inf, ops.where(x < 12, near, _wave(x, order, math.pi / 2)))


_BESSEL: dict[str, Callable[..., Value]] = {
    "modified_bessel_i{}": partial(_bessel_i, scaled=False),
    "i{}e": partial(_bessel_i, scaled=True),
    "modified_bessel_k{}": partial(_bessel_k, scaled=False),
    "scaled_modified_bessel_k{}": partial(_bessel_k, scaled=True),
    "bessel_j{}": _bessel_j,
    "bessel_y{}": _bessel_y,
}
for _order, _plain_i in enumerate((aten.i0, aten.special_i1)):
    special(_plain_i)(partial(_bessel_i, order=_order, scaled=False))
    for _name, _formula in _BESSEL.items():
        special(getattr(aten, f"special_{_name.format(_order)}"))(partial(_formula, order=_order))
