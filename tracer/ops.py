"""The vocabulary of decompositions and gradient rules: primitives with broadcasting and shape helpers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import prims
from .expr import Size, same
from .layout import Shape, dense_strides, replaced, same_layout, view_strides
from .trace import OPERATORS, Operand, Scalar, Symbol, Value, builder

HALVES = (torch.float16, torch.bfloat16)
FLOAT8 = (
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def convert(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else prims.convert(x, dtype)


def widen(x: Value) -> Value:
    return convert(x, compute_dtype(x.dtype))


def full(shape: Sequence[Size], fill: Scalar, dtype: torch.dtype, device: torch.device) -> Value:
    return prims.full(tuple(shape), fill, dtype, device)


def full_like(x: Value, fill: Scalar, shape: Sequence[Size] | None = None) -> Value:
    """A constant like `x`, with dims in the order of `x` so that it does not sway a result's layout."""
    type = x.type.dense(None if shape is None else tuple(shape))
    return with_strides(prims.full(type.shape, fill, x.dtype, x.device), type.strides)


def tensor(x: Operand, dtype: torch.dtype, device: torch.device) -> Value:
    return convert(x, dtype) if isinstance(x, Value) else full((), x, dtype, device)


def after(x: Value, *others: Value) -> Value:
    return builder().add(prims.after, (x, *others), {}, Value(x.type))


# Shapes


def with_strides(x: Value, strides: Shape) -> Value:
    return x if same_layout(x.shape, x.type.strides, strides) else prims.copy(x, strides)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if view_strides(x.shape, x.type.strides, shape) is None:
        x = prims.copy(x, dense_strides(x.shape))
    return prims.reshape(x, shape)


def permute(x: Value, dims: Sequence[int]) -> Value:
    return x if list(dims) == list(range(x.rank)) else prims.permute(x, tuple(dims))


def move_dim(x: Value, source: int, destination: int) -> Value:
    dims = [dim for dim in range(x.rank) if dim != source % x.rank]
    dims.insert(destination % x.rank, source % x.rank)
    return permute(x, dims)


def transpose(x: Value) -> Value:
    return move_dim(x, -1, -2)


def unsqueeze(x: Value, dims: Sequence[int]) -> Value:
    """Insert dims of size 1, so that they stand at `dims` in the result."""
    sizes = iter(x.shape)
    return reshape(x, [1 if dim in dims else next(sizes) for dim in range(x.rank + len(dims))])


def expand(x: Value, shape: Sequence[Size]) -> Value:
    x = unsqueeze(x, range(len(shape) - x.rank))
    return x if x.shape == tuple(shape) else prims.broadcast(x, tuple(shape))


def narrow(x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
    return x if (start, length, step) == (0, x.shape[dim], 1) else prims.narrow(x, dim, start, length, step)


def slice_scatter(x: Value, patch: Value, dim: int, start: Size, step: Size = 1) -> Value:
    if patch.shape[dim] == 0:
        return x
    return patch if patch.shape[dim] == x.shape[dim] else prims.overlay(x, patch, dim, start, step)


def pad(x: Value, dim: int, before: Size, after: Size, fill: Scalar = 0) -> Value:
    background = full_like(x, fill, replaced(x.shape, dim, before + x.shape[dim] + after))
    return slice_scatter(background, x, dim, before)


def positions(shape: Sequence[Size], dim: int, device: torch.device) -> Value:
    """Each element's index along `dim`."""
    return expand(reshape(prims.iota(shape[dim], device), replaced([1] * len(shape), dim, shape[dim])), shape)


def numbered(shape: Sequence[Size], device: torch.device) -> Value:
    """Each element's place in row-major order."""
    return reshape(prims.iota(math.prod(shape), device), shape)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((size for size in sizes if not same(size, 1)), 1) for sizes in zip(*padded))


def broadcast(*operands: Any) -> list[Any]:
    shapes = [x.shape for x in operands if isinstance(x, Value)]
    if shapes.count(shapes[0]) == len(shapes):
        return list(operands)
    shape = broadcast_shape(shapes)
    return [expand(x, shape) if isinstance(x, Value) else x for x in operands]


# Arithmetic


def _broadcasting(primitive: Symbol) -> Callable[..., Value]:
    return lambda *operands: primitive(*broadcast(*operands))


add, sub, mul, div, pow = map(_broadcasting, (prims.add, prims.sub, prims.mul, prims.div, prims.pow))
maximum, minimum, where = map(_broadcasting, (prims.maximum, prims.minimum, prims.where))
eq, ne, lt, le, check = map(_broadcasting, (prims.eq, prims.ne, prims.lt, prims.le, prims.check))
bitwise_and, bitwise_or = map(_broadcasting, (prims.bitwise_and, prims.bitwise_or))
neg, bitwise_not = prims.neg, prims.bitwise_not


def is_nan(x: Value) -> Value:
    return ne(x, x)


def sign(x: Value) -> Value:
    return convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


# Reductions


def reduce(primitive: Symbol, x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    """Reduce over `dims`, if there are any. Half types add up in float32."""
    dims = tuple(sorted(dims))
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    if all(x.shape[dim] == 1 for dim in dims):
        return reshape(x, shape)
    if any(x.shape[dim] == 0 for dim in dims):
        return full(shape, {prims.sum: 0, prims.prod: 1}[primitive], x.dtype, x.device)
    return reshape(convert(primitive(widen(x), dims), x.dtype), shape)


def sum(x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    return reduce(prims.sum, x, dims, keepdim)


def mean(x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    return sum(x, dims, keepdim) / math.prod(x.shape[dim] for dim in dims)


def sum_to(x: Value, shape: Sequence[Size]) -> Value:
    """Undo broadcasting from `shape` by adding up."""
    padded = ((1,) * x.rank + tuple(shape))[len(shape) :]
    return reshape(sum(x, [dim for dim in range(x.rank) if not same(x.shape[dim], padded[dim])]), shape)


OPERATORS.update(add=add, sub=sub, mul=mul, div=div, neg=neg, lt=lt, le=le)
OPERATORS.update(bitwise_and=bitwise_and, bitwise_or=bitwise_or, bitwise_not=bitwise_not)
