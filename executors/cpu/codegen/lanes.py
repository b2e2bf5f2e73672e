"""Rewrites a kernel so that its innermost loop fills the lanes of a vector. Results keep their values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, Rewriter, axes_of, const, count, linear, make
from tracefuse.executors.fusion.writer import is_small
from tracefuse.tracer import expr
from tracefuse.tracer.expr import Quotient, Size, exact_quotient, hint

WORTH_UNROLLING = 1 << 15  # elements; a smaller kernel would not earn back the time to compile its copies
_WORTH_INTERLEAVING = 1 << 8  # the same, where the two copies are the branches of a cat
_MOST_UNROLLED = 600  # nodes
_LANES = 8
_COMBINE = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def for_vectors(kernel: Kernel) -> Kernel:
    if hint(count(kernel.axes)) >= WORTH_UNROLLING:
        while (better := _without_short_loop(kernel) or _without_division(kernel)) is not None:
            kernel = better
        kernel = _four_rows_at_once(kernel) or kernel
        kernel = _in_pairs(kernel) or kernel
    elif hint(count(kernel.axes)) >= _WORTH_INTERLEAVING and _interleaves(kernel):
        kernel = _without_short_loop(kernel) or _without_division(kernel) or kernel
    if any(node.dtype == torch.int64 for node in kernel.nodes):
        kernel = replace(kernel, stores=SmallIntegers().stores(kernel))
    return kernel


def step_along(index: Size, axis: Axis) -> Size | None:
    """By how much `index` grows with `axis`, if that is the same everywhere."""
    step: Size = 0
    for monomial, coefficient in expr.terms(index).items():
        others = [atom.expr for atom in monomial if atom is not axis]
        if len(others) == len(monomial):
            if any(type(atom) is not Axis and axis in axes_of(atom.expr) for atom in monomial):
                return None
        elif len(others) < len(monomial) - 1 or any(map(axes_of, others)):
            return None
        else:
            step = step + math.prod(others, start=coefficient)
    return step


# Unrolling


def _free_axis(kernel: Kernel) -> Axis | None:
    """The innermost axis, if it may be cut up."""
    axis = kernel.inner[-1] if kernel.inner and not kernel.is_scatter else None
    return None if kernel.limit and kernel.limit[0] is axis else axis


def _interleaves(kernel: Kernel) -> bool:
    """Whether neighbours come from two sources in turn, like the parts of complex numbers."""
    axis = _free_axis(kernel)
    tests = [node.index for node in kernel.nodes if node.op == "holds" and axis in node.axes]
    return axis is not None and any(axis.extent == 2 or 2 in _divisors(index, axis) for index in tests)


def _without_short_loop(kernel: Kernel) -> Kernel | None:
    """Write out a loop that is too short for vectors, so that the next one is vectorised."""
    axis = _free_axis(kernel)
    if axis is None or not isinstance(axis.extent, int):
        return None
    length, outer, serial, inner = axis.extent, kernel.outer, kernel.serial, kernel.inner[:-1]
    if serial:
        if kernel.family != "column" and (inner or kernel.family == "scan"):
            return None
        serial, inner = (serial, inner) if inner else ((), serial)  # its columns may become rows
    elif not inner:
        outer, inner = outer[:-1], outer[-1:]
        if not all(axes_of(store.offset).issuperset(inner) for store in kernel.stores):
            return None
    # Each row pays for folding its lanes, so a row must be longer than a plain loop to be worth it.
    short = length < (2 * _LANES if kernel.rows and len(kernel.inner) == 1 else _LANES)
    if not short or not inner or hint(inner[-1].extent) < _LANES or kernel.spanning:
        return None
    return _unrolled(replace(kernel, outer=outer, serial=serial, inner=inner), axis, list(range(length)))


def _without_division(kernel: Kernel) -> Kernel | None:
    """Take apart an axis that is indexed by `i // 2` or `i % 2`, as after strided slices and interleaving."""
    if (axis := _free_axis(kernel)) is None:
        return None
    length = axis.extent
    found = (d for index in kernel.indices for d in _divisors(index, axis))
    divisors = [d for d in found if d != length and exact_quotient(length, d) is not None]
    if not divisors:
        return None
    period = min(divisors)
    slow, fast = Axis(length // period), Axis(period)
    if period < _LANES:
        copies = [slow.expr * period + phase for phase in range(period)]
        return _unrolled(replace(kernel, inner=(*kernel.inner[:-1], slow)), axis, copies)
    if kernel.columns:
        return None
    stores = Rewriter({axis: linear([slow, fast])}).stores(kernel)
    return replace(kernel, inner=(*kernel.inner[:-1], slow, fast), stores=stores)


def _in_pairs(kernel: Kernel) -> Kernel | None:
    """Where most operands are bfloat16, a lane takes two neighbours: widening them then needs no shuffle."""
    axis = _free_axis(kernel)
    if axis is None or exact_quotient(axis.extent, 2) is None or hint(axis.extent) < 2 * _LANES:
        return None
    if all(buffer.dtype != torch.bfloat16 for buffer, _ in kernel.accesses):
        return None
    moving = [(buffer, step_along(at, axis)) for buffer, at in kernel.accesses if axis in axes_of(at)]
    if any(step != 1 or buffer.dtype.itemsize == 1 for buffer, step in moving):
        return None
    if 2 * sum(buffer.dtype == torch.bfloat16 for buffer, _ in moving) <= len(moving):
        return None
    half = Axis(axis.extent // 2)
    pair = [half.expr * 2, half.expr * 2 + 1]
    return _unrolled(replace(kernel, inner=(*kernel.inner[:-1], half)), axis, pair)


def _four_rows_at_once(kernel: Kernel) -> Kernel | None:
    """Unroll a plain column sum by four rows, so that it waits less often for its own stores."""
    axis = kernel.serial[-1] if kernel.family == "column" and len(kernel.nodes) <= 8 else None
    if axis is None or not isinstance(axis.extent, int) or axis.extent % 4 or kernel.limit:
        return None
    fewer = Axis(axis.extent // 4)
    rows = [fewer.expr * 4 + row for row in range(4)]
    return _unrolled(replace(kernel, serial=(*kernel.serial[:-1], fewer)), axis, rows)


def _divisors(index: Size, axis: Axis) -> Iterator[int]:
    for atom in expr.atoms(index):
        if isinstance(atom, Quotient) and axis in atom.variables:
            if isinstance(atom.divisor, int) and expr.terms(atom.dividend).get((axis,)) in (1, -1):
                yield atom.divisor
            yield from _divisors(atom.dividend, axis)


def _unrolled(kernel: Kernel, axis: Axis, positions: list[Size]) -> Kernel | None:
    """`kernel`, which no longer loops over `axis`, with a copy of its work for each of the `positions`."""
    if len(positions) * sum(axis in node.axes for node in kernel.nodes) > _MOST_UNROLLED:
        return None
    copies = [Rewriter({axis: position}) for position in positions]
    for row in (node for node in kernel.nodes if node.op == "reduce" and axis in node.attr.over):
        combine = _COMBINE[row.attr.combine]
        total = reduce(lambda *pair: make(combine, row.dtype, pair), (c.node(row.args[0]) for c in copies))
        if rest := copies[0].loops(row.attr.over):
            total = make("reduce", row.dtype, (total,), attr=replace(row.attr, over=rest))
        elif combine == "add":  # a sum starts from +0
            total = make("add", row.dtype, (total, const(0, row.dtype)))
        for copy in copies:
            copy.nodes[row] = total
    stores = [
        copy.store(store)
        for store in kernel.stores
        for copy in (copies if axis in axes_of(store.offset) else copies[:1])
    ]
    return replace(kernel, stores=tuple(stores))


# Integers

Range = tuple[int, int]
_SMALL = 2**30
_RANGES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: [x * y for x in a for y in b],
    "neg": lambda a: (-a[0], -a[1]),
    "abs": lambda a: (0, *map(abs, a)),
    **dict.fromkeys(["where", "maximum", "minimum"], lambda a, b: (*a, *b)),
}


class SmallIntegers(Rewriter):
    """Computes in 32 bits what is known to fit: twice the lanes, and AVX2 cannot convert 64-bit integers."""

    def __init__(self) -> None:
        super().__init__({})
        self.int32_twins: dict[Node, tuple[Node, Range]] = {}  # for an int64 node, its int32 twin

    def rebuilt(self, op: str, dtype: torch.dtype, args: list[Node], index: Size, attr: Any) -> Node:
        twins = [self.int32_twins[arg][0] if arg in self.int32_twins else arg for arg in args]
        if op in ("eq", "ne", "lt", "le") and twins != args:
            saturated = [make("saturate", torch.int32, [n]) if n.dtype == torch.int64 else n for n in twins]
            return make(op, dtype, saturated)
        if dtype != torch.int64:
            return make(op, dtype, twins if op == "convert" else args, index, attr)
        ends = self._ends(op, args, index, attr)
        if not ends or not all(abs(end) < _SMALL for end in ends):
            return make(op, dtype, args, index, attr)
        twin = make(op, torch.int32, twins, index, attr)
        # A position stays what it is, since random numbers are made by its steps.
        wide = make(op, dtype, (), index, attr) if not args else make("convert", dtype, [twin])
        self.int32_twins[wide] = twin, (min(ends), max(ends))
        return wide

    def _ends(self, op: str, args: list[Node], index: Size, attr: Any) -> Any:
        """Numbers between the least and the greatest of which the result lies, if any are known."""
        if op in ("const", "size"):
            return [attr] if op == "const" else expr.bounds(index) if is_small(index) else [math.inf]
        if op == "convert":
            return (0, 1) if args[0].dtype == torch.bool else None
        ranges = [self.int32_twins[arg][1] for arg in args if arg in self.int32_twins]
        if len(ranges) < len(args) - (op == "where"):
            return None
        if op == "reduce":
            return ranges[0] if attr.combine in ("amax", "amin") else None
        return _RANGES[op](*ranges) if op in _RANGES else None
