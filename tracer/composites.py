"""Ops made of primitives, named because their gradient has a faster or more stable form than its parts'."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from . import indexing, ops, prims
from .expr import Size
from .trace import Kind, Operand, Scalar, Symbol, Value

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def composite(run: Callable[..., Any]) -> Callable[[Any], Symbol]:
    return lambda decompose: Symbol(f"composites.{decompose.__name__}", Kind.OPAQUE, run, decompose=decompose)


@composite(torch.sigmoid)
def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + prims.exp(-x))


@composite(torch.relu)
def relu(x: Value) -> Value:
    return ops.where(x < 0, 0, x)


@composite(torch.rsqrt)
def inverse_root(x: Value) -> Value:
    """`x ** -0.5`, whose gradient at -0.0 and -inf is not that of `rsqrt`."""
    return prims.rsqrt(x)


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


def _exponentials(x: Value, dim: int) -> tuple[Value, Value, Value]:
    peak = ops.reduce(prims.amax, x, [dim], keepdim=True)
    shifted = x - peak
    return peak, shifted, prims.exp(shifted)


@composite(lambda x, dim, safe: torch.ops.aten._safe_softmax(x, dim) if safe else x.softmax(dim))
def softmax(x: Value, dim: int, safe: bool) -> Value:
    """With `safe`, a row that is all -inf gives zeros instead of NaN."""
    peak, _, weights = _exponentials(x, dim)
    result = weights * (1.0 / ops.sum(weights, [dim], keepdim=True))
    return ops.where(ops.eq(peak, -math.inf), 0, result) if safe else result


@composite(torch.log_softmax)
def log_softmax(x: Value, dim: int) -> Value:
    _, shifted, weights = _exponentials(x, dim)
    return shifted - prims.log(ops.sum(weights, [dim], keepdim=True))


def moments(x: Value, dims: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the biased variance. Centring first keeps the variance accurate."""
    mean = ops.mean(x, dims, keepdim=True)
    centred = x - mean
    return mean, ops.mean(centred * centred, dims, keepdim=True)


@composite(
    lambda x, dims, eps: (x - x.mean(dims, True)) * (x.var(dims, correction=0, keepdim=True) + eps).rsqrt()
)
def standardize(x: Value, dims: tuple[int, ...], eps: Scalar) -> Value:
    """The core of layer, batch and group norm."""
    mean, variance = moments(x, dims)
    return (x - mean) * prims.rsqrt(variance + eps)


@composite(lambda x, dims: (x - x.mean(dims, True)).square().sum(dims))
def squared_deviation(x: Value, dims: tuple[int, ...]) -> Value:
    centred = x - ops.mean(x, dims, keepdim=True)
    return ops.sum(centred * centred, dims)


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
