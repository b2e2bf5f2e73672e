"""Rewrites of a kernel's axes that give it long, plain runs for its vectors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from tracefuse.executors.fusion.loops import (
    Axis,
    Kernel,
    Node,
    Rewriter,
    axes_of,
    const,
    count,
    linear,
    make,
    ordered,
)
from tracefuse.executors.fusion.schedule import merged
from tracefuse.executors.fusion.writer import bytes_moved, bytes_touched
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Size, hint

from .choices import MACHINE, Choices

_COMBINING = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_MOST_UNROLLED_NODES = 2000
_SHARING = 4  # rows that compute a common reduction once


def unroll_short_axis(kernel: Kernel, choices: Choices) -> Kernel:
    """Give a thread whole points, pixels or pairs, so that its vectors run along the axis before theirs."""
    axis = next((axis for axis in reversed(kernel.axes) if _is_worth_unrolling(kernel, axis, choices)), None)
    if axis is None:
        return kernel
    totals: dict[Node, Node] = {}
    turns = [Rewriter({axis: at}) for at in range(hint(axis.extent))]
    for row in kernel.rows:
        terms = [turn.node(row.args[0]) for turn in turns]
        if row.attr.combine == "sum" and row.dtype.is_floating_point:
            terms.insert(0, const(0.0, row.dtype))  # as in a loop, negative zeros add up to a positive one
        totals[row] = reduce(lambda a, b: make(_COMBINING[row.attr.combine], row.dtype, (a, b)), terms)
        for turn in turns:
            turn.nodes.update(totals)
    stores = tuple(
        turn.store(store)
        for store in kernel.stores
        for turn in (turns if axis in axes_of(store.offset) else turns[:1])
    )
    return merged(Kernel((), (), tuple(other for other in kernel.axes if other is not axis), stores))


def _is_worth_unrolling(kernel: Kernel, axis: Axis, choices: Choices) -> bool:
    if not isinstance(axis.extent, int) or axis.extent > MACHINE.short_axis or kernel.limit:
        return False
    if kernel.family != "pointwise" and (kernel.family != "row" or kernel.inner != (axis,)):
        return False
    points = hint(count(kernel.axes)) // axis.extent
    if points < choices.least_unrolled or len(kernel.nodes) * axis.extent > _MOST_UNROLLED_NODES:
        return False
    along = [access for access in kernel.accesses if expr.terms(access[1]).get((axis,)) in (1, -1)]
    widest = max(along, key=lambda access: bytes_touched(*access), default=None)
    if widest is None or hint(count(axes_of(widest[1]))) < points:
        return False
    is_one_vector = axis is kernel.axes[-1] and axis.extent * widest[0].dtype.itemsize % 16 == 0
    return not is_one_vector


def share_between_rows(kernel: Kernel, choices: Choices) -> Kernel:
    """Give a thread several rows that have work in common, as those of a product of few rows do.

    Along a short axis they share their largest operand. Along a long one they share a whole reduction.
    """
    if kernel.family != "row" or kernel.limit or kernel.serial or kernel.stores_over(serial=True, inner=True):
        return kernel
    widest = axes_of(max(kernel.accesses, key=lambda access: bytes_touched(*access))[1])
    for axis in kernel.outer:
        if not isinstance(axis.extent, int) or len(kernel.nodes) * MACHINE.short_axis > _MOST_UNROLLED_NODES:
            continue
        rest = hint(count(kernel.outer)) // axis.extent
        repeats = any(axis not in _varying_axes(row) for row in kernel.rows)
        if axis.extent <= MACHINE.short_axis and axis not in widest and rest >= choices.least_shared_rows:
            kernel = _unrolled(kernel, axis, axis.extent)
        elif (
            repeats
            and axis.extent % _SHARING == 0
            and rest * axis.extent >= choices.least_shared_rows * _SHARING
        ):
            kernel = _unrolled(kernel, axis, _SHARING)
    return kernel


def _varying_axes(root: Node) -> frozenset[Axis]:
    """Those that its value depends on. A reduction counts as varying with all that it keeps."""
    return frozenset().union(*(axes_of(node.index) for node in ordered([root])))


def _unrolled(kernel: Kernel, axis: Axis, turns: int) -> Kernel:
    """Each task takes `turns` neighbouring points of `axis`, an outer one."""
    own = () if turns == axis.extent else (Axis(axis.extent // turns),)
    rewriters = [Rewriter({axis: linear(own) * turns + turn}) for turn in range(turns)]
    stores = tuple(rewriter.store(store) for store in kernel.stores for rewriter in rewriters)
    outer = tuple(new for old in kernel.outer for new in (own if old is axis else (old,)))
    return replace(kernel, outer=outer, stores=stores)


def flatten_odd_rows(kernel: Kernel, choices: Choices) -> Kernel:
    """Let vectors run across rows too short to peel, such as 7 x 7 pixels, where those follow one another."""
    if kernel.family != "pointwise" or len(kernel.inner) < 2 or kernel.limit:
        return kernel
    *others, slow, fast = kernel.inner
    if not isinstance(fast.extent, int) or fast.extent % 4 == 0 or fast.extent > choices.longest_flattened:
        return kernel
    points, both = hint(count(kernel.axes)), Axis(slow.extent * fast.extent)
    stores = Rewriter({slow: both.expr // fast.extent, fast: both.expr % fast.extent}).stores(kernel)
    flat = merged(replace(kernel, inner=(*others, both), stores=stores))
    bulk = [index for _, index in kernel.accesses if hint(count(axes_of(index))) == points]
    is_dense = all(axes_of(index - linear([slow, fast])).isdisjoint([slow, fast]) for index in bulk)
    return flat if is_dense and points >= choices.least_unrolled else kernel


def split_at_seams(kernel: Kernel, choices: Choices) -> list[Kernel]:
    """A kernel for each part of a `cat`, which loads only that part and stores straight into its slice."""
    if kernel.family != "pointwise" or kernel.limit or bytes_moved(kernel) < choices.least_split_bytes:
        return [kernel]
    for at, axis in enumerate(kernel.axes):
        ends = [0, *sorted(set(_seams(kernel, axis)), key=hint), axis.extent]
        lengths = [end - start for start, end in pairwise(ends)]
        run = hint(count(kernel.axes[at + 1 :])) * min(map(hint, lengths))
        if len(lengths) > 2 and run >= choices.least_peeled and all(map(expr.is_nonnegative, lengths)):
            pieces = [_piece(kernel, axis, start, length) for start, length in zip(ends, lengths)]
            if sum(map(bytes_moved, pieces)) <= 1.05 * bytes_moved(kernel):
                return pieces
    return [kernel]


def _seams(kernel: Kernel, axis: Axis) -> Iterator[Size]:
    """The places along `axis` at which a condition on it alone changes."""
    for node in kernel.nodes:
        if node.op == "holds" and node.axes == {axis}:
            for seam in (axis.expr - node.index, axis.expr + node.index + 1):
                if not axes_of(seam) and 0 < hint(seam) < hint(axis.extent):
                    yield seam


def _piece(kernel: Kernel, axis: Axis, start: Size, length: Size) -> Kernel:
    own = () if length == 1 else (Axis(length),)
    stores = Rewriter({axis: start + sum(a.expr for a in own)}).stores(kernel)
    inner = tuple(new for old in kernel.axes for new in (own if old is axis else (old,)))
    return merged(replace(kernel, outer=(), inner=inner, stores=stores))
