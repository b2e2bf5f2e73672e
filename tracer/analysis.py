"""Which values gradients can flow between, read off a list of ops."""

import re
from collections.abc import Iterable, Iterator, Sequence

from . import prims
from .trace import Op, Value, flatten

# These take no more from their argument than its type.
SHAPE_ONLY = re.compile(r"aten\.(new_\w+|\w+_like)\.")


def has_gradient(value: object) -> bool:
    return isinstance(value, Value) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _links(op: Op) -> Iterator[tuple[Sequence[Value], Sequence[Value]]]:
    """Pairs of results of `op` and the arguments that their gradients go to."""
    symbol, args = op.symbol, op.args
    if symbol is prims.keep_gradient:
        yield op.outputs, args[1:]
    elif symbol is prims.custom_gradient:
        yield op.outputs, [x for x, gradient in zip(args[1], args[3].outputs) if gradient is not None]
    elif symbol is prims.stack_examples:
        yield from (([stacked], [y]) for stacked, y in zip(op.outputs, args[0]))
    elif symbol is prims.pull_back:
        yield op.outputs, (*args[0], *args[2])
    elif symbol is not prims.stop_gradient and not SHAPE_ONLY.match(symbol.name):
        yield op.outputs, op.inputs


def descendants(ops: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and the values whose gradients reach one of them."""
    found = set(sources)
    for op in flatten(ops) if found else ():
        if not found.isdisjoint(op.inputs):
            for results, arguments in _links(op):
                if not found.isdisjoint(arguments):
                    found.update(filter(has_gradient, results))
    return found


def ancestors(ops: Iterable[Op], roots: Iterable[Value]) -> set[Value]:
    """`roots`, and the values that their gradients reach."""
    found = set(roots)
    for op in reversed(list(flatten(ops))):
        if not found.isdisjoint(op.outputs):
            for results, arguments in _links(op):
                if not found.isdisjoint(results):
                    found.update(filter(has_gradient, arguments))
    return found


def draws(op: Op) -> bool:
    """Whether `op` takes random numbers. Torch tags attention as random even where it has no dropout."""
    declared = getattr(getattr(op.symbol.run, "_schema", None), "arguments", ()) if op.symbol.random else ()
    given = {a.name: a.default_value for a in declared} | dict(zip((a.name for a in declared), op.args))
    given |= op.kwargs
    return op.symbol.random and all(given.get(name) != 0 for name in ("dropout_p", "train", "training"))
