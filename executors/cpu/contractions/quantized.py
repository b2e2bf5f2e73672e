"""Recognises int8 weights that a streaming loop can dequantise in registers. A stage makes all others."""

import math
from dataclasses import dataclass

import torch

from tracefuse.executors.fusion.anchors import Operand, flattening
from tracefuse.executors.fusion.loops import Axis, Node, Rewriter, const, count, linear

from .stages import run_length

_SHORTEST_GROUP, _LONGEST_GROUP = 32, 4096  # GROUP_STEP and STREAM_DEPTH in products.h
_ZERO, _ONE = const(0.0, torch.float32), const(1.0, torch.float32)


@dataclass(frozen=True)
class Quantized:
    """A right side that is `(load - zero) * scale`.

    `groups` is an axis over each column's runs of `length` depths, which share a `zero` and a `scale`.
    The result is then rounded to `rounding`. Without it, a column has one scale, and nothing is rounded.
    """

    load: Node
    scale: Node
    zero: Node = _ZERO
    groups: Axis | None = None
    length: int = 0
    rounding: torch.dtype = torch.float32


def quantized(operand: Operand) -> Quantized | None:
    node = operand.node.args[0] if operand.node.op == "to_half" else operand.node
    for x, scale in (node.args, node.args[::-1]) if node.op == "mul" else ((node, _ONE),):
        cast, zero = x.args if x.op == "sub" else (x, _ZERO)
        if cast.op == "convert" and cast.args[0].op == "load" and cast.args[0].dtype == torch.int8:
            is_plain = zero is _ZERO and operand.axes[-2] not in scale.axes
            found = (
                Quantized(cast.args[0], scale) if is_plain else _grouped(operand, cast.args[0], scale, zero)
            )
            if found is not None:
                return found
    return None


def _grouped(operand: Operand, load: Node, scale: Node, zero: Node) -> Quantized | None:
    depth, strides = operand.axes[-2], operand.strides_of(load)
    rounding = operand.node.attr if operand.node.op == "to_half" else torch.float32
    if strides is None or strides[-2] != 1 or not isinstance(depth.extent, int) or rounding == torch.float16:
        return None
    length = math.gcd(run_length([scale, zero], depth) or depth.extent, _LONGEST_GROUP)
    groups, within = Axis(depth.extent // length), Axis(length)
    scale, zero = map(Rewriter({depth: linear([groups, within])}).node, (scale, zero))
    if length < _SHORTEST_GROUP or within in scale.axes | zero.axes:
        return None
    both = [operand.axes[-1], groups]
    flat = Axis(count(both))
    scale, zero = map(Rewriter(flattening(both, flat)).node, (scale, zero))
    return Quantized(load, scale, zero, flat, length, rounding)
