"""Interval arithmetic on the loop IR: expressions for the least and the greatest value of a node."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import product

import numpy
import torch

from .loops import FALSE, TRUE, Node, both, const, make, ordered
from .lowering import scalar

Interval = tuple[Node, Node]  # an end is NaN where the value may be

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": numpy.add,
    "sub": numpy.subtract,
    "mul": numpy.multiply,
    "div": numpy.divide,
    "neg": numpy.negative,
    "maximum": numpy.maximum,
    "minimum": numpy.minimum,
    "tanh": numpy.tanh,
    "atan": numpy.arctan,
    "exp": numpy.exp,
}
_RISING = ("tanh", "atan", "exp", "maximum", "minimum")  # in each argument


def number(value: float) -> Node:
    return const(value + 0.0, torch.float32)


_UNKNOWN = number(math.nan), number(math.nan)


def _apply(op: str, *args: Node) -> Node:
    """The node for `op`, worked out now if its arguments are numbers."""
    numbers = [arg.attr for arg in args if arg.op == "const"]
    if any(map(math.isnan, numbers)):
        return number(math.nan)
    if len(numbers) < len(args):
        return (
            args[0] if op in ("maximum", "minimum") and args[0] is args[1] else make(op, torch.float32, args)
        )
    with numpy.errstate(all="ignore"):
        return number(float(_ARITHMETIC[op](*map(numpy.float32, numbers))))


def _hull(ends: list[Node]) -> Interval:
    distinct = list(dict.fromkeys(ends))
    low, high = (reduce(lambda a, b, op=op: _apply(op, a, b), distinct) for op in ("minimum", "maximum"))  # type: ignore[misc]
    return low, high


def _is_positive(x: Interval) -> bool:
    return x[0].op == "const" and x[0].attr > 0


def _rounded(end: Node, half: torch.dtype) -> Node:
    return scalar(end.attr, half) if end.op == "const" else make("to_half", torch.float32, (end,), attr=half)


class Intervals:
    """Nodes that depend on none of those in `given` stand for themselves."""

    def __init__(self, given: Mapping[Node, Interval]) -> None:
        self.known = dict(given)
        self.varying = set(given)

    def of(self, root: Node) -> Interval:
        for node in ordered([root], self.known):
            if self.varying.isdisjoint(node.operands):
                self.known[node] = node, node
            else:
                self.varying.add(node)
                self.known[node] = self._interval(node) if node.dtype == torch.float32 else _UNKNOWN
        return self.known[root]

    def varies(self, node: Node) -> bool:
        self.of(node)
        return node in self.varying

    def is_zero(self, node: Node) -> Node:
        """A condition under which `node` is certainly zero."""
        tests = [
            (TRUE if end.attr == 0 else FALSE)
            if end.op == "const"
            else make("eq", torch.bool, (end, number(0)))
            for end in self.of(node)
        ]
        return both(*tests)

    def _interval(self, node: Node) -> Interval:
        op, args = node.op, [self.known[arg] for arg in node.args]
        if op == "where" and node.args[0] in self.varying:
            return _hull([*args[1], *args[2]])
        if op == "where":
            low, high = (make(op, node.dtype, (node.args[0], a, b)) for a, b in zip(args[1], args[2]))
            return low, high
        if op == "convert" and node.args[0].dtype == torch.bool:
            return number(0), number(1)
        if op == "to_half":
            return _rounded(args[0][0], node.attr), _rounded(args[0][1], node.attr)
        if op in ("sub", "neg"):
            args[-1] = args[-1][::-1]
        is_scaling = op in ("mul", "div") and _is_positive(args[1]) and args[1][0] is args[1][1]
        if op in ("add", "sub", "neg", *_RISING) or is_scaling:
            low, high = (_apply(op, *ends) for ends in zip(*args))
            if op in _RISING:  # they may turn an unbounded argument, which could be NaN, into a bounded one
                spans = (_apply("sub", b, a) for a, b in args if a is not b)
                high = reduce(
                    lambda end, span: _apply("add", end, _apply("mul", span, number(0))), spans, high
                )
            return low, high
        if op == "mul" or (op == "div" and (_is_positive(args[1]) or node.args[1] not in self.varying)):
            return _hull([_apply(op, a, b) for a, b in product(*args)])
        return _UNKNOWN
