"""Keeps images channels-last from one convolution to the next.

An op that reads such an image is done again in that layout. Its result in eager's layout is a copy, which
stays only where torch, the caller or backward reads it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import use_counts
from tracefuse.tracer.decompositions.table import rule_for
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import Shape, dense_strides, same_layout, view_strides
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, builder, substituted
from tracefuse.tracer.traits import has_empty

from .contractions import convolution_rules

_LANES = 8
_WORTH_TURNING = 1 << 18  # bytes of the image


class Image(NamedTuple):
    """A value whose dim `channels` is the fastest in memory."""

    value: Value
    channels: int


def channels_last(trace: Trace) -> Trace:
    return rewrite(trace, "channels last", _Propagation(trace).visit, prune=True)


def _strides(shape: Shape, channels: int) -> Shape:
    return dense_strides(shape, (*(dim for dim in range(len(shape)) if dim != channels), channels))


def _turned(x: Value, channels: int = 1) -> Value:
    return ops.with_strides(x, _strides(x.shape, channels))


def _stored(x: Value) -> Value:
    return prims.conform(x, x.shape, x.type.strides, x.dtype)


class _Propagation:
    def __init__(self, trace: Trace) -> None:
        self.uses = use_counts(trace.ops, trace.outputs)
        self.images: dict[Value, Image] = {}  # for values in eager's layout
        self.convolved: set[Value] = set()  # those that lead to a convolution's image, past no library call
        for op in reversed(trace.ops):
            is_passed = op.symbol.infer is not None or op.symbol.run in _LIBRARY
            if op.symbol.run is aten.convolution.default:
                self.convolved.add(op.args[0])
            elif is_passed and not self.convolved.isdisjoint(op.outputs):
                self.convolved.update(op.inputs)

    def visit(self, op: Op) -> Any:
        if convolution_rules.is_generated(op) and self.gains(op):
            result = convolution_rules.generate(op, self.image_of)
            return self.restored(Image(result, 1), op.result)
        if op.symbol.run in _LIBRARY and not op.kwargs:
            return self.library_call(op)
        if op.symbol.infer is None or self.images.keys().isdisjoint(op.inputs):
            return None
        return self.primitive(op)

    def gains(self, convolution: Op) -> bool:
        x = self.image_of(convolution.args[0])
        is_turned = x.shape[1] != 1 and x.type.strides[1] == 1
        return is_turned or convolution.result in self.convolved or convolution_rules.gains_alone(convolution)

    def image_of(self, x: Value) -> Value:
        image = self.images.get(x)
        return image.value if image and image.channels == 1 else x

    def restored(self, image: Image, old: Value) -> Value:
        """`image` in the layout of `old`."""
        if same_layout(old.shape, image.value.type.strides, old.type.strides):
            return image.value
        copy = prims.copy(image.value, old.type.strides)
        self.images[copy] = image
        return copy

    def primitive(self, op: Op) -> Any:
        known = [self.images[x] for x in op.inputs if x in self.images]
        if op.symbol.kind is Kind.ELEMENTWISE and op.symbol is not prims.copy:
            known = [image for image in known if image.value.type.nbytes == image.value.type.dense().nbytes]
        rule = _CHANNELS.get(op.symbol) or _CHANNELS.get(op.symbol.kind)
        channels = rule(known[0].channels, *op.args) if rule and known else None
        if channels is None:
            if op.symbol is prims.reshape:  # or a group norm would read across its lines on every pass
                return prims.reshape(_stored(op.args[0]), op.args[1])
            return None
        args = substituted(op.args, {x: self.images[x].value for x in op.inputs if x in self.images})
        if op.symbol.kind is Kind.VIEW:
            if (
                op.symbol is prims.reshape
                and view_strides(args[0].shape, args[0].type.strides, args[1]) is None
            ):
                args = _turned(args[0], known[0].channels), args[1]
            self.images[op.result] = Image(op.symbol(*args), channels)
            return builder().append(op)
        if not op.result.type.is_dense:
            return None
        if op.symbol is prims.copy:
            result = prims.copy(args[0], _strides(op.result.shape, channels))
        else:
            result = _turned(op.symbol(*args), channels)
        return self.restored(Image(result, channels), op.result)

    def library_call(self, op: Op) -> Any:
        count, gains = _LIBRARY[op.symbol.run]
        x = op.args[count - 1]
        if x.device.type != "cpu" or x.rank != 4 or has_empty(op):
            return None
        follows = count == 1 and self.image_of(x) is not x
        is_large = x.type.nbytes >= _WORTH_TURNING and hint(x.shape[1]) >= _LANES
        is_turned = same_layout(x.shape, x.type.strides, _strides(x.shape, 1))
        is_pool = op.symbol.run is aten.max_pool2d_with_indices.default
        if is_pool and op.children and not self.uses[op.outputs[1]] and (follows or is_large):
            return [self.restored(Image(_maxima(op, self.image_of(x)), 1), op.outputs[0]), op.outputs[1]]
        if not follows and (is_turned or not is_large or not gains(*op.args)):
            return None
        images = [_turned(self.image_of(x)) for x in op.args[:count]]
        turned = {
            y: Value(replace(y.type, strides=_strides(y.shape, 1)) if y.rank == 4 else y.type)
            for y in op.outputs
        }
        builder().add(op.symbol, [*images, *op.args[count:]], {}, substituted(op.result, turned))
        # Torch chooses the layout of its results, so each is checked.
        results = [self.restored(Image(_stored(new), 1), old) for old, new in turned.items()]
        return results if follows else [*map(_stored, results)]


def _maxima(pool: Op, x: Value) -> Value:
    """A max pool without its indices, which a kernel with vectors of channels does faster than torch."""
    decomposition = rule_for(pool.symbol)
    assert decomposition is not None
    largest, _ = decomposition.rule([y.type for y in pool.outputs], _turned(x), *pool.args[1:])
    return _turned(ops.convert(largest, x.dtype))


def _after_reshape(channels: int, x: Value, shape: Shape) -> int | None:
    wanted = math.prod(x.shape[:channels]), x.shape[channels]
    return next((dim for dim, size in enumerate(shape) if (math.prod(shape[:dim]), size) == wanted), None)


def _after_take(channels: int, x: Value, indices: tuple[Value, ...]) -> int | None:
    return channels - len(indices) + indices[0].rank if len(indices) <= channels < x.rank else None


def _after_reduction(channels: int, x: Value, dims: tuple[int, ...]) -> int | None:
    return None if channels in dims else channels - sum(dim < channels for dim in dims)


# Which dim of an op's result has the channels, given that of its image and its arguments. None if none has.
_CHANNELS: dict[Symbol | Kind, Callable[..., int | None]] = {
    **dict.fromkeys(
        (Kind.ELEMENTWISE, prims.broadcast, prims.narrow, prims.flip, prims.cat, prims.overlay),
        lambda channels, *_: channels,
    ),
    prims.permute: lambda channels, x, dims: dims.index(channels),
    prims.reshape: _after_reshape,
    prims.take: _after_take,
    Kind.REDUCTION: _after_reduction,
}


def _has_thin_groups(weight: Value, transposed: bool, groups: int) -> bool:
    return groups > 1 and not transposed and weight.dtype == torch.float32 and hint(weight.shape[1]) < _LANES


def _convolution(x: Value, weight: Value, *options: Any) -> bool:
    return _has_thin_groups(weight, options[4], options[6]) and hint(weight.shape[1]) > 1


def _convolution_backward(g: Value, x: Value, weight: Value, *options: Any) -> bool:
    is_small_depthwise = hint(weight.shape[1]) == 1 and hint(weight.shape[3]) <= 3
    return _has_thin_groups(weight, options[4], options[6]) and not is_small_depthwise and options[7][1]


# For each operator of torch's, how many of its first arguments are images, and when turning them pays.
_LIBRARY: dict[Any, tuple[int, Callable[..., bool]]] = {
    aten.max_pool2d_with_indices.default: (1, lambda *_: True),
    aten.convolution.default: (1, _convolution),
    aten.convolution_backward.default: (2, _convolution_backward),
}
