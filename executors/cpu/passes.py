"""Trace rewrites that speed up the products, convolutions and pools that torch runs on the CPU."""

from collections.abc import Callable
from typing import Any

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Kind, Op, Symbol, TensorType, Trace, Value, builder, substituted
from tracefuse.tracer.traits import is_matmul, operator_behind

from .memory import allocate_large

_ALWAYS_FRESH = 32 << 20  # bytes; from this size on, malloc maps new pages for every buffer
_CHANNELS_LAST = (0, 2, 3, 1)
_LANES = 8
_WORTH_TURNING = 1 << 18  # bytes of the image


def _accumulates(op: Op) -> bool:
    """Whether the product may be added into its first argument in place."""
    return op.symbol.run is aten.addmm.default and op.args[0].type == op.result.type


allocation = Symbol("allocate_large", Kind.OPAQUE, allocate_large)


def products_on_huge_pages(trace: Trace) -> Trace:
    """Give the largest products a buffer of ours to write into."""
    return rewrite(trace, "huge pages", _on_huge_pages)


def _on_huge_pages(op: Op) -> Value | None:
    if not is_matmul(op) or _accumulates(op):
        return None
    type = op.result.type
    if type.device.type != "cpu" or type.nbytes < _ALWAYS_FRESH:
        return None
    options = {"dtype": type.dtype, "device": type.device}
    out = builder().add(allocation, (type.shape, type.strides), options, Value(type))
    into = operator(operator_behind(op).overloadpacket.out)
    return builder().add(into, op.args, op.kwargs | {"out": out}, op.result)


def _has_thin_groups(weight: Value, transposed: bool, groups: int) -> bool:
    return groups > 1 and not transposed and weight.dtype == torch.float32 and hint(weight.shape[1]) < _LANES


def _convolution(x: Value, weight: Value, *options: Any) -> bool:
    return _has_thin_groups(weight, options[4], options[6]) and hint(weight.shape[1]) > 1


def _convolution_backward(g: Value, x: Value, weight: Value, *options: Any) -> bool:
    is_small_depthwise = hint(weight.shape[1]) == 1 and hint(weight.shape[3]) <= 3
    return _has_thin_groups(weight, options[4], options[6]) and not is_small_depthwise and options[7][1]


# For each operator, how many of its first arguments are images, and when it gains.
_GAINS: dict[Any, tuple[int, Callable[..., bool]]] = {
    aten.max_pool2d_with_indices.default: (1, lambda *_: True),
    aten.convolution.default: (1, _convolution),
    aten.convolution_backward.default: (2, _convolution_backward),
}


def _turned(type: TensorType) -> TensorType:
    if len(type.shape) != 4:
        return type
    return TensorType(type.shape, type.dtype, type.device, dense_strides(type.shape, _CHANNELS_LAST))


def _images_to_turn(op: Op) -> int:
    if op.symbol.run not in _GAINS or op.kwargs:
        return 0
    count, gains = _GAINS[op.symbol.run]
    x = op.args[count - 1]
    if x.device.type != "cpu" or x.rank != 4 or x.type.nbytes < _WORTH_TURNING or hint(x.shape[1]) < _LANES:
        return 0
    return count if x.type.order != _CHANNELS_LAST and gains(*op.args) else 0


def images_channels_last(trace: Trace) -> Trace:
    """Hand torch images channels-last where that is faster. The copy fuses with the kernel before it."""
    return rewrite(trace, "channels last", _channels_last)


def _channels_last(op: Op) -> list[Value] | None:
    count = _images_to_turn(op)
    if not count:
        return None
    images = [ops.with_strides(x, _turned(x.type).strides) for x in op.args[:count]]
    turned = {old: Value(_turned(old.type)) for old in op.outputs}
    builder().add(op.symbol, [*images, *op.args[count:]], {}, substituted(op.result, turned))
    # Each is stored, or a norm would read across its lines on every pass.
    return [
        prims.conform(ops.with_strides(new, old.type.strides), old.shape, old.type.strides, old.dtype)
        for old, new in turned.items()
    ]
