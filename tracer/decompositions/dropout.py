"""Dropout. Torch draws each mask as it does in eager, as one byte for each element; kernels apply it."""

from collections.abc import Sequence
from typing import Any

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.layout import Shape, dense_strides
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Kind, Scalar, TensorType, Value, builder

from .table import decomposes, on_copies


def _bernoulli(x: Value, strides: Shape, probability: Scalar) -> Any:
    if not isinstance(probability, int | float) or not 0 <= probability <= 1:
        return NotImplemented
    mask = prims.bernoulli(x.shape, strides, x.dtype, x.device, probability)
    return indexing.copy_with_setitem(x, (...,), ops.convert(mask, x.dtype))  # the gradient of `x` is zero


@decomposes(aten.bernoulli.p)
def bernoulli(out: TensorType, x: Value, probability: Scalar = 0.5, generator: None = None) -> Any:
    return _bernoulli(x, dense_strides(x.shape), probability)


@decomposes(on_copies(aten.bernoulli_.float))
def bernoulli_in_place(out: Any, x: Value, probability: Scalar = 0.5, generator: None = None) -> Any:
    return _bernoulli(x, x.type.strides, probability)


def _is_aligned(x: Value) -> bool:
    """Whether `x` begins where its memory does: it is neither an input nor a slice."""
    op = builder().producers.get(x)
    while op is not None and op.symbol in (prims.reshape, prims.permute, prims.stop_gradient):
        op = builder().producers.get(op.args[0])
    return op is not None and op.symbol.kind is not Kind.VIEW


@decomposes(aten.native_dropout)
def dropout(out: Sequence[TensorType], x: Value, probability: Any, train: bool | None) -> Any:
    if train is False or not isinstance(probability, float) or not 0 < probability < 1:
        return NotImplemented
    stored = None if x.device.type == "cpu" or _is_aligned(x) else prims.stop_gradient(x)
    kept = prims.dropout_mask(x.shape, x.type.strides, x.dtype, x.device, probability, stored)
    return ops.widen(x) * ops.convert(kept, ops.compute_dtype(x.dtype)) * (1 / (1 - probability)), kept
