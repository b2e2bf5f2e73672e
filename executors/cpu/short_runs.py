"""Splits a reduction over many short runs, as in a channels-last group norm, so that it fills vectors."""

import math

from tracefuse.tracer import prims
from tracefuse.tracer.expr import hint
from tracefuse.tracer.rewrite import rewrite
from tracefuse.tracer.trace import Kind, Op, Trace, Value

_SHORT_RUN, _MANY_RUNS = 64, 64


def split_short_runs(trace: Trace) -> Trace:
    return rewrite(trace, "short runs", _across_runs_first)


def _across_runs_first(op: Op) -> Value | None:
    if op.symbol.kind is not Kind.REDUCTION or op.result.device.type != "cpu":
        return None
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
