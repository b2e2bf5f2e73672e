"""`x[index]` and `x[index] = value` as pure ops, for every form of index."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import ops, prims
from .expr import Size, ceil_divide, same
from .layout import Shape, dense_strides, inverse
from .trace import Kind, Operand, Symbol, TensorType, Value

Indices = tuple[Value | None, ...]  # one entry for each dim, or for each run of dims under a mask


def window(size: Size, start: Size | None, stop: Size | None, step: Size | None) -> tuple[Size, Size, Size]:
    """The start, length and step of a Python slice with a positive step."""

    def clamp(position: Size | None, default: Size) -> Size:
        if position is None or (isinstance(position, int) and position >= 2**62):
            return default if position is None else size
        return max(position + size, 0) if position < 0 else min(position, size)

    start, step = clamp(start, 0), 1 if step is None else step
    return start, ceil_divide(max(clamp(stop, size) - start, 0), step), step


def is_mask(index: Any) -> bool:
    return isinstance(index, Value) and index.dtype in (torch.bool, torch.uint8)


def wrapped(index: Value, size: Size) -> Value:
    """An int64 index in which negative entries have been counted from the end."""
    index = ops.convert(index, torch.int64)
    return ops.where(index < 0, index + size, index)


def _split(x: Value, index: tuple[Any, ...]) -> tuple[list[tuple[int, Size, Size, Size]], Shape, Indices]:
    """What torch does first: a window for each sliced dim, then the view's shape and its tensor indices."""
    named = sum(item.rank if is_mask(item) else 1 for item in index if item is not None and item is not ...)
    at = next((i for i, item in enumerate(index) if item is ...), len(index))
    windows: list[tuple[int, Size, Size, Size]] = []
    shape: list[Size] = []
    tensors: list[Value | None] = []
    dim = 0
    for item in (*index[:at], *[slice(None)] * (x.rank - named), *index[at + 1 :]):
        if item is None:
            shape.append(1)
            tensors.append(None)
        elif isinstance(item, Value):
            width = item.rank if is_mask(item) else 1
            shape += x.shape[dim : dim + width]
            tensors.append(item)
            dim += width
        elif isinstance(item, slice):
            windows.append((dim, *window(x.shape[dim], item.start, item.stop, item.step)))
            shape.append(windows[-1][2])
            tensors.append(None)
            dim += 1
        else:
            windows.append((dim, item + x.shape[dim] if item < 0 else item, 1, 1))
            dim += 1
    return windows, tuple(shape), tuple(tensors)


def _narrowed(x: Value, windows: list[tuple[int, Size, Size, Size]]) -> list[Value]:
    """`x`, and `x` after each window in turn."""
    views = [x]
    for dim, start, length, step in windows:
        views.append(ops.narrow(views[-1], dim, start, length, step))
    return views


@dataclass
class Advanced:
    """Integer tensor indices, in the form that `take` and `put` want: indexed dims first."""

    indices: tuple[Value, ...]
    to_front: tuple[int, ...]  # permutes the indexed tensor
    to_result: tuple[int, ...]  # permutes what `take` gives into what `x[index]` gives
    shape: Shape  # of `x[index]`

    @staticmethod
    def of(x: Value, tensors: Indices) -> "Advanced":
        found = {dim: index for dim, index in enumerate(tensors) if index is not None}
        indices = tuple(ops.broadcast(*(wrapped(index, x.shape[dim]) for dim, index in found.items())))
        others = [dim for dim in range(x.rank) if dim not in found]
        taken = (*indices[0].shape, *(x.shape[dim] for dim in others))
        # Indices that stand side by side leave their dims in place; scattered ones put them first.
        before = min(found) if max(found) - min(found) == len(found) - 1 else 0
        rank = indices[0].rank
        to_result = (*range(rank, rank + before), *range(rank), *range(rank + before, len(taken)))
        return Advanced(indices, (*found, *others), to_result, tuple(taken[dim] for dim in to_result))

    def take(self, x: Value) -> Value:
        return ops.permute(prims.take(ops.permute(x, self.to_front), self.indices), self.to_result)

    def put(self, x: Value, value: Value, combine: str) -> Value:
        updates = ops.permute(_fitted(value, self.shape), inverse(self.to_result))
        return ops.permute(
            put(ops.permute(x, self.to_front), self.indices, updates, combine), inverse(self.to_front)
        )


def put(x: Value, indices: tuple[Value, ...], updates: Value, combine: str) -> Value:
    """`prims.put` for any dtype."""
    if updates.numel == 0:
        return x
    if combine == "set":
        return prims.put(x, indices, updates, combine)
    wide = (
        torch.int32 if x.dtype.itemsize < 4 and not x.dtype.is_floating_point else ops.compute_dtype(x.dtype)
    )
    return ops.convert(prims.put(ops.convert(x, wide), indices, ops.convert(updates, wide), combine), x.dtype)


def along(x: Value, dim: int, index: Value) -> tuple[Value, ...]:
    """Indices for every dim of `x`: `index` for `dim`, and each element's own position elsewhere."""
    return tuple(index if d == dim else ops.positions(index.shape, d, x.device) for d in range(x.rank))


def _fitted(value: Value, shape: Shape) -> Value:
    return ops.expand(ops.reshape(value, value.shape[max(0, value.rank - len(shape)) :]), shape)


def _as_selection(x: Value, tensors: Indices, value_shape: Shape) -> tuple[Value, Shape] | None:
    """For one mask and a value that is alike wherever it holds: both shaped to broadcast against `x`."""
    found = [(dim, index) for dim, index in enumerate(tensors) if index is not None]
    if len(found) != 1:
        return None
    dim, mask = found[0]
    after = x.rank - dim - mask.rank
    shape = ((1,) * x.rank + value_shape)[-(dim + 1 + after) :]
    if not same(shape[dim], 1):
        return None
    mask = ops.reshape(ops.convert(mask, torch.bool), (*mask.shape, *[1] * after))
    return mask, (*shape[:dim], *[1] * (mask.rank - after), *shape[dim + 1 :])


def _setitem(x: Tensor, index: tuple[Any, ...], value: Any) -> Tensor:
    result = x.clone()
    result[index] = value
    return result


def _assign(x: Value, index: tuple[Any, ...], value: Operand) -> Value:
    value = ops.tensor(value, x.dtype, x.device)
    windows, shape, tensors = _split(x, index)
    views = _narrowed(x, windows)
    target = ops.reshape(views[-1], shape)
    if not any(tensors):
        patch = _fitted(value, shape)
    elif not any(map(is_mask, tensors)):
        patch = Advanced.of(target, tensors).put(target, value, "set")
    elif selection := _as_selection(target, tensors, value.shape):
        patch = ops.where(selection[0], ops.reshape(value, selection[1]), target)
    else:
        patch = masked_assign(target, tuple(slice(None) if t is None else t for t in tensors), value)
    patch = ops.reshape(patch, views[-1].shape)
    for view, (dim, start, _, step) in zip(views[-2::-1], windows[::-1]):
        patch = ops.slice_scatter(view, patch, dim, start, step)
    return prims.copy(patch, x.type.dense().strides)  # a new value, or the op would lose its gradient rule


def sum_assigned(x: Value, index: tuple[Any, ...], value_shape: Shape) -> Value:
    """`x[index]`, added up to the shape of a value that was assigned there."""
    windows, shape, tensors = _split(x, index)
    picked = ops.reshape(_narrowed(x, windows)[-1], shape)
    if not any(tensors):
        return ops.sum_to(picked, value_shape)
    if not any(map(is_mask, tensors)):
        return ops.sum_to(Advanced.of(picked, tensors).take(picked), value_shape)
    if selection := _as_selection(picked, tensors, value_shape):
        return ops.reshape(ops.sum_to(ops.where(selection[0], picked, 0), selection[1]), value_shape)
    return masked_sum(picked, tuple(slice(None) if t is None else t for t in tensors), value_shape)


def _masked_sum(x: Tensor, index: tuple[Any, ...], shape: tuple[int, ...]) -> Tensor:
    picked = x[index]
    return picked.sum_to_size(shape[max(0, len(shape) - picked.ndim) :]).reshape(shape)


def _masked_add(x: Tensor, index: tuple[Any, ...], value: Tensor) -> Tensor:
    return torch.ops.aten.index_put(x, [None if isinstance(i, slice) else i for i in index], value, True)


def _strided(x: Value, shape: Shape, strides: Shape, offset: Size) -> Value:
    places = ops.full(shape, offset, torch.int64, x.device)
    for dim, stride in enumerate(strides):
        places = places + ops.positions(shape, dim, x.device) * stride
    return prims.take(ops.reshape(ops.permute(x, x.type.order), (x.numel,)), (places,))


# `as_strided` on a dense tensor, with the offset counted from its first element.
strided = Symbol(
    "indexing.strided",
    Kind.VIEW,
    lambda x, shape, strides, offset: x.as_strided(shape, strides, x.storage_offset() + offset),
    decompose=_strided,
)

copy_with_setitem = Symbol("indexing.copy_with_setitem", Kind.OPAQUE, _setitem, decompose=_assign)

# Where a mask's count of true entries matters, torch does the work: that count is not a size in the trace.
masked_assign = Symbol(
    "indexing.masked_assign", Kind.OPAQUE, _setitem, lambda x, index, value: x.type.dense()
)
masked_sum = Symbol(
    "indexing.masked_sum",
    Kind.OPAQUE,
    _masked_sum,
    lambda x, index, shape: TensorType(shape, x.dtype, x.device, dense_strides(shape)),
)
masked_add = Symbol("indexing.masked_add", Kind.OPAQUE, _masked_add, lambda x, index, value: x.type.dense())
