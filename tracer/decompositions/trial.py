"""Finds the calls that eager's kernel refuses although fake tensors took them, by trying the kernel."""

import math
from typing import Any

import torch

from tracefuse.tracer.expr import Expr, hint
from tracefuse.tracer.torch_private import DisableTorchFunction, _disable_current_modes, _DisableAutocast
from tracefuse.tracer.trace import Float, Kind, Op, Value, map_leaves

_MAX_ELEMENTS = 2**16


def eager_refuses(op: Op) -> bool:
    """Whether `op` raises on stand-in data. It is then left to torch, whose error the user gets.

    A pointwise op is tried on single elements. Others are tried only on the CPU, where they are small.
    """
    if op.symbol.random or op.symbol.kind is Kind.VIEW:
        return False
    is_pointwise = torch.Tag.pointwise in getattr(op.symbol.run, "tags", ())
    tensors = (*op.inputs, *op.outputs)
    if not is_pointwise and any(x.device.type != "cpu" or _extent(x) > _MAX_ELEMENTS for x in tensors):
        return False

    def stand_in(x: Any) -> Any:
        if isinstance(x, Expr | Float):
            return hint(x) if isinstance(x, Expr) else x.symfloat.node.hint
        shape, strides = (tuple(map(hint, sizes)) for sizes in (x.shape, x.type.strides))
        if is_pointwise:  # ones can be divided by
            return torch.ones([min(size, 1) for size in shape], dtype=x.dtype, device="cpu")
        return torch.zeros(_extent(x), dtype=x.dtype, device="cpu").as_strided(shape, strides)

    with _disable_current_modes(), DisableTorchFunction(), _DisableAutocast():
        args, kwargs = map_leaves((op.args, op.kwargs), Value | Expr | Float, stand_in)
        try:
            op.symbol.run(*args, **kwargs)
        except Exception:
            return True
    return False


def _extent(x: Value) -> int:
    shape = tuple(map(hint, x.shape))
    reach = 1 + sum((size - 1) * hint(stride) for size, stride in zip(shape, x.type.strides))
    return max(reach, math.prod(shape))
