"""Operators that read or write through index tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.expr import Size, same
from tracefuse.tracer.layout import replaced
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Operand, Scalar, TensorType, Value

from .arithmetic import fits, promoted
from .table import ENCODED_DTYPES, decomposes


def _long(index: Value) -> Value:
    return ops.convert(index, torch.int64)


def _at_least_1d(x: Value) -> Value:
    return ops.reshape(x, x.shape or (1,))


@decomposes(aten.embedding)
def embedding(
    out: TensorType,
    table: Value,
    index: Value,
    padding: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Any:
    if by_frequency or sparse:
        return NotImplemented
    rows = prims.take(table, (_long(index),))
    is_padding = ops.unsqueeze(ops.eq(index, padding), [index.rank])
    return rows if padding < 0 else ops.where(is_padding, prims.stop_gradient(rows), rows)


@decomposes(aten.embedding_dense_backward, torch_gradient=True)
def embedding_backward(
    out: TensorType, g: Value, index: Value, rows: Size, padding: Size, by_frequency: bool
) -> Any:
    if by_frequency:
        return NotImplemented
    index, g = _long(index), ops.reshape(g, (*index.shape, out.shape[1]))
    g = ops.where(ops.unsqueeze(ops.eq(index, padding), [index.rank]), 0, g)
    return indexing.put(ops.full(out.shape, 0, g.dtype, g.device), (index,), g, "sum")


def _flat(x: Value) -> Value:
    return ops.reshape(x, (x.numel,))


decomposes(aten.take)(lambda out, x, index: prims.take(_flat(x), (indexing.wrapped(index, x.numel),)))


@decomposes(aten.put, torch_gradient=True)
def put(out: TensorType, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    places = indexing.wrapped(_flat(index), x.numel)
    return indexing.put(_flat(x), (places,), _flat(source), "sum" if accumulate else "set")


@decomposes(aten.masked_scatter)
def masked_scatter(out: TensorType, x: Value, mask: Value, source: Value) -> Any:
    if mask.dtype != torch.bool or x.numel == 1:
        return NotImplemented
    x, mask = (_flat(ops.expand(v, out.shape)) for v in (x, mask))
    places = ops.where(mask, prims.scan(_long(mask), 0, "sum") - 1, 0)
    return ops.where(mask, prims.take(_flat(source), (places,)), x)


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Any:
    return (
        NotImplemented
        if any(map(indexing.is_mask, indices))
        else indexing.Advanced.of(x, tuple(indices)).take(x)
    )


@decomposes(aten.index_put, aten._unsafe_index_put, aten._index_put_impl.default)
def index_put(
    out: TensorType,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
    *_: Any,
) -> Any:
    if any(index is not None and index.rank == 0 and indexing.is_mask(index) for index in indices):
        return NotImplemented
    if not accumulate:
        return indexing.copy_with_setitem(x, tuple(slice(None) if i is None else i for i in indices), values)
    if any(map(indexing.is_mask, indices)) or x.dtype in ENCODED_DTYPES:
        return NotImplemented
    return indexing.Advanced.of(x, tuple(indices)).put(x, values, "sum")


@decomposes(aten.index_select.default)
def index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    rows = prims.take(ops.move_dim(_at_least_1d(x), dim, 0), (_at_least_1d(_long(index)),))
    return ops.move_dim(rows, 0, dim)


@decomposes(aten.gather.default)
def gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Any:
    x = _at_least_1d(x)
    return (
        NotImplemented
        if sparse_grad
        else prims.take(x, indexing.along(x, dim % x.rank, _at_least_1d(_long(index))))
    )


def _reduce_into(
    x: Value, indices: tuple[Value, ...], updates: Value, how: str, include_self: bool = True
) -> Value:
    """`put`, with torch's further choices: a mean, and leaving out the old value of each place written."""
    if include_self and how != "mean":
        return indexing.put(x, indices, updates, how)
    x, updates = ops.widen(x), ops.widen(updates)
    places = x.shape[: len(indices)]
    counts = ops.full(places, 0, torch.int64, x.device)
    counts = indexing.put(counts, indices, ops.full_like(indices[0], 1), "sum")
    counts = ops.reshape(counts, (*places, *[1] * (x.rank - len(places))))
    if not include_self:
        start = indexing.put(x, indices, updates, "set") if how in ("amax", "amin") else int(how == "prod")
        x = ops.where(counts > 0, start, x)
    total = indexing.put(x, indices, updates, "sum" if how == "mean" else how)
    if how != "mean":
        return total
    counts = ops.convert(counts + 1 if include_self else ops.maximum(counts, 1), x.dtype)
    return total / counts if x.dtype.is_floating_point else prims.floor_div(*ops.broadcast(total, counts))


def _scatter(x: Value, dim: int, index: Value, source: Operand, how: str, include_self: bool = True) -> Any:
    if not fits(source, x.dtype) or (x.dtype == torch.bool and how == "mean"):
        return NotImplemented
    x, index = _at_least_1d(x), _at_least_1d(_long(index))
    if isinstance(source, Value):
        updates = _at_least_1d(source)
        for d, size in enumerate(index.shape):
            updates = ops.narrow(updates, d, 0, size)
    else:
        updates = ops.full(index.shape, source, x.dtype, x.device)
    dim %= x.rank
    return _reduce_into(x, indexing.along(x, dim, index), updates, how, include_self)


@decomposes(aten.scatter, torch_gradient=True)
def scatter(
    out: TensorType, x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None
) -> Any:
    return _scatter(x, dim, index, source, {None: "set", "add": "sum", "multiply": "prod"}[reduce])


decomposes(aten.scatter_add)(lambda out, x, dim, index, source: _scatter(x, dim, index, source, "sum"))
decomposes(aten.scatter_reduce.two, torch_gradient=True)(
    lambda out, *args, **options: _scatter(*args, **options)
)


def _by_rows(x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool = True) -> Any:
    x, index = _at_least_1d(x), _at_least_1d(_long(index))
    shape = replaced(x.shape, dim % x.rank, index.numel)
    fitting = source.rank == x.rank and all(map(same, source.shape, shape))
    if (x.dtype == torch.bool and how == "mean") or not (fitting or source.rank == 0):
        return NotImplemented
    updates = ops.move_dim(ops.expand(source, shape), dim, 0)
    return ops.move_dim(_reduce_into(ops.move_dim(x, dim, 0), (index,), updates, how, include_self), 0, dim)


@decomposes(aten.index_add.default)
def index_add(out: TensorType, x: Value, dim: int, index: Value, source: Value, alpha: Scalar = 1) -> Any:
    source = source if alpha == 1 else ops.convert(ops.widen(source) * promoted(alpha, x.dtype), x.dtype)
    return _by_rows(x, dim, index, source, "sum")


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, torch_gradient=True)
def index_fill(out: TensorType, x: Value, dim: int, index: Value, value: Operand) -> Any:
    if not fits(value, x.dtype):
        return NotImplemented
    index = indexing.wrapped(index, _at_least_1d(x).shape[dim])
    return _by_rows(x, dim, index, ops.tensor(value, x.dtype, x.device), "set")


decomposes(aten.index_copy.default, torch_gradient=True)(
    lambda out, x, dim, index, source: _by_rows(x, dim, index, source, "set")
)
decomposes(aten.index_reduce, torch_gradient=True)(lambda out, *args, **options: _by_rows(*args, **options))
