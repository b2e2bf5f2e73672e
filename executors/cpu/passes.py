"""Trace rewrites that speed up the products that torch runs on the CPU."""

from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_calls import aten, operator
from tracefuse.tracer.trace import Kind, Op, Symbol, Trace, Value, builder
from tracefuse.tracer.traits import is_matmul, operator_behind

from .memory import allocate_large

ALWAYS_FRESH = 32 << 20  # bytes; from this size on, malloc maps new pages for every buffer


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
    if type.device.type != "cpu" or type.nbytes < ALWAYS_FRESH:
        return None
    options = {"dtype": type.dtype, "device": type.device}
    out = builder().add(allocation, (type.shape, type.strides), options, Value(type))
    into = operator(operator_behind(op).overloadpacket.out)
    return builder().add(into, op.args, op.kwargs | {"out": out}, op.result)
