"""Two ways to speed up the matrix products that torch runs on the CPU."""

from functools import cache
from typing import Any

import torch

from tracefuse.tracer import ops
from tracefuse.tracer.expr import hint
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Builder, Kind, Op, Symbol, Trace, Value, substituted

from .memory import allocate_large

_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_ALWAYS_FRESH = 32 << 20  # bytes; from this size on, malloc maps new pages for every buffer
_THINNEST = 16  # with fewer rows or columns, the casts cost more than the faster product saves


@cache
def _is_native(dtype: torch.dtype) -> bool:
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)()


def _is_slow(op: Op) -> bool:
    if op.symbol.run not in _PRODUCTS or op.result.device.type != "cpu" or op.result.dtype not in ops.HALVES:
        return False
    return (
        min(map(hint, op.result.shape[-2:])) >= _THINNEST
        and 0 not in op.inputs[-1].shape
        and not _is_native(op.result.dtype)
    )


def widen_products(trace: Trace) -> Trace:
    """Multiply in float32 and round once. Torch's own loop does the same, many times more slowly."""
    values: dict[Value, Value] = {}
    with Builder() as builder:
        for op in (op.reading(values) for op in trace.ops):
            if _is_slow(op):
                builder.line = op.line
                wide = Value(op.result.type.dense(dtype=torch.float32))
                builder.add(op.symbol, [ops.widen(x) for x in op.args], op.kwargs, wide)
                values[op.result] = ops.convert(wide, op.result.dtype)
            else:
                builder.append(op)
    return (
        trace.after("widen products", builder.ops, outputs=substituted(trace.outputs, values))
        if values
        else trace
    )


def _accumulates(op: Op) -> bool:
    """Such a product may be added into its first argument in place."""
    return op.symbol.run is aten.addmm.default and op.args[0].type == op.result.type


allocation = Symbol("allocate_large", Kind.OPAQUE, allocate_large)


def products_on_huge_pages(trace: Trace) -> Trace:
    """Give the largest products a buffer of ours to write into."""
    with Builder() as builder:
        for op in trace.ops:
            product: Any = op.symbol.run
            if (
                product in _PRODUCTS
                and not _accumulates(op)
                and op.result.device.type == "cpu"
                and op.result.type.nbytes >= _ALWAYS_FRESH
            ):
                builder.line, type = op.line, op.result.type
                out = builder.add(
                    allocation,
                    (type.shape, type.strides),
                    {"dtype": type.dtype, "device": type.device},
                    Value(type),
                )
                builder.add(
                    operator(product.overloadpacket.out), op.args, op.kwargs | {"out": out}, op.result
                )
            else:
                builder.append(op)
    return trace.after("huge pages", builder.ops) if len(builder.ops) > len(trace.ops) else trace
