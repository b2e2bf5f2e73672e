"""Cuts a kernel's innermost axis into vectors, so that a thread moves 16 bytes at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracefuse.executors.fusion.loops import (
    Axis,
    Kernel,
    Node,
    Rewriter,
    Store,
    axes_of,
    gathers,
    linear,
    span,
)
from tracefuse.executors.fusion.writer import bytes_touched
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Size, ceil_divide, exact_quotient, hint
from tracefuse.tracer.trace import Value

from .choices import MACHINE


@dataclass(frozen=True)
class Peel:
    """A row that begins `shift` lanes into its first vector, so that the others are aligned.

    Its length is the least of `ends`. The vectors at its two edges are taken element by element.
    """

    shift: Size
    ends: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class _Peeled(Kernel):
    peel: Peel = Peel(0, ())

    @cached_property
    def indices(self) -> list[Size]:
        return [*super().indices, self.peel.shift, *self.peel.ends]


@dataclass(frozen=True)
class Vectorised:
    """The last two inner axes of `kernel` are the vectors and `lane`."""

    kernel: Kernel
    lane: Axis
    peel: Peel | None = None


def vectorise(kernel: Kernel, least_peeled: int | None = None, single: bool = False) -> Vectorised:
    """Rows of `least_peeled` elements or more get whole vectors whatever their length, unless `single`."""
    if not kernel.inner:
        return Vectorised(kernel, Axis(1))
    last, limit = kernel.inner[-1], kernel.limit
    stored = [(store.buffer, store.offset) for store in kernel.stores]
    loaded = [(node.attr, node.index) for node in kernel.nodes if node.op == "load"]
    accesses = [(buffer, at) for buffer, at in (*stored, *loaded) if expr.terms(at).get((last,)) == 1]
    traffic: Counter[int] = Counter()
    for buffer, index in (*stored, *loaded):
        # Points of a few elements count as one element, of a size that makes their vectors come out whole.
        if 1 <= (step := expr.terms(index).get((last,), 0)) <= MACHINE.short_axis:
            traffic[math.gcd(step * buffer.dtype.itemsize, 8)] += min(
                bytes_touched(buffer, index), buffer.type.nbytes
            )
    # Wider elements than the vectors are sized for would leave half of each fetched sector to the next load.
    itemsize = max(traffic, key=lambda size: (traffic[size], size), default=16)
    wanted = lanes = 1 if single else min(8, 16 // itemsize)
    limited = limit is not None and limit[0] is last
    ends = (last.extent, limit[1]) if limit and limited else (last.extent,)
    while any(exact_quotient(end, lanes) is None for end in ends):
        lanes //= 2
    peel = None
    if least_peeled is not None and lanes <= 2 < wanted and hint(last.extent) >= least_peeled:
        widest = max(accesses, key=lambda access: bytes_touched(*access), default=(None, last.expr))
        start = widest[1] - last.expr
        if last not in axes_of(start) and not gathers(start):
            lanes, peel = wanted, Peel(start % wanted, ends)
    shift = peel.shift if peel else 0
    vector, lane = Axis(ceil_divide(last.extent + (lanes - 1 if shift != 0 else 0), lanes)), Axis(lanes)
    stores = Rewriter({last: linear([vector, lane]) - shift}).stores(kernel)
    if limit and limited:
        limit = None if peel else (vector, limit[1] // lanes)
    inner = (*kernel.inner[:-1], vector, lane)
    if peel is None:
        return Vectorised(Kernel(kernel.outer, kernel.serial, inner, stores, limit), lane)
    return Vectorised(_Peeled(kernel.outer, kernel.serial, inner, stores, limit, peel), lane, peel)


def covering(load: Node, lane: Axis) -> tuple[Size, int, list[int]] | None:
    """For lanes that lie close together but not in one vector, as in a shifted, strided or flipped view:
    an aligned start, the width of the vectors that cover them, and each lane's distance from the start."""
    if any(lane in node.axes for node in gathers(load.index)):
        return None
    places = [expr.substitute(load.index, {lane: at}) for at in range(hint(lane.extent))]
    start = places[0] - expr.terms(places[0]).get((), 0)
    distances = [distance for place in places if isinstance(distance := place - start, int)]
    width = min(8, 16 // load.attr.dtype.itemsize)
    while any(exact_quotient(size, width) is None for size in (start, span(load.attr))):
        width //= 2
    is_close = len(distances) == len(places) and 0 < max(distances) - min(distances) < len(places) * width
    return (start, width, distances) if is_close and width > 1 else None


def interleaved(stores: Sequence[Store], lane: Axis) -> Iterator[tuple[list[Store], Size]]:
    """Groups of stores whose lanes take turns to fill memory, in order, and where each group starts."""
    groups: dict[tuple[Value, Size], dict[int, Store]] = {}
    for store in stores:
        if not store.combine:
            constant = expr.terms(store.offset).get((), 0)
            groups.setdefault((store.buffer, store.offset - constant), {})[constant] = store
    for group in groups.values():
        first, members = min(group), [group[at] for at in sorted(group)]
        start = members[0].offset - len(group) * lane.expr
        if len(group) > 1 and max(group) == first + len(group) - 1 and lane not in axes_of(start):
            yield members, start


def loads_along(kernel: Kernel, axis: Axis) -> list[Node]:
    """The loads that are contiguous along `axis`, and stride through memory along the innermost one."""
    vector, lane = kernel.inner[-2:]

    def crosses(node: Node) -> bool:
        steps = expr.terms(node.index)
        plain = axis not in expr.variables(node.index - axis.expr) and not node.operands
        return plain and steps.get((axis,)) == 1 and steps.get((lane,)) != 1 and vector in node.axes

    return [node for node in kernel.nodes if node.op == "load" and crosses(node)]


def run_beside(kernel: Kernel, axes: tuple[Axis, ...]) -> int | None:
    """If an operand lies along the last of `axes`, how many threads of a warp should stay in one row.

    The others take the next rows, so that the warp fills a sector of that operand too.
    """
    loads = loads_along(kernel, axes[-1]) if axes and kernel.inner and hint(axes[-1].extent) >= 8 else []
    return min((max(2, node.attr.dtype.itemsize) for node in loads), default=None)
