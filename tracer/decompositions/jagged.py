"""Between the packed rows of a jagged tensor and their padded form. Offsets that do not fit are a fault."""

from collections.abc import Sequence
from typing import Any

import torch

from tracefuse.tracer import indexing, ops, prims
from tracefuse.tracer.expr import Size
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Scalar, TensorType, Value

from .arithmetic import fits
from .table import decomposes


def _bounds(offsets: Value) -> tuple[Value, Value]:
    """Where each sequence starts and ends."""
    offsets, batch = ops.convert(offsets, torch.int64), offsets.shape[0] - 1
    starts, ends = ops.narrow(offsets, 0, 0, batch), ops.narrow(offsets, 0, 1, batch)
    return starts, ops.check(ends, starts <= ends)


@decomposes(aten._jagged_to_padded_dense_forward.default, torch_gradient=True)
def to_padded(
    out: TensorType,
    values: Value,
    offsets: Sequence[Value],
    max_lengths: Sequence[Size],
    padding_value: Scalar = 0.0,
) -> Any:
    if len(offsets) != 1 or not fits(padding_value, values.dtype):
        return NotImplemented
    starts, ends = (ops.unsqueeze(x, [1]) for x in _bounds(offsets[0]))
    rows = starts + ops.positions(out.shape[:2], 1, out.device)
    found = prims.take(values, (ops.where(rows < ends, rows, 0),))
    inside = ops.unsqueeze(rows < ends, range(2, found.rank))
    return ops.where(inside, found, ops.tensor(padding_value, values.dtype, out.device))


@decomposes(aten._padded_dense_to_jagged_forward.default, torch_gradient=True)
def from_padded(out: TensorType, padded: Value, offsets: Sequence[Value], total_L: Size | None = None) -> Any:
    if len(offsets) != 1:
        return NotImplemented
    (starts, ends), total = _bounds(offsets[0]), out.shape[0]
    # A row belongs to the sequence whose number is that of the sequences that end at or before it.
    endings = ops.full((total + 1,), 0, torch.int64, out.device)
    endings = indexing.put(endings, (ends,), ops.full_like(ends, 1), "sum")
    sequence = ops.narrow(prims.scan(endings, 0, "sum"), 0, 0, total)
    return prims.take(padded, (sequence, prims.iota(total, out.device) - prims.take(starts, (sequence,))))
