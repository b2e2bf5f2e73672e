"""The loop IR: a kernel is a set of stores, each a scalar expression over the kernel's axes.

Equal expressions are one `Node`. A node knows the axes that it varies with, which is all that a
renderer needs to place it in the right loop. Half types exist only in memory: nodes hold float32.
A float8 node holds the bits, and is only moved, or converted from and to float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from tracefuse.tracer import expr, layout
from tracefuse.tracer.expr import Index, Size, Variable
from tracefuse.tracer.ops import compute_dtype
from tracefuse.tracer.trace import Float, Value


class Axis(Index):
    """A loop."""

    def __init__(self, extent: Size) -> None:
        super().__init__("axis", extent)


class Gathered(Index):
    """An index that was read from a tensor, and clamped into its range by `node`."""

    def __init__(self, node: Node) -> None:
        super().__init__("gathered", node.index)
        self.node = node


class Node:
    """`op` is the name of an elementwise primitive, or one of these:

    const    the number `attr`
    float    the run-time float `attr`
    size     the value of `index`
    holds    whether `index >= 0`
    load     element `index` of the buffer `attr`; if `args[0]` is there and false, anything
    past_end element `index` of the buffer that `args[1]` loads from, beyond its type, if `args[0]`; else 0
    keeps    whether dropout keeps an element, by `tracer/philox.py`
    clamp    `args[0]` if it is in `range(index)`, else 0
    to_half  `args[0]` rounded to the half type `attr`
    reduce   `args[0]` combined over some axes, as `attr` says
    scan     the same, up to the current point of those axes
    accumulator  element `index` of the result of the contraction `attr`, which anchors the kernel
    """

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Node, ...], index: Size, attr: Any) -> None:
        self.op, self.dtype, self.args, self.index, self.attr = op, dtype, args, index, attr
        self.operands = (*args, *gathers(index))
        self.axes: frozenset[Axis] = axes_of(index).union(*(arg.axes for arg in args))
        # The nearest reductions that it depends on.
        self.awaits: frozenset[Node] = frozenset().union(*(n.awaits for n in self.operands))
        self.is_fold = isinstance(attr, Fold)
        if self.is_fold:
            self.axes = frozenset(attr.kept if op == "reduce" else (*attr.kept, *attr.over))
            self.awaits = frozenset([self])

    @cached_property
    def variable(self) -> Gathered:
        return Gathered(self)


@dataclass(frozen=True)
class Fold:
    combine: str  # "sum", "prod", "amax" or "amin"
    over: tuple[Axis, ...]
    kept: tuple[Axis, ...]


def gathers(index: Size) -> list[Node]:
    return [v.node for v in expr.variables(index) if isinstance(v, Gathered)]


def axes_of(index: Size) -> frozenset[Axis]:
    found: set[Axis] = set()
    for v in expr.variables(index):
        if isinstance(v, Axis):
            found.add(v)
        elif isinstance(v, Gathered):
            found |= v.node.axes
    return frozenset(found)


def count(axes: Iterable[Axis]) -> Size:
    return math.prod(axis.extent for axis in axes)


def linear(axes: Iterable[Axis]) -> Size:
    position: Size = 0
    for axis in axes:
        position = position * axis.extent + axis.expr
    return position


def span(buffer: Value) -> Size:
    """Elements from the first of a buffer to its last."""
    return layout.span(buffer.shape, buffer.type.strides)


_nodes: WeakValueDictionary[Any, Node] = WeakValueDictionary()


def make(op: str, dtype: torch.dtype, args: Sequence[Node] = (), index: Size = 0, attr: Any = None) -> Node:
    """The node for this expression, or a simpler one that equals it."""
    simpler = _FOLDS[op](dtype, args, index, attr) if op in _FOLDS else None
    if simpler is not None:
        return simpler
    key = op, dtype, tuple(args), index, repr(attr) if op == "const" else attr
    node = _nodes.get(key)
    if node is None:
        node = _nodes[key] = Node(op, dtype, tuple(args), index, attr)
    return node


def const(number: Any, dtype: torch.dtype) -> Node:
    return make("const", dtype, attr=number)


TRUE, FALSE = (
    _nodes.setdefault(("const", torch.bool, (), 0, repr(b)), Node("const", torch.bool, (), 0, b))
    for b in (True, False)
)


def size(index: Size) -> Node:
    return make("size", torch.int64, index=index)


def holds(index: Size) -> Node:
    return make("holds", torch.bool, index=index)


def both(a: Node, b: Node) -> Node:
    return make("bitwise_and", torch.bool, (a, b))


def load(buffer: Value, offset: Size, mask: Node = TRUE) -> Node:
    return make("load", compute_dtype(buffer.dtype), (mask,), offset, buffer)


def as_index(node: Node) -> Size | None:
    """The index expression that an int64 node equals, if it is one."""
    if node.dtype != torch.int64 or node.op not in ("size", "const"):
        return None
    index = node.index if node.op == "size" else node.attr
    # Small enough that index arithmetic on it cannot overflow where the tensor's own would not.
    return index if all(abs(c) < 2**28 for c in expr.terms(index).values()) else None


def _fold_holds(dtype: torch.dtype, args: Sequence[Node], index: Size, attr: None) -> Node | None:
    if expr.is_nonnegative(index) or expr.is_nonnegative(-index - 1):
        return TRUE if expr.is_nonnegative(index) else FALSE
    # g * a + b >= 0 is a >= 0 where 0 <= b < g. This makes a condition one for all lanes of a vector.
    factors = {abs(c) for monomial, c in expr.terms(index).items() if monomial}
    for factor in sorted(factors - {1}, reverse=True):
        coarse, fine = expr.divide(index, factor)
        if expr.is_within(fine, factor) or expr.is_within(fine + factor, factor):
            return holds(coarse + fine // factor)
    return None


def _fold_load(dtype: torch.dtype, args: Sequence[Node], offset: Size, buffer: Value) -> Node | None:
    if args and args[0] is FALSE:
        return FALSE if dtype == torch.bool else const(0, dtype)
    unguarded = args and (args[0] is TRUE or expr.is_within(offset, span(buffer)))
    return make("load", dtype, (), offset, buffer) if unguarded else None


def _fold_and(dtype: torch.dtype, args: Sequence[Node], *_: object) -> Node | None:
    a, b = args
    return FALSE if FALSE in args else b if a is TRUE or a is b else a if b is TRUE else None


def _fold_where(dtype: torch.dtype, args: Sequence[Node], *_: object) -> Node | None:
    condition, a, b = args
    return a if condition is TRUE or a is b else b if condition is FALSE else None


def _fits_half(node: Node, half: torch.dtype, depth: int = 4) -> bool:
    """Whether rounding `node` to `half` would change nothing."""
    if node.op == "const":
        return node.attr in (0, 1, -1, math.inf, -math.inf)
    terms = node.args if node.op == "sub" else (node,)
    if any(all(_is_cast(x, byte) for x in terms) for byte in (torch.int8, torch.uint8)):
        return True  # a whole number between -255 and 255
    if node.op in ("neg", "abs", "where", "maximum", "minimum"):
        return depth > 0 and all(_fits_half(arg, half, depth - 1) for arg in node.args[node.op == "where" :])
    return (node.op == "load" and node.attr.dtype == half) or (node.op == "to_half" and node.attr == half)


def _is_cast(node: Node, source: torch.dtype) -> bool:
    return node.op == "convert" and node.args[0].dtype == source


def _on_indices(build: Callable[[Size, Size], Node | None]) -> Callable[..., Node | None]:
    def fold(dtype: torch.dtype, args: Sequence[Node], *_: object) -> Node | None:
        a, b = map(as_index, args)
        return None if a is None or b is None else build(a, b)

    return fold


_FOLDS: dict[str, Callable[..., Node | None]] = {
    "holds": _fold_holds,
    "load": _fold_load,
    "bitwise_and": _fold_and,
    "bitwise_or": lambda dtype, args, *_: TRUE if TRUE in args else args[0] if args[1] is FALSE else None,
    "bitwise_not": lambda dtype, args, *_: {TRUE: FALSE, FALSE: TRUE}.get(args[0]),
    "where": _fold_where,
    "to_half": lambda dtype, args, index, half: args[0] if _fits_half(args[0], half) else None,
    "check": lambda dtype, args, *_: args[0] if args[1] is TRUE else None,
    "size": lambda dtype, args, index, attr: const(index, dtype) if isinstance(index, int) else None,
    "add": _on_indices(lambda a, b: size(a + b)),
    "sub": _on_indices(lambda a, b: size(a - b)),
    "mul": _on_indices(lambda a, b: size(a * b) if not axes_of(a) or not axes_of(b) else None),
    "lt": _on_indices(lambda a, b: holds(b - a - 1)),
    "le": _on_indices(lambda a, b: holds(b - a)),
}


def ordered(roots: Iterable[Node], known: Container[object] = ()) -> list[Node]:
    """`roots` and all that they need, operands first, stopping at `known` nodes."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done and node not in known:
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(node.operands)]
    return list(done)


class Rewriter:
    """Rebuilds expressions with some axes replaced by index expressions, and some nodes by others."""

    def __init__(self, axes: Mapping[Axis, Size], nodes: Mapping[Node, Node] | None = None) -> None:
        self.axes: dict[Variable, Size] = dict(axes.items())
        self.nodes = dict(nodes or {})

    def node(self, root: Node) -> Node:
        for old in ordered([root], self.nodes):
            attr = old.attr
            if isinstance(attr, Fold):
                attr = Fold(attr.combine, self.loops(attr.over), self.loops(attr.kept))
            args = [self.nodes[arg] for arg in old.args]
            self.nodes[old] = self.rebuilt(old.op, old.dtype, args, self.index(old.index), attr)
        return self.nodes[root]

    def rebuilt(self, op: str, dtype: torch.dtype, args: list[Node], index: Size, attr: Any) -> Node:
        return make(op, dtype, args, index, attr)

    def index(self, index: Size) -> Size:
        def value_of(v: Variable) -> Size:
            return self.node(v.node).variable.expr if isinstance(v, Gathered) else self.axes.get(v, v.expr)

        changes = any(v in self.axes or isinstance(v, Gathered) for v in expr.variables(index))
        return expr.evaluate(index, value_of) if changes else index

    def loops(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        found = (v for axis in axes for v in expr.variables(self.axes.get(axis, axis.expr)))
        return tuple(dict.fromkeys(v for v in found if isinstance(v, Axis)))

    def store(self, store: Store) -> Store:
        return replace(store, offset=self.index(store.offset), value=self.node(store.value))

    def stores(self, kernel: Kernel) -> tuple[Store, ...]:
        return tuple(map(self.store, kernel.stores))


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[offset] = value`, or with `combine` an update that other points may make too."""

    buffer: Value
    offset: Size
    value: Node
    combine: str | None = None
    reuses: Value | None = None  # `buffer` takes its memory, so the kernel reads it only where it stores

    @property
    def roots(self) -> list[Node]:
        return [self.value, *gathers(self.offset)]


@dataclass(frozen=True, eq=False)
class Kernel:
    """for `outer`, in parallel: for `serial`, in order: for `inner`, which runs along memory.

    A *row* reduction is over `inner`, and its result can be used in the same kernel. A *column*
    reduction, or a scan, is over `serial`. If there is a `limit`, its axis stops short at that size.
    """

    outer: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    limit: tuple[Axis, Size] | None = None

    def __str__(self) -> str:
        from .printing import LoopPrinter

        return LoopPrinter(self).text()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.outer, *self.serial, *self.inner)

    @cached_property
    def roots(self) -> list[Node]:
        return [root for store in self.stores for root in store.roots]

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.roots)

    @cached_property
    def rows(self) -> list[Node]:
        return [n for n in self.nodes if n.op == "reduce" and not set(n.attr.over) & set(self.serial)]

    @cached_property
    def columns(self) -> list[Node]:
        return [n for n in self.nodes if isinstance(n.attr, Fold) and n not in self.rows]

    @cached_property
    def spanning(self) -> list[Node]:
        """The reductions to which several tasks contribute."""
        return [n for n in self.nodes if n.op == "reduce" and set(n.attr.over) & set(self.outer)]

    @cached_property
    def reduction_epilogue(self) -> list[Store]:
        """The stores that wait for all tasks."""
        return [store for store in self.stores if not store.value.awaits.isdisjoint(self.spanning)]

    def passes(self) -> list[tuple[list[Node], list[Store]]]:
        """For each pass over a row, the reductions that it feeds and the stores that it makes."""
        after: dict[Node, int] = {}  # how many passes must end before the node can be computed
        for node in self.nodes:
            after[node] = max((after[n] for n in node.operands), default=0) + (node in self.rows)
        folds, stores = [*self.rows, *self.columns], self.stores_over(serial=True, inner=True)
        roots = [*(fold.args[0] for fold in folds), *(store.value for store in stores)]
        return [
            ([n for n in folds if after[n.args[0]] == at], [s for s in stores if after[s.value] == at])
            for at in range(max(after[root] for root in roots) + 1)
        ]

    @property
    def multiplications(self) -> Size:
        """Those of its contractions, by their definition."""
        return 0

    @property
    def is_scatter(self) -> bool:
        return any(store.combine for store in self.stores)

    def stores_over(self, serial: bool, inner: bool) -> list[Store]:
        """The stores that are made, or not made, at each point of the serial and of the inner axes."""

        def spans(store: Store, axes: tuple[Axis, ...]) -> bool:
            return bool(store.combine) or axes_of(store.offset).issuperset(axes)

        return [s for s in self.stores if (spans(s, self.serial), spans(s, self.inner)) == (serial, inner)]

    @property
    def family(self) -> str:
        if self.is_scatter or any(node.op == "scan" for node in self.columns):
            return "scatter" if self.is_scatter else "scan"
        if self.rows:
            return "row_column" if self.columns else "row"
        return "column" if self.columns else "pointwise"

    @cached_property
    def indices(self) -> list[Size]:
        """Every index expression in the kernel."""
        found = [*(node.index for node in self.nodes), *(store.offset for store in self.stores)]
        found += [axis.extent for axis in self.axes]
        return [*found, self.limit[1]] if self.limit else found

    @cached_property
    def accesses(self) -> list[tuple[Value, Size]]:
        """The buffer and index of each load and store."""
        loads = ((node.attr, node.index) for node in self.nodes if node.op == "load")
        return [*loads, *((store.buffer, store.offset) for store in self.stores)]

    @cached_property
    def reads(self) -> list[Value]:
        reused = {store.reuses for store in self.stores}
        return list(dict.fromkeys(n.attr for n in self.nodes if n.op == "load" and n.attr not in reused))

    @cached_property
    def writes(self) -> list[Value]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def scalars(self) -> list[Variable | Float]:
        sizes = (v for index in self.indices for v in expr.variables(index) if not isinstance(v, Index))
        return list(dict.fromkeys([*sizes, *(node.attr for node in self.nodes if node.op == "float")]))
