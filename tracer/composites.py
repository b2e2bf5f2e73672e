"""Ops made of primitives, named because their gradient has a faster or more stable form than its parts'."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from . import indexing, ops, prims
from .expr import Size, ceil_divide, hint
from .trace import Float, Kind, Operand, Scalar, Symbol, Value

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_LONGEST_CACHED = 2**17  # elements of one mean, that stay near the processor between two passes


def composite(run: Callable[..., Any]) -> Callable[[Any], Symbol]:
    return lambda decompose: Symbol(f"composites.{decompose.__name__}", Kind.OPAQUE, run, decompose=decompose)


@composite(torch.sigmoid)
def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + prims.exp(-x))


@composite(torch.relu)
def relu(x: Value) -> Value:
    return ops.where(x < 0, 0, x)


@composite(F.silu)
def silu(x: Value) -> Value:
    return x * sigmoid(x)


def normal_cdf(x: Value) -> Value:
    return 0.5 * (1.0 + prims.erf(x * math.sqrt(0.5)))


@composite(F.gelu)
def gelu(x: Value) -> Value:
    return x * normal_cdf(x)


def gelu_gate(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which costs one exp and does not cancel for negative x."""
    return sigmoid(x * (2 * GELU_SCALE + 2 * GELU_SCALE * GELU_CUBIC * (x * x)))


@composite(lambda x: F.gelu(x, approximate="tanh"))
def gelu_tanh(x: Value) -> Value:
    return x * gelu_gate(x)


@composite(lambda x, y: torch.div(x, y, rounding_mode="trunc"))
def truncated_quotient(x: Operand, y: Operand) -> Value:
    return prims.trunc(prims.div(x, y))


# The exponents that eager also treats specially.
_POWERS: dict[Scalar, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: prims.sqrt,
    -0.5: prims.rsqrt,
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


def varying_power(x: Value, exponent: Value) -> Value:
    """`power` for an exponent that is known only at run time. A root differs from `pow` at -0 and -inf."""
    y = ops.pow(x, exponent)
    root = ops.where(ops.eq(x, -math.inf), math.nan, prims.copysign(y, prims.stop_gradient(x)))
    return ops.where(ops.eq(prims.abs(exponent), 0.5), root, y)


@composite(torch.pow)
def power(x: Value, exponent: Scalar) -> Value:
    if isinstance(exponent, Float):
        return varying_power(x, ops.full((), exponent, x.dtype, x.device))
    return _POWERS[exponent](x) if exponent in _POWERS else prims.pow(x, exponent)


def exponentials(x: Value, dim: int) -> tuple[Value, Value, Value]:
    peak = ops.reduce(prims.amax, x, [dim], keepdim=True)
    shifted = x - peak
    return peak, shifted, prims.exp(shifted)


@composite(lambda x, dim, safe: torch.ops.aten._safe_softmax(x, dim) if safe else x.softmax(dim))
def softmax(x: Value, dim: int, safe: bool) -> Value:
    """With `safe`, a row that is all -inf gives zeros instead of NaN."""
    peak, _, weights = exponentials(x, dim)
    result = weights * (1.0 / ops.sum(weights, [dim], keepdim=True))
    return ops.where(ops.eq(peak, -math.inf), 0, result) if safe else result


@composite(torch.log_softmax)
def log_softmax(x: Value, dim: int) -> Value:
    _, shifted, weights = exponentials(x, dim)
    return shifted - prims.log(ops.sum(weights, [dim], keepdim=True))


def _sample(x: Value, dims: tuple[int, ...]) -> Value:
    """A sixteenth of `x`, where all of it would take a pass over memory of its own.

    The mean of a sixteenth lies within four standard deviations of the whole's, whatever the data.
    """
    long_dims = [dim for dim in x.type.order if dim in dims and hint(x.shape[dim]) >= 16]
    is_streamed = hint(math.prod(x.shape[dim] for dim in dims)) >= _LONGEST_CACHED
    if long_dims and x.type.order[-1] not in dims:  # columns are never cached apart from their neighbours
        is_streamed |= hint(x.numel) >= 32 * _LONGEST_CACHED
    if not is_streamed or not long_dims:
        return x
    return ops.narrow(x, long_dims[0], 0, ceil_divide(x.shape[long_dims[0]], 16))


def _deviations(x: Value, dims: tuple[int, ...]) -> tuple[Value, Value]:
    """A first estimate of the mean, and `x` less that. No result depends on it but by rounding."""
    rough = ops.mean(_sample(prims.stop_gradient(x), dims), dims, keepdim=True)
    rough = ops.where(prims.abs(rough) < math.inf, rough, 0)
    return rough, x - rough


def moments(x: Value, dims: tuple[int, ...], dtype: torch.dtype | None = None) -> tuple[Value, Value]:
    """The mean and the biased variance, added up in `dtype`, by the corrected two-pass algorithm.

    The second pass also measures the rounding error of the first, so equal elements give their own value as
    the mean and exactly zero as the variance, and a large mean costs no accuracy.
    """
    rough, deviations = (ops.convert(v, dtype or x.dtype) for v in _deviations(x, dims))
    error = ops.mean(deviations, dims, keepdim=True)
    squares = ops.mean(deviations * deviations, dims, keepdim=True)
    variance = squares - error * error
    is_noise = variance < squares * (8 * torch.finfo(variance.dtype).eps)
    return rough + error, ops.where(is_noise, 0, variance)


def _standardized(x: torch.Tensor, dims: tuple[int, ...], eps: float) -> torch.Tensor:
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt()


@composite(_standardized)
def standardize(x: Value, dims: tuple[int, ...], eps: Scalar) -> Value:
    """The core of layer, batch and group norm."""
    mean, variance = moments(x, dims)
    return (x - mean) * prims.rsqrt(variance + eps)


def variance_dtype(x: Value | torch.Tensor) -> torch.dtype:
    """What eager's `var` and `std` add up in. The squares may pass the range of `x`."""
    return torch.float64 if x.device.type == "cpu" else x.dtype


@composite(lambda x, dims: x.to(variance_dtype(x)).var(dims, correction=0, keepdim=True))
def variance(x: Value, dims: tuple[int, ...]) -> Value:
    """Biased, in `variance_dtype`, and with `dims` kept."""
    return moments(x, dims, variance_dtype(x))[1]


def centred(x: Value, dims: tuple[int, ...]) -> Value:
    """`x` less its mean, from the sums that `variance` makes."""
    deviations = _deviations(x, dims)[1]
    error = ops.mean(ops.convert(deviations, variance_dtype(x)), dims, keepdim=True)
    return deviations - ops.convert(error, x.dtype)


@composite(torch.sqrt)
def spread(variance: Value) -> Value:
    """A square root whose gradient at zero is zero, as that of `std` is."""
    return prims.sqrt(variance)


@composite(torch.split_with_sizes)
def split(x: Value, sizes: tuple[Size, ...], dim: int) -> tuple[Value, ...]:
    parts = []
    start: Size = 0
    for size in sizes:
        parts.append(prims.narrow(x, dim, start, size, 1))
        start = start + size
    return tuple(parts)


@composite(torch.gather)
def pick(x: Value, dim: int, index: Value) -> Value:
    """`gather` with one index for each row, so that its gradient is a comparison instead of a scatter."""
    return prims.take(x, indexing.along(x, dim, index))
