"""From primitives to scalar expressions: views, pads, cats and gathers become index arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, product
from operator import mul
from typing import Any

import torch

from tracefuse.tracer import expr, philox, prims, reference
from tracefuse.tracer.expr import Expr, Size
from tracefuse.tracer.layout import Shape, dense_strides, inverse, replaced
from tracefuse.tracer.ops import FLOAT8, HALVES, compute_dtype
from tracefuse.tracer.trace import Float, Op, Operand, Symbol, Value

from .loops import FALSE, TRUE, Node, as_index, both, const, holds, load, make, size

Point = tuple[Size, ...]  # an element's coordinates

# These give one of their operands, or its negation, so a half type needs no rounding after them.
_EXACT = {prims.neg, prims.abs, prims.maximum, prims.minimum, prims.where, prims.check, prims.copysign}
_HEAVIEST_INDEX = 48


class CannotFuse(Exception):
    """A value that the kernel computes is wanted at another point than the one where it is computed."""


def offset(buffer: Value, point: Point) -> Size:
    return sum(index * stride for index, stride in zip(point, buffer.type.strides))


class Lowering:
    """`inlined` maps the values that are computed where they are used to their ops.

    `computed` has the values that this kernel makes at one point only. All others are loaded.
    """

    def __init__(self, inlined: Mapping[Value, Op], computed: Mapping[Value, tuple[Point, Node]]) -> None:
        self.inlined, self.computed = inlined, computed
        self._known: dict[tuple[Value, Point, Node], Node] = {}

    def at(self, value: Value, point: Point, mask: Node = TRUE) -> Node:
        """The element of `value` at `point`, which need only be in range where `mask` holds."""
        if mask is FALSE:
            return scalar(0, value.dtype)
        key = value, point, mask
        if key not in self._known:
            if value in self.computed:
                own_point, node = self.computed[value]
                if point != own_point:
                    raise CannotFuse
            elif value in self.inlined:
                node = self.apply(self.inlined[value], tuple(map(_bounded, point, value.shape)), mask)
            else:
                node = load(value, offset(value, point), mask)
            self._known[key] = node
        return self._known[key]

    def apply(self, op: Op, point: Point, mask: Node = TRUE) -> Node:
        if op.symbol in _RULES:
            return _RULES[op.symbol](self, point, mask, op.result, *op.args)
        dtype = op.inputs[-1].dtype if op.symbol is not prims.where else op.result.dtype
        args = [self.at(x, point, mask) if isinstance(x, Value) else scalar(x, dtype) for x in op.args]
        node = make(op.symbol.name.removeprefix("prims."), compute_dtype(op.result.dtype), args)
        return node if op.symbol in _EXACT else converted(node, op.result.dtype)

    def index(self, indices: Value, point: Point, mask: Node, extent: Size) -> Size:
        """An entry of an index tensor as a coordinate. Out of range it is a fault, and reads as 0."""
        node = self.at(indices, point, mask)
        known = as_index(node)
        if known is not None and expr.is_within(known, extent):
            return known
        in_range = both(make("le", torch.bool, (size(0), node)), make("lt", torch.bool, (node, size(extent))))
        return make("clamp", torch.int64, (_checked(node, in_range, mask),), extent).variable.expr


def _bounded(index: Size, extent: Size) -> Size:
    """Give a long coordinate a variable of its own. Each reshape would otherwise double its text."""
    if isinstance(index, int) or expr.weight(index) <= _HEAVIEST_INDEX:
        return index
    return make("clamp", torch.int64, (size(index),), extent).variable.expr


def _checked(node: Node, ok: Node, mask: Node) -> Node:
    unasked = make("bitwise_not", torch.bool, (mask,))
    return make("check", node.dtype, (node, make("bitwise_or", torch.bool, (ok, unasked))))


def converted(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype != compute_dtype(dtype):
        if torch.float32 not in (node.dtype, compute_dtype(dtype)) and (
            node.dtype in FLOAT8 or dtype in FLOAT8
        ):
            node = make("convert", torch.float32, (node,))  # as eager does, even from float64
        node = make("convert", compute_dtype(dtype), (node,))
    return make("to_half", torch.float32, (node,), attr=dtype) if dtype in HALVES else node


@lru_cache(maxsize=1024)
def _rounded(number: float, text: str, dtype: torch.dtype) -> float:
    return reference.full((), number, dtype, torch.device("cpu")).item()


def scalar(number: Operand, dtype: torch.dtype) -> Node:
    if isinstance(number, Expr):
        return converted(size(number), dtype)
    if isinstance(number, Float):
        return converted(make("float", torch.float64, attr=number), dtype)
    return const(_rounded(number, repr(number), dtype), compute_dtype(dtype))


# A rule takes the lowering, the point and mask, the op's result, and the op's arguments.
_RULES: dict[Symbol, Any] = {
    prims.full: lambda low, point, mask, out, shape, fill, dtype, device: scalar(fill, dtype),
    prims.iota: lambda low, point, mask, out, *_: size(point[0]),
    prims.copy: lambda low, point, mask, out, x, strides: low.at(x, point, mask),
    prims.convert: lambda low, point, mask, out, x, dtype: converted(low.at(x, point, mask), dtype),
    prims.check: lambda low, point, mask, out, x, ok: _checked(
        low.at(x, point, mask), low.at(ok, point, mask), mask
    ),
}


def moves(symbol: Symbol) -> Callable[[Callable[..., Point]], Callable[..., Point]]:
    """Register an op that only reads its first argument, at the point `source(point, x, *rest)`."""

    def register(source: Callable[..., Point]) -> Callable[..., Point]:
        _RULES[symbol] = lambda low, point, mask, out, x, *rest: low.at(x, source(point, x, *rest), mask)
        return source

    return register


# A symbolic size may be 1 under a guard, so this compares values and not forms.
moves(prims.broadcast)(
    lambda point, x, shape: tuple(
        i if old != 1 and expr.same(old, new) else 0 for i, old, new in zip(point, x.shape, shape)
    )
)
moves(prims.permute)(lambda point, x, dims: tuple(point[dim] for dim in inverse(dims)))
moves(prims.narrow)(
    lambda point, x, dim, start, length, step: replaced(point, dim, start + point[dim] * step)
)
moves(prims.flip)(
    lambda point, x, dims: tuple(x.shape[d] - 1 - i if d in dims else i for d, i in enumerate(point))
)


@moves(prims.reshape)
def _reshaped(point: Point, x: Value, shape: Shape) -> Point:
    source: list[Size] = [0] * x.rank
    for old, new in _matching_runs(x.shape, shape):
        strides = dense_strides(tuple(shape[dim] for dim in new))
        place = sum(point[dim] * stride for dim, stride in zip(new, strides))
        for dim in reversed(old[1:]):
            place, source[dim] = place // x.shape[dim], place % x.shape[dim]
        source[old[0]] = place
    return tuple(source)


@lru_cache(maxsize=1024)
def _matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dims that hold the same elements before and after a reshape."""
    olds, news = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while olds:
        left, right = (accumulate([s[d] for d in dims[:-1]], mul) for s, dims in ((old, olds), (new, news)))
        matches = ((i, j) for (i, a), (j, b) in product(enumerate(left, 1), enumerate(right, 1)) if a == b)
        i, j = next(matches, (len(olds), len(news)))
        runs.append((olds[:i], news[:j]))
        olds, news = olds[i:], news[j:]
    return runs


def _placed(
    low: Lowering, point: Point, mask: Node, patch: Value, dim: int, start: Size, step: Size
) -> tuple[Node, Node]:
    """Whether `point` lies on a patch that begins at `start`, and the patch's element if so."""
    distance = point[dim] - start
    inside = both(holds(distance), holds((patch.shape[dim] - 1) * step - distance))
    inside = both(inside, holds(-(distance % step)))
    index = 0 if patch.shape[dim] == 1 else distance // step
    return inside, low.at(patch, replaced(point, dim, index), both(mask, inside))


def _slice_scatter(low: Lowering, point: Point, mask: Node, out: Value, x: Value, *window: Any) -> Node:
    inside, element = _placed(low, point, mask, *window)
    if inside is TRUE:
        return element
    return make("where", element.dtype, (inside, element, low.at(x, point, mask)))


def _cat(low: Lowering, point: Point, mask: Node, out: Value, parts: Sequence[Value], dim: int) -> Node:
    result: Node | None = None
    start: Size = 0
    for part in parts:
        _, element = _placed(low, point, mask, part, dim, start, 1)
        if result is not None:
            element = make("where", element.dtype, (holds(point[dim] - start), element, result))
        result = element
        start = start + part.shape[dim]
    assert result is not None
    return result


def indexed(low: Lowering, point: Point, mask: Node, x: Value, indices: Sequence[Value]) -> Point:
    """Where in `x` the element at `point` of `x[indices]` lies."""
    rank = indices[0].rank
    gathered = (low.index(index, point[:rank], mask, extent) for index, extent in zip(indices, x.shape))
    return *gathered, *point[rank:]


def _seeded_mask(low: Lowering, point: Point, mask: Node, out: Value, seed: Value, *rest: Any) -> Node:
    """Neighbours differ only in the word that they pick, so four of them share one call of the generator."""
    *_, width, threads = rest
    place = offset(out, point)
    key, start, bound, mark = (load(seed, at) for at in range(philox.LENGTH))
    turn, stream = place // width // threads, place // width % threads
    counter = make("add", torch.int64, (start, size(turn * (width // 4) + place % width // 4)))
    is_appended = both(mask, make("eq", torch.bool, (mark, size(philox.APPENDED))))
    appended = make("past_end", torch.int64, (is_appended, mark), philox.LENGTH + place // 8)
    return make("keeps", torch.bool, (key, counter, size(stream), bound, appended, size(place % 8)))


_RULES[prims.seeded_mask] = _seeded_mask
_RULES[prims.overlay] = _slice_scatter
_RULES[prims.cat] = _cat
_RULES[prims.take] = lambda low, point, mask, out, x, indices: low.at(
    x, indexed(low, point, mask, x, indices), mask
)
