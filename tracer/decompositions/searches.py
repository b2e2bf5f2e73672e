"""Sorting and searching. Short rows are compared pair by pair; torch keeps the long ones."""

from collections.abc import Sequence
from typing import Any

import torch

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Operand, TensorType, Value

from .arithmetic import promoted, result_type
from .table import decomposes

_SHORT = 32


def _is_short(size: Any) -> bool:
    return isinstance(size, int) and size <= _SHORT


def _before(a: Value, b: Value) -> Value:
    """Whether one value sorts before another. NaN comes last."""
    return (a < b) | (ops.is_nan(b) & ~ops.is_nan(a))


def _count(found: Value) -> Value:
    return ops.sum(ops.convert(found, torch.int64), [found.rank - 1])


def _ranks(x: Value, descending: bool = False) -> Value:
    """Each element's place in its sorted row: how many go before it. Ties keep their order."""
    own, other = ops.broadcast(*(ops.unsqueeze(ops.widen(x), [at]) for at in (x.rank, x.rank - 1)))
    own_place, other_place = (ops.positions(own.shape, at, x.device) for at in (x.rank - 1, x.rank))
    own, other = (other, own) if descending else (own, other)
    return _count(ops.where(other_place < own_place, ~_before(own, other), _before(other, own)))


def _with_rank(x: Value, ranks: Value, wanted: Value) -> tuple[Value, Value]:
    """The elements of each row that have the `wanted` ranks, and their places."""
    found = ops.eq(ops.unsqueeze(ranks, [x.rank - 1]), ops.unsqueeze(wanted, [wanted.rank]))
    places = ops.sum(ops.where(found, ops.positions(found.shape, x.rank, x.device), 0), [x.rank])
    return prims.take(x, indexing.along(x, x.rank - 1, places)), places


@decomposes(aten.sort.default, aten.sort.stable, torch_gradient=True)
def sort(
    out: Sequence[TensorType], x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    x = ops.move_dim(ops.reshape(x, x.shape or (1,)), dim, -1)
    if not _is_short(x.shape[-1]) or not (stable or x.device.type == "cpu"):  # the CPU's is always stable
        return NotImplemented
    found = _with_rank(x, _ranks(x, descending), prims.iota(x.shape[-1], x.device))
    return [ops.move_dim(v, -1, dim) for v in found]


def _median(skips_nan: bool) -> Any:
    def rule(out: Any, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        x = ops.reshape(x, (x.numel,)) if dim is None or x.rank == 0 else ops.move_dim(x, dim, -1)
        if not _is_short(x.shape[-1]) or x.device.type != "cpu":  # a GPU picks another of equal elements
            return NotImplemented
        numbers = ops.unsqueeze(_count(~ops.is_nan(x)), [x.rank - 1])
        middle = prims.shift_right(ops.where(numbers > 0, numbers, x.shape[-1]) - 1, 1)
        # NaN is sorted last, so the first one has the rank `numbers`.
        wanted = middle if skips_nan else ops.where(numbers < x.shape[-1], numbers, middle)
        found = _with_rank(x, _ranks(x), wanted)
        return found[0] if dim is None else found

    return rule


decomposes(aten.median.default, aten.median.dim, torch_gradient=True)(_median(skips_nan=False))
decomposes(aten.nanmedian.default, aten.nanmedian.dim, torch_gradient=True)(_median(skips_nan=True))


def _alike(a: Operand, b: Operand, like: TensorType) -> list[Value]:
    dtype = result_type(a, b)
    return [
        ops.widen(ops.tensor(v if isinstance(v, Value) else promoted(v, dtype), dtype, like.device))
        for v in (a, b)
    ]


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    out: TensorType,
    edges: Value,
    x: Operand,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Any:
    """Eager's own bisection, unrolled, so that NaN and unsorted edges give its result too."""
    length = edges.shape[-1]
    if sorter is not None or not isinstance(length, int) or length > 2**12:
        return NotImplemented
    edges, x = _alike(edges, x, out)
    low, high = (ops.full(x.shape, bound, torch.int64, x.device) for bound in (0, length))
    for _step in range(length.bit_length()):
        middle = prims.shift_right(low + high, 1)
        place = ops.minimum(middle, length - 1)
        edge = prims.take(edges, (place,) if edges.rank == 1 else indexing.along(edges, x.rank - 1, place))
        above = ~(edge > x if right or side == "right" else edge >= x) & (low < high)
        low, high = ops.where(above, middle + 1, low), ops.where(above, high, middle)
    return low


decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)(
    lambda out, x, edges, **options: searchsorted(out, edges, x, **options)
)


@decomposes(aten.isin)
def isin(
    out: TensorType, x: Operand, among: Operand, assume_unique: bool = False, invert: bool = False
) -> Any:
    x, among = _alike(x, among, out)
    if assume_unique or not _is_short(among.numel):
        return NotImplemented
    pairs = ops.eq(ops.unsqueeze(x, [x.rank]), ops.reshape(among, (among.numel,)))
    found = ops.reduce(prims.amax, pairs, [x.rank])
    return ~found if invert else found
