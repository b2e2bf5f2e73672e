"""Norms and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tracefuse.tracer import composites, ops, prims
from tracefuse.tracer.expr import Size
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Scalar, TensorType, Value

from .table import decomposes, on_copies

Types = Sequence[TensorType]


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[Size]) -> Value:
    x = x if weight is None else x * ops.reshape(ops.convert(weight, x.dtype), shape)
    return x if bias is None else x + ops.reshape(ops.convert(bias, x.dtype), shape)


def _statistics(x: Value, dims: tuple[int, ...], eps: Scalar) -> tuple[Value, Value]:
    mean, variance = composites.moments(x, dims)
    return mean, prims.rsqrt(variance + eps)


@decomposes(aten.native_layer_norm)
def layer_norm(out: Types, x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: Scalar) -> Any:
    x, dims = ops.widen(x), tuple(range(x.rank - len(shape), x.rank))
    return _affine(composites.standardize(x, dims, eps), weight, bias, shape), *_statistics(x, dims, eps)


@decomposes(aten._fused_rms_norm)
def rms_norm(out: Types, x: Value, shape: Sequence[Size], weight: Value | None, eps: Scalar | None) -> Any:
    x, dims = ops.widen(x), tuple(range(x.rank - len(shape), x.rank))
    scale = prims.rsqrt(
        ops.mean(x * x, dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
    )
    return _affine(x * scale, weight, None, shape), scale


def _per_channel(x: Value) -> tuple[Size, ...]:
    return (x.shape[1], *[1] * (x.rank - 2))


@decomposes(aten.native_group_norm)
def group_norm(
    out: Types,
    x: Value,
    weight: Any,
    bias: Any,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    eps: Scalar,
) -> Any:
    grouped = ops.reshape(ops.widen(x), (batch, groups, channels // groups, pixels))
    normal = ops.reshape(composites.standardize(grouped, (2, 3), eps), x.shape)
    return _affine(normal, weight, bias, _per_channel(x)), *_statistics(grouped, (2, 3), eps)


def _unused(out: Types) -> list[Value]:
    return [ops.full(type.shape, 0, type.dtype, type.device) for type in out]


@decomposes(aten.native_batch_norm, aten.cudnn_batch_norm)
def batch_norm(
    out: Types,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Any:
    x, shape, dims = ops.widen(x), _per_channel(x), (0, *range(2, x.rank))
    if training:
        normal, statistics = composites.standardize(x, dims, eps), list(_statistics(x, dims, eps))
    else:
        mean, variance = (
            ops.reshape(ops.convert(prims.stop_gradient(v), x.dtype), shape) for v in (mean, variance)
        )
        scale = prims.rsqrt(variance + eps)
        statistics = _unused(out[1:3]) if 0 in out[1].shape else [mean, scale]
        if x.device.type == "cpu":  # as in eager there, two operations for each element
            scale = _affine(scale, weight, None, shape)
            return x * scale + _affine(-mean * scale, None, bias, shape), *statistics, *_unused(out[3:])
        normal = (x - mean) * scale
    return _affine(normal, weight, bias, shape), *statistics, *_unused(out[3:])


@decomposes(
    *(
        on_copies(op.default)
        for op in (aten.native_batch_norm, aten.cudnn_batch_norm, aten._native_batch_norm_legit)
    )
)
def batch_norm_with_update(out: Any, x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    old_mean, old_variance, training, momentum, _ = rest
    if old_mean is None or old_variance is None:
        return NotImplemented
    if not training:
        return (old_mean, old_variance), batch_norm(out[1], x, weight, bias, *rest)
    wide, dims = ops.widen(x), (0, *range(2, x.rank))
    mean, variance = composites.moments(wide, dims)
    count = ops.full((), math.prod(x.shape[dim] for dim in dims), wide.dtype, x.device)
    rate = ops.full((), momentum, wide.dtype, x.device)
    updated = [
        ops.reshape(new, old.shape) * rate + ops.convert(old, wide.dtype) * (1.0 - rate)
        for old, new in ((old_mean, mean), (old_variance, variance * count / (count - 1.0)))
    ]
    return updated, batch_norm(out[1], x, weight, bias, *rest)


decomposes(on_copies(aten._batch_norm_with_update.default))(
    lambda out, *args: batch_norm_with_update(out, *args[:5], True, *args[5:])
)


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    out: Types, x: Value, weight: Any, bias: Any, training: bool, *rest: Any
) -> Any:
    return batch_norm(out, x, weight, bias, None, None, True, *rest) if training else NotImplemented


@decomposes(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval(
    out: Types, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    return batch_norm(out, x, weight, bias, mean, variance, False, *rest)


@decomposes(aten.binary_cross_entropy, torch_gradient=True)
def binary_cross_entropy(
    out: TensorType, x: Value, target: Value, weight: Value | None = None, reduction: int = 1
) -> Value:
    x, target = ops.widen(x), ops.reshape(ops.widen(target), x.shape)
    x = ops.check(x, (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    losses = (target - 1.0) * ops.maximum(prims.log1p(-x), -100.0) - target * ops.maximum(
        prims.log(x), -100.0
    )
    losses = losses if weight is None else losses * ops.convert(weight, losses.dtype)
    return losses if reduction == 0 else (ops.mean if reduction == 1 else ops.sum)(losses, range(x.rank))


@decomposes(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(out: Types, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size) -> Any:
    x = ops.reshape(ops.widen(x), x.shape if x.rank > 1 else (1, *x.shape))
    target = ops.reshape(ops.convert(target, torch.int64), (x.shape[0], 1, *x.shape[2:]))
    counted = ops.ne(target, ignored)
    target = ops.where(counted, target, 0)
    losses = -composites.pick(x, 1, target)
    weights = ops.convert(counted, x.dtype)
    if weight is not None:
        weights = ops.where(counted, prims.take(ops.widen(prims.stop_gradient(weight)), (target,)), 0)
        losses = losses * weights
    losses, everything = ops.where(counted, losses, 0), range(x.rank)
    if reduction == 0:
        return losses, ops.sum(weights, everything) if out[0].shape == () else _unused(out[1:])
    total, count = ops.sum(losses, everything), ops.sum(weights, everything)
    return total / count if reduction == 1 else total, count
