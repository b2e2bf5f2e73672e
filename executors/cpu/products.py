"""Two ways to speed up the matrix products that torch runs on the CPU."""

from functools import cache

import torch

from tracefuse.tracer import ops
from tracefuse.tracer.expr import hint
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, builder
from tracefuse.tracer.traits import is_matmul, operator_behind

from .memory import allocate_large

_ALWAYS_FRESH = 32 << 20  # bytes; from this size on, malloc maps new pages for every buffer
_THINNEST = 16  # with fewer rows or columns, the casts cost more than the faster product saves


@cache
def _is_native(dtype: torch.dtype) -> bool:
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)()


def _is_slow(op: Op) -> bool:
    if not is_matmul(op) or op.result.device.type != "cpu" or op.result.dtype not in ops.HALVES:
        return False
    return (
        all(x.dtype == op.result.dtype for x in op.inputs)  # or eager raises
        and min(map(hint, op.result.shape[-2:])) >= _THINNEST
        and 0 not in op.inputs[-1].shape
        and not _is_native(op.result.dtype)
    )


def widen_products(trace: Trace) -> Trace:
    """Multiply in float32 and round once. Torch's own loop does the same, many times more slowly."""
    return rewrite(trace, "widen products", _widened)


def _widened(op: Op) -> Value | None:
    if not _is_slow(op):
        return None
    wide = Value(op.result.type.dense(dtype=torch.float32))
    builder().add(op.symbol, [ops.widen(x) for x in op.args], op.kwargs, wide)
    return ops.convert(wide, op.result.dtype)


def _accumulates(op: Op) -> bool:
    """Such a product may be added into its first argument in place."""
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
