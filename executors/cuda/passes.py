"""Rewrites of a forward or backward trace that make its CUDA kernels move fewer bytes."""

from collections.abc import Callable
from functools import reduce

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import use_counts
from tracefuse.tracer.expr import ceil_divide, hint
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Kind, Op, Trace, Value, builder

from .codegen.choices import MACHINE

_SHORTEST_ROW = 16  # elements of a table's row; with fewer, the work on the indices would outweigh them
_SCANNED_ROW = 1024
_FARTHEST = 64  # values that the search for a row's statistics visits


def compact_scatters(trace: Trace, claims: Callable[[Op], bool], least_bytes: int) -> Trace:
    """Add rows to a table of a half type, as the backward of an embedding does, without a float32 table."""
    uses = use_counts(trace.ops, trace.outputs)
    narrowed = {op.result for op in trace.ops if op.symbol is prims.convert and uses[op.args[0]] == 1}

    def rule(op: Op) -> Value | None:
        if op.symbol is not prims.convert or op.result not in narrowed or op.result.dtype not in ops.HALVES:
            return None
        put = builder().producers.get(op.args[0])
        if put is None or put.symbol is not prims.put or not claims(put):
            return None
        table, (index, *others), updates, combine = put.args
        rows, width = hint(table.shape[0]), hint(table.numel) // max(1, hint(table.shape[0]))
        if others or combine != "sum" or table.type.nbytes < least_bytes or width < _SHORTEST_ROW:
            return None
        if not 2 <= hint(index.numel) <= rows:
            return None
        flat = ops.reshape(updates, (index.numel, *table.shape[1:]))
        return ops.convert(_plus_rows(table, ops.reshape(index, (index.numel,)), flat), op.result.dtype)

    return rewrite(trace, "compact scatters", rule, prune=True)


def _plus_rows(table: Value, index: Value, updates: Value) -> Value:
    """Each row of the table reads its last update. Earlier ones are added up in a slot of a small table.

    Only a row with two updates or more takes a slot, so half as many slots as updates are enough. Slot 0
    stays zero, for all other rows.
    """
    count, device = index.numel, index.device
    position, one = prims.iota(count, device), ops.full((count,), 1, torch.int32, device)

    def by_row(start: int, values: Value, combine: str) -> Value:
        return prims.put(ops.full(table.shape[:1], start, values.dtype, device), (index,), values, combine)

    def for_rows(flags: Value) -> Value:
        return ops.unsqueeze(flags, range(1, table.rank))

    last, is_repeated = by_row(-1, position, "amax"), by_row(0, one, "sum") > 1
    is_last = ops.eq(prims.take(last, (index,)), position)
    takes_slot = ops.convert(is_last & prims.take(is_repeated, (index,)), torch.int64)
    slots = prims.take(_running_total(takes_slot), (ops.maximum(last, 0),))
    slot = ops.after(ops.where(is_repeated, slots, 0))
    earlier = prims.put(
        ops.full((count // 2 + 1, *table.shape[1:]), 0, table.dtype, device),
        (prims.take(slot, (index,)),),
        ops.where(for_rows(ops.after(is_last)), -0.0, updates),
        "sum",
    )
    total = prims.take(earlier, (slot,)) + prims.take(updates, (ops.maximum(last, 0),))
    return ops.where(for_rows(last >= 0), table + total, table)


def _running_total(x: Value) -> Value:
    """Of a line of integers. A long one is cut into rows, since a scan gives each row only one block."""
    if not isinstance(x.numel, int) or x.numel <= _SCANNED_ROW * 8:
        return prims.scan(x, 0, "sum")
    count = ceil_divide(x.numel, _SCANNED_ROW)
    spare = count * _SCANNED_ROW - x.numel
    whole = prims.cat((x, ops.full((spare,), 0, x.dtype, x.device)), 0) if spare else x
    within = prims.scan(ops.reshape(whole, (count, _SCANNED_ROW)), 1, "sum")
    totals = ops.narrow(within, 1, _SCANNED_ROW - 1, 1)
    return ops.narrow(
        ops.reshape(within + (prims.scan(totals, 0, "sum") - totals), (whole.numel,)), 0, 0, x.numel
    )


def unroll_short_sums(trace: Trace, claims: Callable[[Op], bool]) -> Trace:
    """Write out a sum of a few terms that only feeds another sum, so that it is not stored in between."""
    uses, summed = use_counts(trace.ops, trace.outputs), set()
    for op in reversed(trace.ops):
        passes_on = op.symbol is prims.sum or (op.symbol is prims.reshape and op.result in summed)
        if passes_on and uses[op.args[0]] == 1 and claims(op):
            summed.add(op.args[0])

    def rule(op: Op) -> Value | None:
        if op.symbol is not prims.sum or op.result not in summed or len(op.args[1]) != 1:
            return None
        x, (dim,) = op.args
        if not isinstance(x.shape[dim], int) or not 2 <= x.shape[dim] <= MACHINE.short_axis:
            return None
        terms = [ops.narrow(x, dim, at, 1) for at in range(x.shape[dim])]
        return ops.reshape(reduce(prims.add, terms), op.result.shape)

    return rewrite(trace, "unroll short sums", rule)


def sum_rows_first(trace: Trace, claims: Callable[[Op], bool]) -> Trace:
    """Add up terms that need their row's statistics row by row first, in the kernel of those statistics."""

    def rule(op: Op) -> Value | None:
        if op.symbol is not prims.sum or len(op.args[1]) < 2 or not claims(op):
            return None
        x, dims = op.args
        row = _reduced_before(x)
        if not row or not set(row) < set(dims) or x.type.order[-1] not in row:
            return None
        kept = [dim for dim in range(x.rank) if dim not in row]
        return ops.sum(prims.sum(x, row), [kept.index(dim) for dim in dims if dim in kept])

    return rewrite(trace, "sum rows first", rule)


def _reduced_before(x: Value) -> tuple[int, ...]:
    """The dims of a reduction of a tensor of this shape, on which `x` depends through pointwise ops."""
    found = [x]
    for value in found:
        op = builder().producers.get(value)
        if op is None or len(found) > _FARTHEST:
            continue
        if op.symbol.kind is Kind.REDUCTION and op.args[0].shape == x.shape:
            return op.args[1]
        if op.symbol.kind is Kind.ELEMENTWISE or op.symbol in (prims.broadcast, prims.reshape):
            found += [operand for operand in op.inputs if operand not in found]
    return ()
