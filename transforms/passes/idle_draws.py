"""Torch marks attention as random, although without dropout it draws nothing and can be computed again."""

from dataclasses import replace
from functools import cache

from tracefuse.tracer.trace import Op, Symbol, Trace, flatten


def is_idle_draw(op: Op) -> bool:
    schema = getattr(op.symbol.run, "_schema", None) if op.symbol.random else None
    for position, argument in enumerate(schema.arguments if schema else ()):
        if argument.name == "dropout_p":
            return (op.args[position] if position < len(op.args) else op.kwargs.get("dropout_p", 0)) == 0
    return False


@cache
def _certain(symbol: Symbol) -> Symbol:
    return replace(symbol, random=False)


def _marked(op: Op) -> Op:
    if not any(map(is_idle_draw, flatten([op]))):
        return op
    return (
        replace(op, children=tuple(map(_marked, op.children)))
        if op.children
        else replace(op, symbol=_certain(op.symbol))
    )


def without_idle_draws(trace: Trace) -> Trace:
    return trace.after(trace.stage, map(_marked, trace.ops))
