"""Products of one to four rows as row reductions, with the norm before and the gate or residual after."""

from collections import Counter
from collections.abc import Container, Sequence

import torch

from tracefuse.tracer import ops, prims
from tracefuse.tracer.analysis import use_counts
from tracefuse.tracer.expr import Expr, Size
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.torch_calls import aten
from tracefuse.tracer.trace import Float, Kind, Op, Trace, Value, builder, leaves, map_leaves

_MOST_ROWS = 4
_MOST_NORM_OPS = 48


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


def only_for_products(trace: Trace, products: Container[Op]) -> set[Value]:
    """The values that are made row by row, and serve only to make the rows of `products`."""
    uses, found = use_counts(trace.ops, trace.outputs), set()
    served: Counter[tuple[Value, tuple[Size, ...]]] = Counter()  # uses, by the shape of the rows
    shapes: dict[Value, tuple[Size, ...]] = {}
    for op in reversed(trace.ops):
        if op in products:
            operands, shape = [op.args[-2]], op.args[-2].shape
        elif len(op.outputs) == 1 and (shape := shapes.get(op.result, ())):
            if served[op.result, shape] != uses[op.result] or not _is_row_by_row(op, *shape):
                continue
            found.add(op.result)
            operands = list(op.inputs)
        else:
            continue
        served.update((x, shape) for x in operands)
        shapes.update(dict.fromkeys(operands, shape))
    return found


def _is_row_by_row(op: Op, count: Size, length: Size) -> bool:
    """Whether `op` keeps `count` rows apart, and its tensors have `length` elements or one for each."""
    tensors = (*op.inputs, op.result)
    if not op.inputs or any(x.numel not in (count, count * length) for x in tensors):
        return False
    if any(leaves((op.args, [x.shape for x in tensors]), (Expr, Float))):
        return False
    if op.symbol is prims.check or not all(
        x.dtype.is_floating_point or x.dtype == torch.bool for x in tensors
    ):
        return False  # it could fault on the made-up data with which it is timed
    x = op.inputs[0]
    if op.symbol is prims.broadcast:
        return x.shape[-1:] == (1,) and op.result.shape == (*x.shape[:-1], length) and x.numel == count
    if op.symbol.kind is Kind.REDUCTION:
        return op.args[1] == (x.rank - 1,) and x.shape[-1] == length and op.result.numel == count
    return op.symbol.kind is Kind.ELEMENTWISE or op.symbol is prims.reshape


def norm_before(rows: Value, exclusive: Container[Value]) -> list[Op]:
    """The ops, in order, that make `rows` by way of their statistics and serve only products; or none."""
    found: dict[Op, None] = {}

    def visit(x: Value, depth: int) -> None:
        op = builder().producers[x] if x in exclusive and depth <= _MOST_NORM_OPS else None
        if op is not None and op not in found:
            for operand in op.inputs:
                visit(operand, depth + 1)
            found[op] = None

    visit(rows, 0)
    is_norm = len(found) <= _MOST_NORM_OPS and any(op.symbol.kind is Kind.REDUCTION for op in found)
    return list(found) if is_norm else []


def as_row_reductions(rows: Value, weight: Value, norm: Sequence[Op], bias: Value | None = None) -> Value:
    """Each output repeats the `norm`. Without one, the rows are put in memory first."""
    count, outputs = rows.shape[0], weight.shape[1]
    repeated: dict[Value, Value] = {}  # as (row, output, element)

    def for_each_output(x: Value) -> Value:
        if x not in repeated:
            length = x.numel // count
            repeated[x] = ops.expand(ops.reshape(x, (count, 1, length)), (count, outputs, length))
        return repeated[x]

    for op in norm:
        x, *others = map_leaves(op.args, Value, for_each_output)
        if op.symbol.kind is Kind.ELEMENTWISE and op.symbol is not prims.copy:
            repeated[op.result] = op.symbol(x, *others, **op.kwargs)
        elif op.symbol.kind is Kind.REDUCTION:
            repeated[op.result] = ops.unsqueeze(
                op.symbol(ops.with_strides(x, dense_strides(x.shape)), (2,)), [2]
            )
        else:
            repeated[op.result] = ops.expand(x, (count, outputs, op.result.numel // count))
    terms = ops.widen(for_each_output(rows if norm else ops.after(rows))) * ops.widen(ops.transpose(weight))
    result = ops.sum(ops.with_strides(terms, dense_strides(terms.shape)), [2])
    return ops.convert(result if bias is None else result + ops.widen(bias), rows.dtype)
