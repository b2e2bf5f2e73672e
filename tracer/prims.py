"""The primitives: each with its type rule and its meaning in torch.

They neither broadcast nor promote, and each result is rounded to its dtype. An elementwise
primitive also takes Python scalars, which stand for a tensor like its other operands.
"""

import builtins
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from . import philox, reference
from .expr import Size, same
from .layout import Shape, dense_strides, replaced, view_strides
from .trace import Kind, Operand, Scalar, Symbol, TensorType, Value

Dims = tuple[int, ...]
Values = tuple[Value, ...]
Types = tuple[TensorType, ...]


def primitive(kind: Kind, run: Callable[..., Any], random: bool = False) -> Callable[[Any], Symbol]:
    return lambda infer: Symbol(f"prims.{infer.__name__}", kind, run, infer, random=random)


def _require(holds: bool, message: str, *culprits: Any) -> None:
    if not holds:
        raise TypeError(f"{message}: {', '.join(map(repr, culprits))}")


def _same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(same, a, b)))


# Elementwise


def _like(operands: Sequence[Operand], dtype: torch.dtype | None = None) -> TensorType:
    tensors = [x for x in operands if isinstance(x, Value)]
    _require(all(_same_shape(x.shape, tensors[0].shape) for x in tensors), "shapes differ", *tensors)
    return max(tensors, key=lambda x: -x.type.strides.count(0)).type.dense(dtype=dtype)


def _common_dtype(operands: Sequence[Operand]) -> torch.dtype:
    dtypes = {x.dtype for x in operands if isinstance(x, Value)}
    _require(len(dtypes) == 1, "operands must have one dtype", *operands)
    return dtypes.pop()


def _elementwise(
    name: str, run: Callable[..., Any] | None = None, dtype: torch.dtype | None = None
) -> Symbol:
    def infer(*operands: Operand) -> TensorType:
        common = _common_dtype(operands)
        return _like(operands, dtype or common)

    return Symbol(f"prims.{name}", Kind.ELEMENTWISE, reference.on_tensors(run or getattr(torch, name)), infer)


exp, exp2, expm1, log, log2, log10, log1p = map(
    _elementwise, ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p"]
)
sin, cos, tan, asin, acos, atan = map(_elementwise, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_elementwise, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
sqrt, rsqrt, erf, erfc, lgamma = map(_elementwise, ["sqrt", "rsqrt", "erf", "erfc", "lgamma"])
floor, ceil, trunc, round, neg, abs = map(_elementwise, ["floor", "ceil", "trunc", "round", "neg", "abs"])
add, sub, mul, div, pow = map(_elementwise, ["add", "sub", "mul", "div", "pow"])
maximum, minimum, remainder, fmod = map(_elementwise, ["maximum", "minimum", "remainder", "fmod"])
atan2, hypot, copysign, nextafter = map(_elementwise, ["atan2", "hypot", "copysign", "nextafter"])
bitwise_not, bitwise_and, bitwise_or, bitwise_xor = map(
    _elementwise, ["bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"]
)
floor_div = _elementwise("floor_div", torch.floor_divide)
trunc_div = _elementwise("trunc_div", partial(torch.div, rounding_mode="trunc"))  # integers only
shift_left = _elementwise("shift_left", torch.bitwise_left_shift)
shift_right = _elementwise("shift_right", torch.bitwise_right_shift)
eq, ne, lt, le, signbit = (_elementwise(n, dtype=torch.bool) for n in ["eq", "ne", "lt", "le", "signbit"])

# Less accurate forms in float32, which an executor puts in once the gradients have been taken.
approx_exp, approx_tanh, approx_div = (
    _elementwise(f"approx_{name}", getattr(torch, name)) for name in ["exp", "tanh", "div"]
)
approx_reciprocal = _elementwise("approx_reciprocal", torch.reciprocal)  # of 1 or more


@primitive(Kind.ELEMENTWISE, reference.where)
def where(condition: Value, a: Operand, b: Operand) -> TensorType:
    _require(condition.dtype == torch.bool, "the condition must be bool", condition)
    return _like((a, b, condition), _common_dtype((a, b)))


@primitive(Kind.ELEMENTWISE, lambda x, dtype: x.to(dtype, copy=True))
def convert(x: Value, dtype: torch.dtype) -> TensorType:
    return x.type.dense(dtype=dtype)


@primitive(Kind.ELEMENTWISE, lambda z: z.real.clone())
def real(z: Value) -> TensorType:
    return z.type.dense(dtype=z.dtype.to_real())


@primitive(Kind.ELEMENTWISE, lambda z: z.imag.clone())
def imag(z: Value) -> TensorType:
    return z.type.dense(dtype=z.dtype.to_real())


@primitive(Kind.ELEMENTWISE, torch.complex)
def complex(real: Value, imag: Value) -> TensorType:
    return _like((real, imag), _common_dtype((real, imag)).to_complex())


@primitive(Kind.ELEMENTWISE, reference.copy)
def copy(x: Value, strides: Shape) -> TensorType:
    return replace(x.type, strides=strides)


@primitive(Kind.ELEMENTWISE, reference.check)
def check(x: Value, ok: Value) -> TensorType:
    """`x`, and a fault unless `ok` holds everywhere."""
    return _like((x, ok), x.dtype)


# Gradient markers: they change no value, and are gone once the VJP has been taken.


@primitive(Kind.VIEW, torch.detach)
def stop_gradient(x: Value) -> TensorType:
    return x.type


@primitive(Kind.VIEW, lambda new, old: new.detach())
def keep_gradient(new: Value, old: Value) -> TensorType:
    """`new`, whose gradient goes to `old` unchanged: a write that autograd did not see."""
    return new.type


@primitive(Kind.VIEW, lambda outputs, inputs, residuals, backward: outputs)
def custom_gradient(
    outputs: tuple[Value, ...], inputs: tuple[Value, ...], residuals: tuple[Value, ...], backward: Any
) -> tuple[TensorType, ...]:
    """`outputs`, where the trace `backward(*cotangents, *results, *residuals)` gives `inputs` gradients."""
    return tuple(x.type for x in outputs)


# What a program asks of autograd and `torch.func`. `expand.py` turns these into ordinary ops.


def _unexpanded(*_: Any) -> Any:
    raise NotImplementedError("this marker stands for other ops: see tracefuse.transforms.autodiff.expand")


@primitive(Kind.VIEW, lambda x: x)
def watch(x: Value) -> TensorType:
    """`x` under a new name, with respect to which something is differentiated."""
    return x.type


@primitive(Kind.VIEW, torch.detach)
def stop_tangent(x: Value) -> TensorType:
    return x.type


@primitive(Kind.OPAQUE, _unexpanded)
def pull_back(ys: Values, xs: Values, cotangents: Values, required: tuple[bool, ...]) -> Types:
    """The gradients of `xs`. One that does not exist is zero, unless it is `required`."""
    return tuple(x.type.dense() for x in xs)


@primitive(Kind.OPAQUE, _unexpanded)
def push_forward(ys: Values, xs: Values, tangents: Values, strict: bool) -> Types:
    """The tangents of `ys`, given those of the watched `xs`."""
    return tuple(y.type.dense() for y in ys)


@primitive(Kind.OPAQUE, _unexpanded)
def example(x: Value) -> TensorType:
    """Any one of `x[0]`, `x[1]` and so on."""
    return replace(x.type, shape=x.shape[1:], strides=x.type.strides[1:])


def stacked_type(x: Value, size: Size) -> TensorType:
    order = (0, *(dim + 1 for dim in x.type.order))
    return TensorType((size, *x.shape), x.dtype, x.device, dense_strides((size, *x.shape), order))


@primitive(Kind.OPAQUE, _unexpanded)
def stack_examples(ys: Values, examples: Values, size: Size, randomness: str) -> Types:
    """What `ys` are for each of the `size` values of `examples`."""
    return tuple(stacked_type(y, size) for y in ys)


# Views


@primitive(Kind.VIEW, torch.Tensor.expand)
def broadcast(x: Value, shape: Shape) -> TensorType:
    """Stretch dims of size 1. The rank stays."""
    _require(len(shape) == x.rank, "broadcast keeps the rank", x, shape)
    kept = [same(old, new) for old, new in zip(x.shape, shape)]
    _require(all(k or same(old, 1) for k, old in zip(kept, x.shape)), "cannot broadcast", x, shape)
    return replace(x.type, shape=shape, strides=tuple(s if k else 0 for k, s in zip(kept, x.type.strides)))


@primitive(Kind.VIEW, torch.reshape)
def reshape(x: Value, shape: Shape) -> TensorType:
    strides = view_strides(x.shape, x.type.strides, shape)
    _require(strides is not None and same(x.numel, math.prod(shape)), "cannot view", x, shape)
    return replace(x.type, shape=shape, strides=strides or ())


@primitive(Kind.VIEW, torch.permute)
def permute(x: Value, dims: Dims) -> TensorType:
    _require(sorted(dims) == list(range(x.rank)), "not a permutation", x, dims)
    shape, strides = (tuple(items[dim] for dim in dims) for items in (x.shape, x.type.strides))
    return replace(x.type, shape=shape, strides=strides)


@primitive(Kind.VIEW, reference.narrow)
def narrow(x: Value, dim: int, start: Size, length: Size, step: Size) -> TensorType:
    """The elements `start + i * step` of `dim`, for `i` below `length`."""
    strides = replaced(x.type.strides, dim, x.type.strides[dim] * step)
    return replace(x.type, shape=replaced(x.shape, dim, length), strides=strides)


@primitive(Kind.VIEW, reference.conform)
def conform(x: Value, shape: Shape, strides: Shape, dtype: torch.dtype) -> TensorType:
    """`x` with exactly this type. It copies only if torch made `x` otherwise than its fake said."""
    return TensorType(shape, dtype, x.device, strides)


# Its first argument, once all the others are in memory: it keeps a computation at its place in the trace.
after = Symbol("after", Kind.VIEW, lambda x, *others: x)


# Making and moving elements


@primitive(Kind.MOVEMENT, reference.full)
def full(shape: Shape, fill: Scalar, dtype: torch.dtype, device: torch.device) -> TensorType:
    return TensorType(shape, dtype, device, dense_strides(shape))


@primitive(Kind.MOVEMENT, lambda length, device: torch.arange(length, device=device))
def iota(length: Size, device: torch.device) -> TensorType:
    return TensorType((length,), torch.int64, device, (1,))


@primitive(Kind.MOVEMENT, torch.flip)
def flip(x: Value, dims: Dims) -> TensorType:
    return x.type.dense()


@primitive(Kind.MOVEMENT, torch.cat)
def cat(parts: tuple[Value, ...], dim: int) -> TensorType:
    _common_dtype(parts)
    return parts[0].type.dense(replaced(parts[0].shape, dim, builtins.sum(x.shape[dim] for x in parts)))


@primitive(Kind.MOVEMENT, reference.slice_scatter)
def overlay(x: Value, patch: Value, dim: int, start: Size, step: Size) -> TensorType:
    """`x` with `patch` in place of the elements that `narrow` would pick."""
    _common_dtype((x, patch))
    _require(_same_shape(replaced(x.shape, dim, 0), replaced(patch.shape, dim, 0)), "no fit", x, patch)
    return x.type.dense()


@primitive(Kind.MOVEMENT, reference.take)
def take(x: Value, indices: tuple[Value, ...]) -> TensorType:
    """`x[indices]`, for int64 indices of one shape into the first dims. A negative index is a fault."""
    shape = (*_like(indices).shape, *x.shape[len(indices) :])
    return TensorType(shape, x.dtype, x.device, dense_strides(shape))


@primitive(Kind.SCATTER, reference.put)
def put(x: Value, indices: tuple[Value, ...], updates: Value, combine: str) -> TensorType:
    """Combine `updates` into `x` where `take` would read them, by "sum", "prod", "amax" or "amin".

    With "set", the last of the updates for a place takes it.
    """
    _common_dtype((x, updates))
    _require(_same_shape(updates.shape, (*_like(indices).shape, *x.shape[len(indices) :])), "no fit", updates)
    return x.type.dense()


@primitive(Kind.SCATTER, reference.write)
def write(
    x: Value,
    strides: Shape,
    window: tuple[Shape, Shape, Size],
    indices: tuple[Value, ...],
    updates: Value,
    combine: str,
    checks: bool,
) -> TensorType:
    """`x` with these strides, after a `put` into the view that has the shape, strides and offset in `window`.

    Without indices the whole view is set. Updates of a wider dtype are combined in that one.
    If it `checks` no indices, an earlier op has. Only `transforms.passes.writes` makes this op.
    """
    return replace(x.type, strides=strides)


# Reductions drop their dims.


def _reduction(name: str) -> Symbol:
    def infer(x: Value, dims: Dims) -> TensorType:
        _require(len(dims) > 0 and list(dims) == sorted(set(dims)), "dims must ascend", x, dims)
        kept = [dim for dim in range(x.rank) if dim not in dims]
        shape = tuple(x.shape[dim] for dim in kept)
        order = tuple(kept.index(dim) for dim in x.type.order if dim in kept)
        return TensorType(shape, x.dtype, x.device, dense_strides(shape, order))

    return Symbol(f"prims.{name}", Kind.REDUCTION, partial(reference.reduce, name), infer)


sum, prod, amax, amin = map(_reduction, ["sum", "prod", "amax", "amin"])


@primitive(Kind.SCAN, reference.scan)
def scan(x: Value, dim: int, combine: str) -> TensorType:
    """Running "sum", "prod", "amax" or "amin" along `dim`."""
    return x.type.dense()


# Contractions. An executor that generates them puts them in the place of library calls, after autodiff.


@primitive(Kind.CONTRACTION, lambda a, b: torch.matmul(a.float(), b.float()).contiguous())
def product(a: Value, b: Value) -> TensorType:
    """`a @ b` in float32, of two matrices or two equally long batches of them."""
    fits = a.rank in (2, 3) and _same_shape((*a.shape[:-2], a.shape[-1]), b.shape[:-1])
    _require(fits, "cannot multiply", a, b)
    shape = (*a.shape[:-1], b.shape[-1])
    return TensorType(shape, torch.float32, a.device, dense_strides(shape))


@primitive(Kind.CONTRACTION, reference.convolution)
def convolution(
    x: Value,
    weight: Value,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: Size,
    margins: tuple[Shape, ...],
) -> TensorType:
    """`conv2d` in float32, where `x`, `weight` and the result have their channels as the last dim.

    `margins` has the zeros before and after the rows, and the columns. They are multiplied by the weights,
    while `padding` is skipped. That differs only if a weight is not finite.
    """
    _require(same(x.shape[3], weight.shape[3] * groups), "cannot convolve", x, weight)
    lengths = (
        size + before + after + 2 * own for size, (before, after), own in zip(x.shape[1:], margins, padding)
    )
    spans = (gap * (taps - 1) + 1 for gap, taps in zip(dilation, weight.shape[1:]))
    counts = ((length - span) // step + 1 for length, span, step in zip(lengths, spans, stride))
    shape = (x.shape[0], *counts, weight.shape[0])
    return TensorType(shape, torch.float32, x.device, dense_strides(shape))


# Random masks. Torch draws them, and which numbers it takes depends on all of these arguments.


@primitive(Kind.OPAQUE, reference.bernoulli, random=True)
def bernoulli(shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device, p: float) -> TensorType:
    """Where `bernoulli_(p)` puts ones in a tensor of this type."""
    return TensorType(shape, dtype, device, strides).dense(dtype=torch.bool)


@primitive(Kind.OPAQUE, reference.dropout_mask, random=True)
def dropout_mask(
    shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device, p: float, x: Value | None
) -> TensorType:
    """What `native_dropout` keeps of such a tensor. On CUDA its address counts too, so it may be given."""
    return TensorType(shape, dtype, device, strides).dense(dtype=torch.bool)


@primitive(Kind.OPAQUE, philox.draw_seed, random=True)
def dropout_seed(
    shape: Shape,
    strides: Shape,
    dtype: torch.dtype,
    device: torch.device,
    p: float,
    x: Value | None,
    width: int,
    threads: int,
) -> TensorType:
    """What `seeded_mask` makes `dropout_mask`'s result of. It may be longer than its type: see `philox`."""
    return TensorType((philox.LENGTH,), torch.int64, device, (1,))


@primitive(Kind.MOVEMENT, philox.mask)
def seeded_mask(seed: Value, shape: Shape, strides: Shape, width: int, threads: int) -> TensorType:
    return TensorType(shape, torch.bool, seed.device, strides)
