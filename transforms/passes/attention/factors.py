"""Follows dims through reshapes and permutes, by cutting them into factors that those ops only regroup."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracefuse.tracer import ops, prims
from tracefuse.tracer.expr import Size, exact_quotient
from tracefuse.tracer.layout import Shape, inverse
from tracefuse.tracer.trace import Op, Value

REARRANGING = (prims.reshape, prims.permute, prims.copy)


@dataclass(eq=False)
class Factor:
    """A run of positions. Once a reshape has cut it, its `parts` stand for it everywhere."""

    size: Size
    parts: tuple[Factor, ...] = ()


Label = Sequence[Factor]  # of one dim, from slow to fast; empty for a dim of size 1
Labels = Sequence[Label]


def finest(*labels: Iterable[Factor]) -> list[Factor]:
    return [part for label in labels for f in label for part in (finest(f.parts) if f.parts else [f])]


def fresh(size: Size) -> Label:
    return [] if size == 1 else [Factor(size)]


def are_equal(a: Labels, b: Labels) -> bool:
    return [*map(finest, a)] == [*map(finest, b)]


def _regrouped(labels: Labels, shape: Shape) -> Labels | None:
    pending, result = finest(*labels), []
    for size in shape:
        label = []
        while size != 1:
            if not pending:
                return None
            factor = pending.pop(0)
            if exact_quotient(size, factor.size) is None:
                rest = exact_quotient(factor.size, size)
                if rest is None:
                    return None
                factor.parts = Factor(size), Factor(rest)
                pending.insert(0, factor.parts[1])
                factor = factor.parts[0]
            label.append(factor)
            size = size // factor.size
        result.append(label)
    return None if pending else result


def of_result(op: Op, labels: Labels) -> Labels | None:
    """The labels of what a rearranging or pointwise op makes of a value with these."""
    if op.symbol is prims.reshape:
        return _regrouped(labels, op.result.shape)
    return [labels[dim] for dim in op.args[1]] if op.symbol is prims.permute else labels


def of_argument(op: Op, labels: Labels) -> Labels | None:
    """The reverse of `of_result`. The argument of a broadcast lacks the factors that it is stretched over."""
    if op.symbol is prims.reshape:
        return _regrouped(labels, op.args[0].shape)
    if op.symbol is prims.broadcast:
        sizes = list(zip(op.args[0].shape, op.result.shape))
        is_plain = all(old in (1, new) for old, new in sizes)
        return [[] if old == 1 else label for (old, _), label in zip(sizes, labels)] if is_plain else None
    return [labels[dim] for dim in inverse(op.args[1])] if op.symbol is prims.permute else labels


def shape_of(labels: Labels) -> Shape:
    return tuple(math.prod(factor.size for factor in label) for label in labels)


def arranged(x: Value, labels: Labels, wanted: Labels) -> Value:
    """`x`, which has `labels`, with the `wanted` ones. It is stretched over the factors that it lacks."""
    own, target = finest(*labels), finest(*wanted)
    if own != target:
        x = ops.reshape(x, [factor.size for factor in own])
        x = ops.permute(x, [own.index(factor) for factor in target if factor in own])
        x = ops.reshape(x, [factor.size if factor in own else 1 for factor in target])
        x = ops.expand(x, [factor.size for factor in target])
    return ops.reshape(x, shape_of(wanted))
