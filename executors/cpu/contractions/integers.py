"""Turns torch's products of int8 and of packed int4 matrices into ours, which work in float32."""

from functools import cache

import torch

from tracefuse.tracer import expr, ops, prims
from tracefuse.tracer import torch_private as private
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Op, Trace, Value, leaves
from tracefuse.tracer.traits import has_empty

from . import products

_EXACT_IN_FLOAT32, _FITS_INT32 = 1 << 10, 1 << 16  # depths of a sum of products of int8
_BLOCKS = (32, 64)  # columns that torch packs together for AVX2 and for AVX-512
_GROUPS = (32, 64, 128, 256)  # torch raises for others
_FEW_FOR_BFLOAT16 = 48  # rows; up to here torch's own loop is faster


def generate_integer_products(trace: Trace) -> Trace:
    exact = set(leaves(trace.outputs, Value))
    exact.update(x for op in trace.ops if not _is_to_float32(op) for x in op.inputs)
    rounded = {y for op in trace.ops for y in op.outputs} - exact

    def as_product(op: Op) -> Value | None:
        is_int8 = op.symbol.run is aten._int_mm.default
        if not is_int8 and op.symbol.run is not aten._weight_int4pack_mm_for_cpu.default:
            return None
        if has_empty(op) or op.result.device.type != "cpu":
            return None
        return _int8(op.args[0], op.args[1], op.result in rounded) if is_int8 else _packed_int4(*op.args)

    return rewrite(trace, "products", as_product)


def _is_to_float32(op: Op) -> bool:
    return op.symbol is prims.convert and op.result.dtype == torch.float32


def _int8(a: Value, b: Value, is_rounded: bool) -> Value | None:
    """Float32 is exact while the sums stay below 2**24. Beyond, the result must be rounded to it anyway."""
    longest = _FITS_INT32 if is_rounded else _EXACT_IN_FLOAT32
    fits = a.dtype == b.dtype == torch.int8 and expr.is_nonnegative(longest - a.shape[-1])
    if not fits or products.has_matrix_unit(torch.int8):
        return None
    return ops.convert(prims.product(*(ops.convert(x, torch.float32) for x in (a, b))), torch.int32)


def _packed_int4(x: Value, packed: Value, group: int, scales_and_zeros: Value) -> Value | None:
    (rows, depth), columns, block = x.shape, packed.shape[0], _packed_block()
    if block is None or not isinstance(columns, int) or not isinstance(depth, int) or group not in _GROUPS:
        return None
    shapes = packed.shape, scales_and_zeros.shape
    fits = (
        shapes == ((columns, depth // 2), (depth // group, columns, 2)) and x.dtype == scales_and_zeros.dtype
    )
    is_dense = all(each.type.is_contiguous for each in (x, packed, scales_and_zeros))
    if not (fits and is_dense) or columns % block or depth % group:
        return None
    if x.dtype == torch.bfloat16 and expr.hint(rows) <= _FEW_FOR_BFLOAT16:
        return None
    pairs = ops.permute(ops.reshape(packed, (columns // block, depth, block // 2)), (1, 0, 2))
    nibbles = prims.cat((pairs & 15, prims.shift_right(pairs, 4)), 2)
    levels = ops.reshape(ops.convert(nibbles, torch.float32) - 8, (depth // group, group, columns))
    by_kind = ops.permute(ops.widen(scales_and_zeros), (0, 2, 1))
    weight = levels * ops.narrow(by_kind, 1, 0, 1) + ops.narrow(by_kind, 1, 1, 1)
    return ops.convert(prims.product(x, ops.reshape(weight, (depth, columns))), x.dtype)


@cache
def _packed_block() -> int | None:
    """The columns in a block of torch's packed int4, if this machine has the layout that we know.

    A block has its bytes by depth. A byte holds a column of its first half, and above that one of its second.
    """
    with private._disable_current_modes():
        draws = torch.Generator().manual_seed(0)
        levels = torch.randint(16, (2 * max(_BLOCKS), 4), generator=draws, dtype=torch.int32, device="cpu")
        packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        for block in _BLOCKS:
            low, high = levels.view(-1, 2, block // 2, 4).mT.unbind(1)
            if torch.equal(packed.flatten().int(), (low + 16 * high).flatten()):
                return block
    return None
