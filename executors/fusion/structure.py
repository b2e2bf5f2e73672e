"""A key that is equal for kernels that differ only in which buffers they are given, as in equal layers."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from tracefuse.tracer.expr import Expr, Quotient
from tracefuse.tracer.trace import Op, Value

from .anchors import Operand
from .loops import Axis, Fold, Gathered, Kernel, Node, Store


def _fields(item: Any) -> list[Any]:
    return [getattr(item, field.name) for field in dataclasses.fields(item)]


# What defines an object of these types. Any other stands for itself.
_PARTS: dict[type, Callable[[Any], Any]] = {
    Node: lambda node: (node.op, node.dtype, node.args, node.index, node.attr),
    Expr: lambda size: size.terms,
    Axis: lambda axis: axis.extent,
    Gathered: lambda index: index.node,
    Quotient: lambda atom: (atom.dividend, atom.divisor),
    Value: lambda buffer: buffer.type,
    Op: lambda op: (op.symbol, op.args, op.kwargs, op.result),
    Fold: _fields,
    Store: _fields,
    Operand: _fields,
}


def structure(kernel: Kernel) -> Hashable:
    """Each object is defined once and known by a number from then on, so the key sees what is shared."""
    numbers: dict[object, str] = {}
    definitions: list[object] = []

    def key(item: Any) -> Any:
        kind = type(item)
        if kind in _PARTS:
            if item not in numbers:
                definitions.append((kind, key(_PARTS[kind](item))))
                numbers[item] = f"#{len(definitions)}"
            return numbers[item]
        if kind in (tuple, list, dict):
            return tuple(map(key, item.items() if kind is dict else item))
        return (kind, repr(item)) if isinstance(item, bool | float) else item  # -0.0 differs from 0.0

    # The nodes come first, operands ahead of their users, which keeps the recursion shallow.
    whole = key([kernel.nodes, _fields(kernel), kernel.reads, kernel.writes, kernel.scalars])
    return whole, tuple(definitions)
