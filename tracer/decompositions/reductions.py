"""Reductions and scans."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tracefuse.tracer import composites, ops, prims
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Symbol, TensorType, Value

from .table import decomposes

Dims = Sequence[int] | int | None


def dims_of(x: Value, dims: Dims) -> tuple[int, ...]:
    """The dims to reduce. None and the empty list both mean every dim."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(dim % x.rank for dim in listed)) if x.rank else ()


def _accumulated(x: Value, out: TensorType) -> Value:
    return ops.widen(ops.convert(x, out.dtype))


def _reducing(primitive: Symbol) -> Any:
    def rule(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
        return ops.reduce(primitive, _accumulated(x, out), dims_of(x, dims))

    return rule


decomposes(aten.sum)(_reducing(prims.sum))
decomposes(aten.prod, torch_gradient=True)(_reducing(prims.prod))
decomposes(aten.amax)(_reducing(prims.amax))
decomposes(aten.amin)(_reducing(prims.amin))
decomposes(aten.max.default, torch_gradient=True)(_reducing(prims.amax))
decomposes(aten.min.default, torch_gradient=True)(_reducing(prims.amin))


decomposes(aten.aminmax, torch_gradient=True)(
    lambda out, x, dim=None, keepdim=False: [
        ops.reduce(p, x, dims_of(x, dim)) for p in (prims.amin, prims.amax)
    ]
)
decomposes(aten.count_nonzero)(
    lambda out, x, dims=None: ops.sum(ops.convert(ops.ne(x, 0), torch.int64), dims_of(x, dims))
)
decomposes(aten.vdot)(lambda out, x, y: ops.sum(ops.widen(x) * ops.widen(y), [0]))


@decomposes(aten.nansum)
def nansum(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return ops.sum(_accumulated(ops.where(ops.is_nan(x), 0, x), out), dims_of(x, dims))


@decomposes(aten.mean)
def mean(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return ops.mean(ops.convert(x, ops.compute_dtype(out.dtype)), dims_of(x, dims))


def _logical(primitive: Symbol) -> Any:
    def rule(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        return ops.reduce(primitive, ops.convert(x, torch.bool), () if dims == [] else dims_of(x, dims))

    return rule


decomposes(aten.any, aten._is_any_true)(_logical(prims.amax))
decomposes(aten.all, aten._is_all_true)(_logical(prims.amin))


def _extreme(primitive: Symbol, x: Value, dim: int | None) -> tuple[Value, Value]:
    """The extreme value, and the first place that holds it. NaN beats every number."""
    if dim is None or x.rank == 0:
        x, dim = ops.reshape(x, (x.numel,)), 0
    x, dim = ops.widen(x), dim % x.rank
    best = ops.reduce(primitive, x, [dim], keepdim=True)
    found = ops.eq(x, best) | ops.is_nan(x) if x.dtype.is_floating_point else ops.eq(x, best)
    places = ops.where(found, ops.positions(x.shape, dim, x.device), x.shape[dim])
    return best, ops.reduce(prims.amin, places, [dim])


decomposes(aten.argmax)(lambda out, x, dim=None, keepdim=False: _extreme(prims.amax, x, dim)[1])
decomposes(aten.argmin)(lambda out, x, dim=None, keepdim=False: _extreme(prims.amin, x, dim)[1])
decomposes(aten.max.dim, torch_gradient=True)(lambda out, x, dim, keepdim=False: _extreme(prims.amax, x, dim))
decomposes(aten.min.dim, torch_gradient=True)(lambda out, x, dim, keepdim=False: _extreme(prims.amin, x, dim))


def _variance(root: bool, with_mean: bool) -> Any:
    def rule(out: Any, x: Value, dims: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        dims, correction = dims_of(x, dims), 1 if correction is None else correction
        count = math.prod(x.shape[dim] for dim in dims)
        if not isinstance(correction, int | float) or not math.isfinite(correction):
            return NotImplemented
        if count <= math.floor(correction):
            return NotImplemented  # eager warns
        x, dims = ops.reshape(ops.widen(x), x.shape or (1,)), dims or (0,)
        total = ops.full((), count, torch.float64, x.device)
        spread = composites.variance(x, dims)
        spread = spread * ops.convert(total / (total - correction), spread.dtype) if correction else spread
        spread = composites.spread(spread) if root else spread
        return (spread, composites.moments(x, dims, spread.dtype)[0]) if with_mean else spread

    return rule


decomposes(aten.var.correction)(_variance(root=False, with_mean=False))
decomposes(aten.std.correction)(_variance(root=True, with_mean=False))
decomposes(aten.var_mean.correction)(_variance(root=False, with_mean=True))
decomposes(aten.std_mean.correction)(_variance(root=True, with_mean=True))


@decomposes(aten.logsumexp.default, torch_gradient=True)
def logsumexp(out: TensorType, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    x, dims = _accumulated(x, out), dims_of(x, dims)
    peak = ops.reduce(prims.amax, x, dims, keepdim=True)
    peak = ops.where(ops.eq(prims.abs(peak), math.inf), 0, peak)
    return prims.log(ops.sum(prims.exp(x - peak), dims, keepdim=True)) + peak


def _norm(x: Value, order: Any, dims: Sequence[int]) -> Any:
    if not isinstance(order, int | float):
        return NotImplemented
    if order == 0:
        return ops.sum(ops.convert(ops.ne(x, 0), x.dtype), dims)
    x = prims.abs(x)
    if order in (math.inf, -math.inf):
        return ops.reduce(prims.amax if order > 0 else prims.amin, x, dims)
    if order == 1 or all(x.shape[dim] == 1 for dim in dims):
        return ops.sum(x, dims)
    if order == 2:
        return prims.sqrt(ops.sum(x * x, dims))
    return prims.pow(ops.sum(prims.pow(x, float(order)), dims), 1 / order)


@decomposes(aten.linalg_vector_norm, aten.norm, torch_gradient=True)
def vector_norm(
    out: TensorType, x: Value, order: Any = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    return _norm(_accumulated(x, out), 2 if order is None else order, dims_of(x, dims))


@decomposes(aten.dist, torch_gradient=True)
def dist(out: TensorType, x: Value, y: Value, order: Any = 2) -> Any:
    difference = ops.widen(ops.convert(x, out.dtype) - ops.convert(y, out.dtype))
    return _norm(difference, order, range(difference.rank))


@decomposes(aten._cdist_forward, torch_gradient=True)
def cdist(out: TensorType, x: Value, y: Value, order: Any, mode: int | None) -> Any:
    if order == 2 and (mode == 1 or (not mode and max(x.shape[-2], y.shape[-2]) > 25)):
        return NotImplemented  # eager uses a matrix product
    if order in (0, math.inf):
        return NotImplemented  # its kernel has a treatment of NaN of its own
    difference = ops.unsqueeze(x, [x.rank - 1]) - ops.unsqueeze(y, [y.rank - 2])
    return _norm(difference, order, [difference.rank - 1])


def _scanning(combine: str) -> Any:
    def rule(out: TensorType, x: Value, dim: int, dtype: Any = None) -> Value:
        x = _accumulated(x, out)
        return x if x.rank == 0 or x.shape[dim] == 1 else prims.scan(x, dim % x.rank, combine)

    return rule


decomposes(aten.cumsum)(_scanning("sum"))
decomposes(aten.cumprod, torch_gradient=True)(_scanning("prod"))


def _running_extreme(combine: str) -> Any:
    def rule(out: Sequence[TensorType], x: Value, dim: int) -> Any:
        """The index is the last place so far that held the extreme. NaN beats every number."""
        if x.rank == 0 or x.shape[dim] == 1:
            return x, ops.full(x.shape, 0, torch.int64, x.device)
        x, dim = ops.widen(x), dim % x.rank
        best = prims.scan(x, dim, combine)
        places = ops.where(ops.eq(x, best) | ops.is_nan(x), ops.positions(x.shape, dim, x.device), 0)
        return best, prims.scan(places, dim, "amax")

    return rule


decomposes(aten.cummax.default, torch_gradient=True)(_running_extreme("amax"))
decomposes(aten.cummin.default, torch_gradient=True)(_running_extreme("amin"))


def _normalizing(function: Any) -> Any:
    def rule(out: TensorType, x: Value, dim: int, _: Any = None) -> Any:
        if not out.dtype.is_floating_point:
            return NotImplemented
        x = _accumulated(x, out)
        return function(ops.reshape(x, x.shape or (1,)), dim % max(x.rank, 1))

    return rule


decomposes(aten._softmax)(_normalizing(lambda x, dim: composites.softmax(x, dim, False)))
decomposes(aten._safe_softmax)(_normalizing(lambda x, dim: composites.softmax(x, dim, True)))
decomposes(aten._log_softmax)(_normalizing(composites.log_softmax))
