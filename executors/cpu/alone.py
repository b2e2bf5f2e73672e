"""Operators that torch runs faster than our kernels do, unless there is other work to fuse them with."""

from collections.abc import Callable
from typing import Any

import torch

from tracefuse.tracer import prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Op, Value, flatten

from .passes import ALWAYS_FRESH

_WORTH_A_CALL = 1 << 18  # bytes of the largest argument


def _is_channels_last(x: Value) -> bool:
    return x.rank == 4 and x.shape[1] != 1 and x.type.strides[1] == 1


def _row(x: Value) -> int:
    """The length of the last dim, if that is contiguous."""
    return hint(x.shape[-1]) if x.rank and x.type.strides[-1] == 1 else 0


def _is_float64_power(op: Op, x: Value) -> bool:
    """Small whole exponents and square roots are decomposed into cheaper ops."""
    return x.dtype == torch.float64 and any(part.symbol is prims.pow for part in flatten(op.children))


# Each rule gets the op and its first argument.
_RULES: dict[Any, Callable[[Op, Value], bool]] = {
    aten.native_group_norm.default: lambda op, x: _is_channels_last(x),
    aten.pow.Tensor_Scalar: _is_float64_power,
    aten.pow.Tensor_Tensor: _is_float64_power,
    aten._to_copy.default: lambda op, x: x.dtype.is_floating_point and op.result.dtype == torch.int64,
    aten.index_add.default: lambda op, x: x.rank > 1 and _row(x) >= 256,
    aten.scatter_add.default: lambda op, x: op.args[1] in (-1, x.rank - 1) and _row(x) > 0,
}

# Torch vectorises these for complex tensors too, and needs no real views of them.
_COMPLEX = {getattr(aten, name) for name in "add sub mul neg sum mean clone _to_copy cat flip".split()}


def is_faster_in_torch(op: Op) -> bool:
    is_complex = all(x.dtype.is_complex for x in (*op.inputs, *op.outputs))
    if is_complex and getattr(op.symbol.run, "overloadpacket", None) in _COMPLEX:
        return op.result.type.nbytes < ALWAYS_FRESH
    rule = _RULES.get(op.symbol.run)
    if rule is None or any(x.device.type != "cpu" for x in (*op.inputs, *op.outputs)):
        return False
    is_large = max(x.type.nbytes for x in op.inputs) >= _WORTH_A_CALL
    # The largest results gain more from our huge pages than they lose in the kernel.
    return is_large and op.outputs[0].type.nbytes < ALWAYS_FRESH and rule(op, op.args[0])
