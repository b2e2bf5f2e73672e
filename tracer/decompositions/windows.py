"""Pooling and upsampling. Each works on one spatial dim at a time, and reads a few shifted copies of it."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.expr import Size, ceil_divide, same
from tracefuse.tracer.layout import replaced
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Scalar, TensorType, Value

from .table import decomposes

_MAX_TAPS = 8  # in one dim; torch keeps wider windows
Tap = Callable[[Value, Scalar], Value]  # one element of each window, or the scalar where there is none


def _each(values: Sequence[Any] | int, count: int) -> list[Any]:
    return [values] * count if isinstance(values, int) else [*values] * (count // len(values))


def _along(vector: Value, x: Value, dim: int) -> Value:
    return ops.reshape(vector, replaced([1] * x.rank, dim, vector.numel))


def _picked(x: Value, dim: int, places: Value) -> Value:
    return ops.move_dim(prims.take(ops.move_dim(x, dim, 0), (places,)), 0, dim)


# Pooling


def _shifted(dim: int, count: Size, first: Size, stride: Size, x: Value, fill: Scalar) -> Value:
    """The elements `first + i * stride` of `dim`, for `i` below `count`."""
    skipped = ceil_divide(max(-first, 0), stride)
    end = min(count, ceil_divide(max(x.shape[dim] - first, 0), stride))
    if end <= skipped:
        return ops.full_like(x, fill, replaced(x.shape, dim, count))
    inside = ops.narrow(x, dim, first + skipped * stride, end - skipped, stride)
    return ops.pad(inside, dim, skipped, count - end, fill)


def _sliding(dim: int, count: Size, width: int, stride: Size, padding: Size, dilation: Size = 1) -> list[Tap]:
    return [partial(_shifted, dim, count, tap * dilation - padding, stride) for tap in range(width)]


def _adaptive(x: Value, dim: int, count: Size) -> tuple[list[Tap], Value] | None:
    """The taps of an adaptive pool, and the width of each window."""
    size = x.shape[dim]
    exact = same(size % count, 0)
    widest = size // count + (0 if exact else 2)
    if not isinstance(widest, int) or widest > _MAX_TAPS:
        return None
    if exact:
        return _sliding(dim, count, widest, widest, 0), ops.full((), widest, torch.int64, x.device)
    steps = prims.iota(count, x.device)
    start, end = (
        prims.floor_div(steps * size, count),
        prims.floor_div(steps * size + (size + count - 1), count),
    )

    def tap(offset: int, x: Value, fill: Scalar) -> Value:
        element = _picked(x, dim, ops.minimum(start + offset, size - 1))
        return ops.where(_along(start + offset < end, x, dim), element, fill)

    return [partial(tap, offset) for offset in range(widest)], _along(end - start, x, dim)


def _largest(x: Value, taps: dict[int, list[Tap]]) -> tuple[Value, Value]:
    """The maximum of a window and its index. As in eager, the first of equals wins, and the last NaN."""
    x = ops.widen(x)
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    place = ops.expand(ops.numbered(x.shape[-len(taps) :], x.device), x.shape)
    for dim in sorted(taps, reverse=True):
        (best, best_place), *others = [(tap(x, lowest), tap(place, -1)) for tap in taps[dim]]
        for value, at in others:
            better = (value > best) | ops.is_nan(value)
            best_place = ops.where(better | (best_place < 0), at, best_place)
            best = ops.where(better, value, best)
        x, place = best, best_place
    return x, place


def _max_pool(rank: int) -> Any:
    def rule(
        out: Any,
        x: Value,
        width: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil: bool = False,
    ) -> Any:
        settings = zip(*(_each(v, rank) for v in (width, stride or width, padding, dilation)))
        windows = dict(zip(range(x.rank - rank, x.rank), settings))
        # A dilated window can step over the whole of a short dim.
        if any(w[0] > _MAX_TAPS or x.shape[dim] < w[3] for dim, w in windows.items()):
            return NotImplemented
        return _largest(x, {dim: _sliding(dim, out[0].shape[dim], *w) for dim, w in windows.items()})

    return rule


decomposes(aten.max_pool2d_with_indices, torch_gradient=True)(_max_pool(2))
decomposes(aten.max_pool3d_with_indices, torch_gradient=True)(_max_pool(3))


@decomposes(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, torch_gradient=True)
def adaptive_max_pool(out: Sequence[TensorType], x: Value, sizes: Sequence[Size]) -> Any:
    found = {dim: _adaptive(x, dim, out[0].shape[dim]) for dim in range(x.rank - len(sizes), x.rank)}
    taps = {dim: pair[0] for dim, pair in found.items() if pair}
    return _largest(x, taps) if len(taps) == len(sizes) else NotImplemented


def _max_pool_backward(rank: int) -> Any:
    def rule(out: TensorType, g: Value, x: Value, *rest: Any) -> Value:
        g, places = (ops.reshape(v, (*v.shape[:-rank], math.prod(v.shape[-rank:]))) for v in (g, rest[-1]))
        planes = ops.full_like(g, 0, (*x.shape[:-rank], math.prod(x.shape[-rank:])))
        return indexing.put(planes, indexing.along(planes, planes.rank - 1, places), g, "sum")

    return rule


decomposes(aten.max_pool2d_with_indices_backward, aten.adaptive_max_pool2d_backward, torch_gradient=True)(
    _max_pool_backward(2)
)
decomposes(aten.max_pool3d_with_indices_backward, aten.adaptive_max_pool3d_backward, torch_gradient=True)(
    _max_pool_backward(3)
)


def _summed(x: Value, taps: list[Tap]) -> Value:
    return reduce(ops.add, (tap(x, 0) for tap in taps))


def _tiles(x: Value, dim: int, count: Size, width: Size) -> Value:
    """The sums of windows that lie side by side."""
    x = ops.narrow(x, dim, 0, count * width)
    return ops.sum(ops.reshape(x, (*x.shape[:dim], count, width, *x.shape[dim + 1 :])), [dim + 1])


def _average_pool(rank: int) -> Any:
    def rule(
        out: TensorType,
        x: Value,
        width: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts_padding: bool = True,
        fixed_divisor: int | None = None,
    ) -> Any:
        if not x.dtype.is_floating_point:
            return NotImplemented
        x, divisor = ops.widen(x), ops.full((), 1, torch.int64, x.device)
        settings = zip(*(_each(v, rank) for v in (width, stride or width, padding)))
        for dim, (wide, step, margin) in zip(range(x.rank - rank, x.rank), settings):
            size, count = x.shape[dim], out.shape[dim]
            start, border = prims.iota(count, x.device) * step - margin, margin if counts_padding else 0
            divisor = divisor * _along(
                ops.minimum(start + wide, size + border) - ops.maximum(start, -border), x, dim
            )
            if wide <= _MAX_TAPS:
                x = _summed(x, _sliding(dim, count, wide, step, margin))
            elif margin == 0 and step == wide and count * wide <= size:
                x = _tiles(x, dim, count, wide)
            else:
                return NotImplemented
        return x / (fixed_divisor or ops.convert(divisor, x.dtype))

    return rule


decomposes(aten.avg_pool2d)(_average_pool(2))
decomposes(aten.avg_pool3d)(_average_pool(3))


@decomposes(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(out: TensorType, x: Value, sizes: Sequence[Size]) -> Any:
    x = ops.widen(x)
    for dim in range(x.rank - len(sizes), x.rank):
        size, count = x.shape[dim], out.shape[dim]
        if found := _adaptive(x, dim, count):
            x = _summed(x, found[0]) / ops.convert(found[1], x.dtype)
        elif same(size % count, 0):
            x = _tiles(x, dim, count, size // count) / (size // count)
        else:
            return NotImplemented
    return x


# Upsampling


def _ratio(x: Value, size: Size, count: Size, scale: float | None) -> Value:
    """Input elements for each output element, rounded as eager rounds it."""
    if scale:
        return ops.full((), 1 / scale, x.dtype, x.device)
    return ops.full((), size, x.dtype, x.device) / count


def _spatial(out: TensorType, x: Value, scales: Sequence[Any]) -> list[tuple[int, Size, Size, Any]] | None:
    """(dim, size, output size, scale), or None where eager's kernels read a scale in different ways."""
    dims = range(2, x.rank)
    found = [(d, x.shape[d], out.shape[d], s) for d, s in zip(dims, (*scales, *[None] * x.rank))]
    for _, size, count, scale in found:
        if scale is not None and (not isinstance(scale, float) or scale <= 0):
            return None
        if scale and any(same(count, size * times) and scale != times for times in (1, 2)):
            return None
    return found if x.dtype.is_floating_point else None


def _nearest(exact: bool) -> Any:
    def rule(out: TensorType, x: Value, sizes: Any, *scales: Any) -> Any:
        if (dims := _spatial(out, x, scales)) is None:
            return NotImplemented
        x = ops.widen(x)
        for dim, size, count, scale in dims:
            times = count // size
            if times in (1, 2, 4, 8) and same(count, size * times) and scale in (None, times):
                spaced = ops.unsqueeze(x, [dim + 1])
                x = ops.reshape(
                    ops.expand(spaced, replaced(spaced.shape, dim + 1, times)), replaced(x.shape, dim, count)
                )
                continue
            if x.dtype != torch.float32 or (exact and not _is_clear_of_ties(size, count, scale)):
                return NotImplemented
            steps = ops.convert(prims.iota(count, x.device), x.dtype) + (0.5 if exact else 0.0)
            places = ops.convert(steps * _ratio(x, size, count, scale), torch.int64)
            x = _picked(x, dim, ops.minimum(places, size - 1))
        return x

    return rule


def _is_clear_of_ties(size: Size, count: Size, scale: float | None) -> bool:
    """Whether no output's centre lies midway between two inputs, where eager's kernels disagree."""
    if not isinstance(size, int) or not isinstance(count, int):
        return False
    centres = ((i + 0.5) * (1 / scale if scale else size / count) for i in range(count))
    return all(abs(centre - round(centre)) > 1e-6 * size for centre in centres)


for _rank in ("1d", "2d", "3d"):
    decomposes(getattr(aten, f"upsample_nearest{_rank}").default)(_nearest(exact=False))
    decomposes(getattr(aten, f"_upsample_nearest_exact{_rank}").default)(_nearest(exact=True))


def _cubic_weights(t: Value) -> dict[int, Value]:
    def near(x: Value) -> Value:
        return (1.25 * x - 2.25) * x * x + 1.0

    def far(x: Value) -> Value:
        return ((-0.75 * x + 3.75) * x - 6.0) * x + 3.0

    return {-1: far(t + 1.0), 0: near(t), 1: near(1.0 - t), 2: far(2.0 - t)}


def _interpolating(cubic: bool) -> Any:
    def rule(out: TensorType, x: Value, sizes: Any, align_corners: bool, *scales: Any) -> Any:
        if (dims := _spatial(out, x, scales)) is None:
            return NotImplemented
        x = ops.widen(x)
        for dim, size, count, scale in reversed(dims):
            steps = ops.convert(prims.iota(count, x.device), x.dtype)
            if align_corners:
                source = steps * _ratio(x, size - 1, max(count - 1, 1), None)
            else:
                source = (steps + 0.5) * _ratio(x, size, count, scale) - 0.5
            source = source if cubic else ops.maximum(source, 0.0)
            whole = ops.minimum(prims.floor(source), size - 1)
            part, first = ops.minimum(source - whole, 1.0), ops.convert(whole, torch.int64)
            weights = _cubic_weights(part) if cubic else {0: 1.0 - part, 1: part}
            terms = [
                _picked(x, dim, ops.maximum(ops.minimum(first + offset, size - 1), 0))
                * _along(weight, x, dim)
                for offset, weight in weights.items()
            ]
            x = reduce(ops.add, terms)
        return x

    return rule


# Torch's backward kernels are several times faster than the scatters that these rules would give.
_LINEAR = aten.upsample_linear1d.default, aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default
decomposes(*_LINEAR, torch_gradient=True)(_interpolating(cubic=False))
decomposes(aten.upsample_bicubic2d.default, torch_gradient=True)(_interpolating(cubic=True))
