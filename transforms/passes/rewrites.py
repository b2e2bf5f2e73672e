"""Algebraic rewrites that keep results bit-identical. Each takes an op's arguments; None means no match."""

from collections.abc import Callable
from typing import Any

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import Size
from tracefuse.tracer.layout import Shape, replaced, same_layout, view_strides
from tracefuse.tracer.trace import Operand, Symbol, Value, builder

REWRITES: dict[Symbol, list[Callable[..., Any]]] = {}


def simplifies(*symbols: Symbol) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        for symbol in symbols:
            REWRITES.setdefault(symbol, []).append(rule)
        return rule

    return register


def made_by(symbol: Symbol, x: Any) -> tuple[Any, ...]:
    """The arguments of the op that made `x`, if it is a `symbol`."""
    op = builder().producers.get(x) if isinstance(x, Value) else None
    return op.args if op is not None and op.symbol is symbol else ()


@simplifies(prims.stop_gradient, prims.keep_gradient, prims.custom_gradient)
def drop_marker(x: Any, *_: Any) -> Any:
    return x


@simplifies(prims.copy)
def drop_idle_copy(x: Value, strides: Shape) -> Value | None:
    if same_layout(x.shape, x.type.strides, strides):
        return x
    return ops.with_strides(inner[0], strides) if (inner := made_by(prims.copy, x)) else None


_HOLDS_EXACTLY = {
    torch.float32: (torch.float16, torch.bfloat16),
    torch.float64: (torch.float16, torch.bfloat16, torch.float32),
}


@simplifies(prims.convert)
def skip_lossless_cast(x: Value, dtype: torch.dtype) -> Value | None:
    """bf16 -> f32 -> bf16 changes nothing; f32 -> bf16 -> f32 rounds, so it stays."""
    inner = made_by(prims.convert, x)
    return (
        ops.convert(inner[0], dtype) if inner and inner[0].dtype in _HOLDS_EXACTLY.get(x.dtype, ()) else None
    )


simplifies(prims.real)(lambda z: next(iter(made_by(prims.complex, z)), None))
simplifies(prims.imag)(lambda z: next(reversed(made_by(prims.complex, z)), None))


@simplifies(prims.mul, prims.div)
def drop_unit_scale(x: Operand, scale: Operand) -> Operand | None:
    return x if scale == 1 else None


@simplifies(prims.where)
def drop_idle_choice(condition: Value, a: Operand, b: Operand) -> Operand | None:
    return a if a is b else None


@simplifies(prims.reshape)
def merge_reshapes(x: Value, shape: Shape) -> Value | None:
    inner = made_by(prims.reshape, x)
    return (
        ops.reshape(inner[0], shape)
        if inner and view_strides(inner[0].shape, inner[0].type.strides, shape) is not None
        else None
    )


@simplifies(prims.permute)
def merge_permutes(x: Value, dims: tuple[int, ...]) -> Value | None:
    return (
        ops.permute(inner[0], [inner[1][dim] for dim in dims])
        if (inner := made_by(prims.permute, x))
        else None
    )


def _patched(x: Value, dim: int, start: Size, length: Size, step: Size) -> tuple[Any, ...]:
    inner = made_by(prims.overlay, x)
    return inner if inner and inner[2:] == (dim, start, step) and inner[1].shape[dim] == length else ()


@simplifies(prims.overlay)
def drop_hidden_patch(x: Value, patch: Value, dim: int, start: Size, step: Size) -> Value | None:
    if made_by(prims.narrow, patch) == (x, dim, start, patch.shape[dim], step):
        return x
    inner = _patched(x, dim, start, patch.shape[dim], step)
    return prims.overlay(inner[0], patch, dim, start, step) if inner else None


def _varies_along(x: Operand, dim: int) -> bool:
    return isinstance(x, Value) and x.type.strides[dim] != 0


def is_position(x: Operand, dim: int) -> bool:
    if not isinstance(x, Value):
        return False
    source = (made_by(prims.broadcast, x) or (x,))[0]
    on_dim = source.shape == replaced([1] * x.rank, dim, x.shape[dim])
    return on_dim and bool(made_by(prims.iota, (made_by(prims.reshape, source) or (source,))[0]))


@simplifies(prims.sum)
def sum_of_one_hot(x: Value, dims: tuple[int, ...]) -> Value | None:
    """A row that is zero but for one place adds up to that entry, as in cross entropy's backward."""
    choice = made_by(prims.where, x)
    test = made_by(prims.eq, choice[0]) if choice and choice[2] == 0 and len(dims) == 1 else ()
    dim = dims[0]
    if not test or not is_position(test[0], dim) or not isinstance(test[1], Value):
        return None
    if _varies_along(test[1], dim) or _varies_along(choice[1], dim):
        return None
    index, entry = (ops.narrow(v, dim, 0, 1) for v in (test[1], choice[1]))
    total = ops.where((index >= 0) & (index < x.shape[dim]), entry, 0)
    return ops.reshape(total, (*x.shape[:dim], *x.shape[dim + 1 :]))
