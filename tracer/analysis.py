"""Analyses of a list of ops: what defines each value, what shares memory, and where gradients flow."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import prims
from .trace import Kind, Op, Value, flatten, leaves
from .traits import has_gradient, is_shape_only


class Producers(dict[Value, Op]):
    """The op that defines each value. `owners` has, for each view, the value that owns its memory."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self.owners: dict[Value, Value] = {}
        for op in ops:
            for value in op.outputs:
                self[value] = op
                if op.symbol.kind is Kind.VIEW:
                    self.owners[value] = self.owners.get(op.inputs[0], op.inputs[0])


def producers(ops: Iterable[Op]) -> Producers:
    return Producers(ops)


def viewed(value: Value, producer: Producers) -> Value:
    """The value that owns the memory of `value`."""
    return producer.owners.get(value, value)


def use_counts(ops: Iterable[Op], outputs: Any) -> Counter[Value]:
    return Counter([*(value for op in ops for value in op.inputs), *leaves(outputs, Value)])


def dependents(ops: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and every value that is computed from one of them."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


# Activity analysis


def selected(values: Sequence[Any], mask: Sequence[bool] | None) -> list[Value]:
    """The values that `mask` flags; without one, all that can have a gradient."""
    chosen = map(has_gradient, values) if mask is None else mask
    return list(leaves([value for value, flag in zip(values, chosen, strict=True) if flag], Value))


def gradient_edges(op: Op, through_none: bool = True) -> list[tuple[list[Value], list[Value]]]:
    """The edges that autograd would have for `op`: pairs of results, and arguments that they lead back to.

    An edge stays if a custom backward returns None for its argument, unless `through_none` is false.
    """
    symbol, args = op.symbol, op.args
    edges: list[tuple[Sequence[Value], Sequence[Value]]]
    if symbol is prims.stop_gradient or is_shape_only(op):
        edges = []
    elif symbol is prims.keep_gradient:
        edges = [(op.outputs, args[1:])]
    elif symbol is prims.custom_gradient:
        edges = [(op.outputs, [x for x, g in zip(args[1], args[3].outputs) if through_none or g is not None])]
    elif symbol is prims.stack_examples:
        edges = [([stacked], [y]) for stacked, y in zip(op.outputs, args[0])]
    elif symbol is prims.pull_back:
        edges = [(op.outputs, (*args[0], *args[2]))]
    else:
        edges = [(op.outputs, op.inputs)]
    return [([*filter(has_gradient, ys)], [*filter(has_gradient, xs)]) for ys, xs in edges]


def descendants(
    ops: Iterable[Op], sources: Iterable[Value], keep: Callable[[Op], bool] = lambda op: False
) -> set[Value]:
    """The values that require a gradient if `sources` do. Ops that `keep` accepts count as a whole."""
    found = set(sources)
    for op in flatten(ops, keep) if found else ():
        for results, arguments in () if found.isdisjoint(op.inputs) else gradient_edges(op):
            if not found.isdisjoint(arguments):
                found.update(results)
    return found


def ancestors(ops: Iterable[Op], roots: Iterable[Value], through_none: bool = False) -> set[Value]:
    """`roots` and the values that their gradients reach; with `through_none`, all that autograd visits."""
    found = set(roots)
    for op in reversed(list(flatten(ops))):
        for results, arguments in () if found.isdisjoint(op.outputs) else gradient_edges(op, through_none):
            if not found.isdisjoint(results):
                found.update(arguments)
    return found


def reach(
    ops: Iterable[Op],
    starts: Sequence[Value | None],
    backward: bool,
    keep: Callable[[Op], bool] = lambda op: False,
) -> defaultdict[Value, int]:
    """For each value, bit `i` says that autograd's edges join it to `starts[i]`.

    With `backward` the starts are outputs, whose gradients come to the value; otherwise they are inputs.
    """
    bits: defaultdict[Value, int] = defaultdict(int)
    for position, value in enumerate(starts):
        if value is not None:
            bits[value] |= 1 << position
    edges = [edge for op in flatten(ops, keep) for edge in gradient_edges(op)]
    for near, far in reversed(edges) if backward else (edge[::-1] for edge in edges):
        found = union(bits[value] for value in near)
        for value in far:
            bits[value] |= found
    return bits


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
