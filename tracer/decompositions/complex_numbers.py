"""Arithmetic on complex tensors, as formulas over their real and imaginary parts.

As in eager, a real operand becomes a complex one with zeros, which take part: `inf * 0` is NaN here too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Operand, TensorType, Value

from .arithmetic import result_type
from .reductions import Dims, dims_of
from .table import decomposes, on_complex


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @staticmethod
    def of(x: Operand, dtype: torch.dtype, device: torch.device) -> Complex:
        """`x`, with parts of the precision of `dtype`."""
        parts: tuple[Operand, Operand] = x, 0
        if isinstance(x, complex):
            parts = x.real, x.imag
        elif isinstance(x, Value):
            parts = (prims.real(x), prims.imag(x)) if x.dtype.is_complex else (x, ops.full_like(x, 0))
        return Complex(*(ops.tensor(part, dtype.to_real(), device) for part in parts))

    def number(self, x: Operand) -> Complex:
        return Complex.of(x, self.real.dtype, self.real.device)

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def joined(self) -> Value:
        return prims.complex(*ops.broadcast(self.real, self.imag))

    def __abs__(self) -> Value:
        return prims.hypot(self.real, self.imag)

    def __neg__(self) -> Complex:
        return self.each(ops.neg)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method: both sides are scaled by the divisor's larger part, so that no square overflows."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        is_flat, is_zero = prims.abs(c) >= prims.abs(d), ops.eq(c, 0) & ops.eq(d, 0)
        larger, smaller = ops.where(is_flat, c, d), ops.where(is_flat, d, c)
        ratio = smaller / larger
        scale = ops.where(is_zero, math.inf, 1.0 / (larger + smaller * ratio))
        c, d = ops.where(is_flat, 1, ratio), ops.where(is_flat, ratio, 1)
        return Complex(
            ops.where(is_zero, a, a * c + b * d) * scale, ops.where(is_zero, b, b * c - a * d) * scale
        )


def formula(*operators: Any, operands: int = 1) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function that gets the first `operands` arguments as `Complex`, and the others as given."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def rule(out: TensorType, *args: Any, **options: Any) -> Any:
            given = args[:operands]
            dtype = out.dtype if out.dtype.is_complex else result_type(given[0], given[-1])
            result = function(*(Complex.of(x, dtype, out.device) for x in given), *args[operands:], **options)
            if not isinstance(result, Complex):
                return result
            return result.joined() if out.dtype.is_complex else NotImplemented  # torch warns of that cast

        decomposes(*map(on_complex, operators))(rule)
        return function

    return register


formula(aten.polar, operands=0)(lambda r, angle: Complex(r * prims.cos(angle), r * prims.sin(angle)))
formula(aten.complex, operands=0)(Complex)
formula(aten.neg)(lambda z: -z)
formula(aten.conj_physical, aten._conj_physical)(lambda z: Complex(z.real, -z.imag))
formula(aten.abs)(abs)
formula(aten.angle)(lambda z: prims.atan2(z.imag, z.real))
formula(aten.sgn)(lambda z: z.each(lambda part: ops.where(ops.eq(abs(z), 0), 0, part / abs(z))))
formula(aten.reciprocal)(lambda z: z.number(1) / z)
formula(aten.isnan)(lambda z: ops.is_nan(z.real) | ops.is_nan(z.imag))
formula(aten.eq, operands=2)(lambda z, w: ops.eq(z.real, w.real) & ops.eq(z.imag, w.imag))
formula(aten.ne, operands=2)(lambda z, w: ops.ne(z.real, w.real) | ops.ne(z.imag, w.imag))
formula(aten.add, operands=2)(lambda z, w, alpha=1: z + w * z.number(alpha))
formula(aten.mul, operands=2)(lambda z, w: z * w)
formula(aten.div.Tensor, aten.div.Scalar, operands=2)(lambda z, w: z / w)
formula(aten.addcmul, operands=3)(lambda z, a, b, value=1: z + z.number(value) * a * b)
formula(aten.addcdiv, operands=3)(lambda z, a, b, value=1: z + z.number(value) * a / b)


@formula(aten.sub, operands=2)
def sub(z: Complex, w: Complex, alpha: Operand = 1) -> Complex:
    scale = z.number(alpha)
    return z + w * (-scale if isinstance(alpha, complex) else Complex(-scale.real, scale.imag))


formula(aten.rsub, operands=2)(lambda z, w, alpha=1: sub(w, z, alpha))

_POWERS: dict[Any, Callable[[Complex], Complex]] = {
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    -1: lambda z: z.number(1) / z,
    -2: lambda z: z.number(1) / (z * z),
}


@formula(aten.pow.Tensor_Scalar)
def power(z: Complex, exponent: Operand) -> Any:
    """Eager multiplies for these exponents too."""
    is_known = isinstance(exponent, int | float | complex) and exponent in _POWERS
    return _POWERS[exponent](z) if is_known else NotImplemented


@formula(aten.exp)
def exp(z: Complex) -> Complex:
    """The radius comes in two factors, since it may overflow where a part of the result does not."""
    root = prims.exp(z.real * 0.5)
    has_no_angle = ops.eq(prims.abs(z.real), math.inf) & ~(prims.abs(z.imag) < math.inf)
    real = ops.where(has_no_angle, root, root * prims.cos(z.imag) * root)
    imag = ops.where(has_no_angle, root * 0.0, root * prims.sin(z.imag) * root)
    return Complex(real, ops.where(ops.eq(z.imag, 0), z.imag, imag))


@formula(aten.mean)
def mean(z: Complex, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Complex:
    dims = dims_of(z.real, dims)
    return z.number(ops.sum(z.joined(), dims)) / z.number(math.prod(z.real.shape[dim] for dim in dims))
