"""Linear layers on one to four rows as row reductions, which take in the gate or the residual after them."""

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Op, Value

_MOST_ROWS = 4


def has_few_rows(op: Op) -> bool:
    """Whether `op` is such a product, of fixed sizes, with each output's weights side by side in memory."""
    if op.symbol.run not in (aten.mm.default, aten.addmm.default) or op.kwargs:
        return False
    rows, weight = op.args[-2:]
    sizes = (*rows.shape, *weight.shape, *rows.type.strides, *weight.type.strides)
    return (
        all(isinstance(size, int) for size in sizes)
        and 0 < rows.shape[0] <= _MOST_ROWS
        and min(weight.shape) > 1
        and weight.type.strides[0] == 1
        and {x.dtype for x in op.inputs} in ({torch.float32}, {torch.float16}, {torch.bfloat16})
        and len({x.device for x in op.inputs}) == 1
    )


def as_row_reductions(rows: Value, weight: Value, bias: Value | None = None) -> Value:
    """The rows are put in memory first, or what makes them would be computed again for each output."""
    wide, outputs = ops.widen(ops.after(rows)), ops.widen(ops.transpose(weight))
    sums = [ops.sum(outputs * ops.narrow(wide, 0, at, 1), [1]) for at in range(hint(rows.shape[0]))]
    parts = tuple(ops.unsqueeze(total, [0]) for total in sums)
    result = parts[0] if len(parts) == 1 else prims.cat(parts, 0)
    return ops.convert(result if bias is None else result + ops.widen(bias), rows.dtype)
