"""Operators that make tensors, view them or move their elements."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracefuse.tracer import composites, indexing, ops, prims
from tracefuse.tracer.expr import Size
from tracefuse.tracer.layout import inverse, replaced
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Operand, Scalar, TensorType, Value

from .arithmetic import fits, promoted
from .table import FUSIBLE_DTYPES, decomposes, decomposes_in_torch

# Views


@decomposes(
    aten.alias,
    aten.view.default,
    aten._unsafe_view,
    aten._reshape_alias,
    aten.reshape,
    aten.squeeze,
    aten.unsqueeze,
    any_tensor=True,
)
def reshape(out: TensorType, x: Value, *_: Any) -> Value:
    return ops.reshape(x, out.shape)


decomposes(aten.expand, any_tensor=True)(lambda out, x, *_: ops.expand(x, out.shape))
decomposes(aten.permute, any_tensor=True)(lambda out, x, dims: ops.permute(x, [dim % x.rank for dim in dims]))
decomposes(aten._neg_view, any_tensor=True)(lambda out, x: -x)
decomposes(aten.t, any_tensor=True)(lambda out, x: ops.permute(x, range(x.rank)[::-1]))


@decomposes(aten.transpose.int, any_tensor=True)
def transpose(out: TensorType, x: Value, a: int, b: int) -> Value:
    dims = list(range(x.rank))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return ops.permute(x, dims)


@decomposes(aten.slice.Tensor, any_tensor=True)
def slice_(out: TensorType, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    start, _, step = indexing.window(x.shape[dim], start, None, step)
    return ops.narrow(x, dim % x.rank, start, out.shape[dim], step)


@decomposes(aten.select.int, any_tensor=True)
def select(out: TensorType, x: Value, dim: int, index: Size) -> Value:
    return ops.reshape(
        ops.narrow(x, dim % x.rank, index + x.shape[dim] if index < 0 else index, 1), out.shape
    )


@decomposes(
    aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes, any_tensor=True
)
def split(out: Sequence[TensorType], x: Value, sizes: Any, dim: int = 0) -> Any:
    return composites.split(x, tuple(part.shape[dim] for part in out), dim % x.rank)


@decomposes(aten.unbind.int, any_tensor=True)
def unbind(out: Sequence[TensorType], x: Value, dim: int = 0) -> Any:
    return composites.split(x, (1,) * len(out), dim % x.rank)


@decomposes(aten.diagonal.default)
def diagonal(out: TensorType, x: Value, offset: Size = 0, first: int = 0, second: int = 1) -> Value:
    first, second = first % x.rank, second % x.rank
    x = ops.permute(x, [first, second, *(dim for dim in range(x.rank) if dim not in (first, second))])
    steps = prims.iota(out.shape[-1], x.device)
    return ops.move_dim(prims.take(x, (steps + max(-offset, 0), steps + max(offset, 0))), 0, -1)


@decomposes(aten.unfold)
def unfold(out: TensorType, x: Value, dim: int, size: Size, step: Size) -> Value:
    if x.rank == 0:
        return x
    windows = (out.shape[dim % x.rank], size)
    places = ops.positions(windows, 0, x.device) * step + ops.positions(windows, 1, x.device)
    return ops.move_dim(ops.move_dim(prims.take(ops.move_dim(x, dim, 0), (places,)), 1, -1), 0, dim % x.rank)


_COPIED_VIEWS = (
    "alias diagonal expand narrow permute split_with_sizes squeeze t transpose unbind unfold unsqueeze"
)
for _name in _COPIED_VIEWS.split():
    decomposes_in_torch(getattr(aten, f"{_name}_copy"))(getattr(aten, _name))
decomposes(aten.view_copy.default)(reshape)

# Copies and constants


@decomposes(aten.clone, aten._to_copy)
def clone(out: TensorType, x: Value, **options: Any) -> Any:
    if options.get("pin_memory"):
        return NotImplemented
    return prims.convert(x, out.dtype) if x.dtype != out.dtype else prims.copy(x, out.dense().strides)


def _overwritten(old: Value, new: Value) -> Value:
    """`new`, in a form that gives `old` a gradient of zeros as eager does, instead of none."""
    return indexing.copy_with_setitem(old, (...,), new)


decomposes(aten.copy.default)(lambda out, x, source, non_blocking=False: _overwritten(x, source))
decomposes(aten.zero)(lambda out, x: _overwritten(x, ops.full((), 0, out.dtype, out.device)))


@decomposes(aten.fill)
def fill(out: TensorType, x: Value, value: Operand) -> Any:
    return (
        _overwritten(x, ops.tensor(value, out.dtype, out.device))
        if fits(value, out.dtype)
        else NotImplemented
    )


def _constant(position: int | None, default: Scalar = 0) -> Any:
    def rule(out: TensorType, *args: Any, **options: Any) -> Any:
        value = default if position is None else args[position]
        if options.get("pin_memory") or out.dtype not in FUSIBLE_DTYPES:
            return NotImplemented
        return (
            ops.full(out.shape, value, out.dtype, out.device)
            if fits(value, out.dtype) and out.is_dense
            else NotImplemented
        )

    return rule


decomposes(aten.zeros, aten.zeros_like, aten.new_zeros, any_tensor=True)(_constant(None))
decomposes(aten._efficientzerotensor, any_tensor=True)(_constant(None))  # a real one has no memory
decomposes(aten.empty, aten.empty_like, aten.new_empty, any_tensor=True)(_constant(None))
decomposes(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted, any_tensor=True)(_constant(None))
decomposes(aten.ones, aten.ones_like, aten.new_ones, any_tensor=True)(_constant(None, 1))
decomposes(aten.scalar_tensor, any_tensor=True)(_constant(0))
decomposes(aten.full, aten.full_like, any_tensor=True)(_constant(1))
decomposes(aten.new_full, any_tensor=True)(_constant(2))


@decomposes(aten.arange)
def arange(out: TensorType, *bounds: Scalar, **options: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    values = prims.iota(out.shape[0], out.device)
    if not all(isinstance(number, Size) for number in (start, step)):
        if not out.dtype.is_floating_point:
            return NotImplemented
        values = ops.convert(values, torch.float64)
    values = values if step == 1 else values * promoted(step, values.dtype)
    return values if start == 0 else values + promoted(start, values.dtype)


@decomposes(aten.eye)
def eye(out: TensorType, *sizes: Size, **options: Any) -> Value:
    return ops.eq(*(ops.positions(out.shape, dim, out.device) for dim in (0, 1)))


# Rearranging


@decomposes(aten.cat.default, any_tensor=True)
def cat(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Any:
    filled = tuple(ops.convert(part, out.dtype) for part in parts if 0 not in part.shape)
    if not filled or any(part.device != out.device or part.dtype not in FUSIBLE_DTYPES for part in parts):
        return NotImplemented
    return filled[0] if len(parts) == 1 else prims.cat(filled, dim % len(out.shape))


@decomposes(aten.stack.default)
def stack(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Any:
    return cat(out, [ops.unsqueeze(part, [dim % len(out.shape)]) for part in parts], dim)


@decomposes(aten.constant_pad_nd)
def constant_pad(out: TensorType, x: Value, widths: Sequence[Size], value: Scalar = 0) -> Any:
    for dim, before, after in zip(range(x.rank)[::-1], widths[::2], widths[1::2]):
        kept = x.shape[dim] + min(before, 0) + min(after, 0)
        if kept <= 0 or not fits(value, out.dtype):
            return NotImplemented
        x = ops.pad(ops.narrow(x, dim, max(-before, 0), kept), dim, max(before, 0), max(after, 0), value)
    return x


def _padding(border: Callable[[Value, int, Size, bool], Value]) -> Any:
    """`border(x, dim, width, at_end)` is what to put on one side of `x`. A negative width crops."""

    def rule(out: TensorType, x: Value, widths: Sequence[Size]) -> Value:
        x = ops.widen(x)  # so that the gradients of repeated elements add up in float32
        for dim, before, after in zip(range(x.rank)[::-1], widths[::2], widths[1::2]):
            parts = [border(x, dim, before, False)] if before > 0 else []
            parts += [x, border(x, dim, after, True)] if after > 0 else [x]
            x = prims.cat(tuple(parts), dim) if len(parts) > 1 else x
            x = ops.narrow(x, dim, max(-before, 0), out.shape[dim])
        return x

    return rule


def _mirrored(x: Value, dim: int, width: Size, at_end: bool) -> Value:
    return prims.flip(ops.narrow(x, dim, x.shape[dim] - 1 - width if at_end else 1, width), (dim,))


def _repeated(x: Value, dim: int, width: Size, at_end: bool) -> Value:
    return ops.expand(ops.narrow(x, dim, x.shape[dim] - 1 if at_end else 0, 1), replaced(x.shape, dim, width))


decomposes(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(_padding(_mirrored))
decomposes(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(_padding(_repeated))
decomposes(aten.flip)(
    lambda out, x, dims: prims.flip(x, tuple(dim % x.rank for dim in dims)) if x.rank else x
)


@decomposes(aten.repeat)
def repeat(out: TensorType, x: Value, counts: Sequence[Size]) -> Value:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    spaced = ops.reshape(x, [size for old in shape for size in (1, old)])
    return ops.reshape(ops.expand(spaced, [size for pair in zip(counts, shape) for size in pair]), out.shape)


def _triangle(keep: Any) -> Any:
    def rule(out: TensorType, x: Value, diagonal: Size = 0) -> Value:
        rows, columns = (ops.positions(x.shape[-2:], dim, x.device) for dim in (0, 1))
        return ops.where(keep(columns - rows, diagonal), x, 0)

    return rule


decomposes(aten.tril)(_triangle(ops.le))
decomposes(aten.triu)(_triangle(lambda offset, diagonal: offset >= diagonal))


@decomposes(aten.slice_scatter)
def slice_scatter(
    out: TensorType, x: Value, patch: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Value:
    return indexing.copy_with_setitem(x, (*[slice(None)] * (dim % x.rank), slice(start, end, step)), patch)


@decomposes(aten.select_scatter)
def select_scatter(out: TensorType, x: Value, patch: Value, dim: int, index: Size) -> Value:
    return indexing.copy_with_setitem(x, (*[slice(None)] * (dim % x.rank), index), patch)


@decomposes(aten.diagonal_scatter, torch_gradient=True)
def diagonal_scatter(
    out: TensorType, x: Value, patch: Value, offset: Size = 0, first: int = 0, second: int = 1
) -> Value:
    dims = first % x.rank, second % x.rank
    rows, columns = (ops.positions([x.shape[dim] for dim in dims], at, x.device) for at in (0, 1))
    steps = ops.minimum(ops.minimum(rows, columns), patch.shape[-1] - 1)
    spread = prims.take(ops.move_dim(ops.convert(patch, x.dtype), -1, 0), (steps,))
    order = (*dims, *(dim for dim in range(x.rank) if dim not in dims))
    on_it = ops.unsqueeze(ops.eq(columns - rows, offset), range(2, x.rank))
    return ops.permute(ops.where(on_it, spread, ops.permute(x, order)), inverse(order))
