"""Makes work on many short runs, as in a channels-last group norm, fill vectors."""

import math

from tracefuse.tracer import prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.layout import dense_strides
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Kind, Op, Trace, Value, builder, substituted

_SHORT_RUN, _MANY_RUNS = 64, 64
_WORTH_A_TABLE = 1 << 15  # elements of the result


def split_short_runs(trace: Trace) -> Trace:
    return rewrite(trace, "short runs", _visit, prune=True)


def _visit(op: Op) -> Value | None:
    rule = {Kind.REDUCTION: _across_runs_first, Kind.ELEMENTWISE: _joined_runs}.get(op.symbol.kind)
    return rule(op) if rule and op.result.device.type == "cpu" else None


def _across_runs_first(op: Op) -> Value | None:
    x, dims = op.args
    order = [dim for dim in x.type.order if x.shape[dim] != 1]
    run = []
    while order and order[-1] in dims:
        run.append(order.pop())
    across = [dim for dim in dims if dim not in run]
    length, runs = (hint(math.prod(x.shape[dim] for dim in part)) for part in (run, across))
    if op.symbol is prims.prod or not run or length >= _SHORT_RUN or runs < _MANY_RUNS:
        return None
    rest = [dim for dim in range(x.rank) if dim not in across]
    return op.symbol(op.symbol(x, tuple(across)), tuple(sorted(map(rest.index, run))))


def _joined_runs(op: Op) -> Value | None:
    """Repeat in a small table what is constant along each run, so that one loop can take adjacent runs."""
    shape, size = op.result.shape, hint(op.result.numel)
    order = [dim for dim in op.result.type.order if shape[dim] != 1]
    if len(order) < 3 or size < _WORTH_A_TABLE or hint(shape[order[-1]]) >= _SHORT_RUN:
        return None
    across, along = order[-2:]
    apart = [
        x for x in op.inputs if x.rank and x.type.strides[across] != x.type.strides[along] * shape[along]
    ]
    sources = {}
    for x in apart:
        maker = builder().producers.get(x)
        if maker is None or maker.symbol is not prims.broadcast or maker.args[0].shape[along] != 1:
            return None
        if hint(maker.args[0].numel * shape[along]) * _MANY_RUNS > size:
            return None
        sources[x] = maker.args[0]
    if not sources:
        return None
    tables = {x: prims.broadcast(_repeated(source, along, op.result), shape) for x, source in sources.items()}
    return op.symbol(*substituted(op.args, tables))


def _repeated(x: Value, dim: int, like: Value) -> Value:
    """`x` in memory, with the size of `like` in `dim` and its order of dims."""
    shape = (*x.shape[:dim], like.shape[dim], *x.shape[dim + 1 :])
    strides = dense_strides(shape, like.type.order)
    return prims.conform(prims.copy(prims.broadcast(x, shape), strides), shape, strides, x.dtype)
