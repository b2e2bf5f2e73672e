"""A loop nest that is being filled with roots. What `LoopNest.add` accepts, the schedules can run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracefuse.tracer.expr import Size, exact_quotient, hint
from tracefuse.tracer.layout import Shape
from tracefuse.tracer.trace import Kind, Op, Value

from .loops import Axis, Fold, Node, Rewriter, count, linear, make
from .lowering import CannotFuse, Lowering, Point
from .machine import Machine

_MAX_ROOTS = 48


@dataclass(frozen=True)
class Domain:
    """The elements that a root loops over: its own, or for a reduction its input's."""

    shape: Shape
    order: tuple[int, ...]

    @staticmethod
    def of(op: Op) -> Domain:
        value = op.inputs[0] if op.symbol.kind in (Kind.REDUCTION, Kind.SCAN) else op.result
        return Domain(value.shape, value.type.order)

    def open(self) -> tuple[list[Axis], Point]:
        """An axis for each dim that needs one, slowest first, and the point that they stand for."""
        axes = {dim: Axis(self.shape[dim]) for dim in self.order if self.shape[dim] != 1}
        point = tuple(axes[dim].expr if dim in axes else 0 for dim in range(len(self.shape)))
        return list(axes.values()), point


def _spread(domain: Domain, axes: Sequence[Axis]) -> tuple[dict[int, list[Axis]], dict[Axis, Size]] | None:
    """The axes that make up each dim of `domain`, and the axes that must be cut in pieces for that."""
    pending = [(axis, axis.extent) for axis in axes]
    pieces: dict[Axis, list[Axis]] = {}
    of_dim: dict[int, list[Axis]] = {}
    for dim in domain.order:
        of_dim[dim], needed = [], domain.shape[dim]
        while needed != 1:
            if not pending:
                return None
            axis, left = pending.pop(0)
            taken = left
            if exact_quotient(needed, left) is None:
                if (rest := exact_quotient(left, needed)) is None:
                    return None
                taken = needed
                pending.insert(0, (axis, rest))
            piece = axis if taken == axis.extent else Axis(taken)
            pieces.setdefault(axis, []).append(piece)
            of_dim[dim].append(piece)
            needed = needed // taken
    return None if pending else (of_dim, {a: linear(parts) for a, parts in pieces.items() if len(parts) > 1})


class LoopNest:
    """Pointwise roots and reductions over one set of `axes`, which run from slow to fast in memory."""

    def __init__(self, first: Op, inlined: Mapping[Value, Op], machine: Machine) -> None:
        self.inlined, self.machine = inlined, machine
        self.axes, _ = Domain.of(first).open()
        self.roots: dict[Value, tuple[Point, Node]] = {}
        self.folds: list[Fold] = []
        self.domains: list[Domain] = []
        self._lowering = Lowering(inlined, self.roots)
        added = self.add(first)
        assert added, "a single op always makes a loop nest"

    def add(self, op: Op, may_cut: bool = True) -> bool:
        """Compute `op` in this nest as well, if that is possible. For that it `may_cut` axes in pieces."""
        if len(self.roots) >= _MAX_ROOTS or op.symbol.kind is Kind.CONTRACTION:
            return False
        for domain, axes in self._placements(op):
            spread = _spread(domain, axes)
            if spread is not None and (may_cut or not spread[1]):
                state = self.axes, self.roots, self.folds, self._lowering
                try:
                    self._place(op, domain, *spread)
                    return True
                except CannotFuse:
                    self.axes, self.roots, self.folds, self._lowering = state
        return False

    def _placements(self, op: Op) -> Iterator[tuple[Domain, Sequence[Axis]]]:
        own = Domain.of(op)
        choices: list[Sequence[Axis]] = [self.axes]
        if op.symbol.kind is not Kind.REDUCTION:
            choices += dict.fromkeys(fold.kept for fold in self.folds)
        for axes in choices:
            if count(axes) == math.prod(own.shape):
                yield own, axes
                # Another root's order, unless that would make this one's stores stride through memory.
                for other in self.domains:
                    if other.shape == own.shape and other != own and _fastest(other) == _fastest(own):
                        yield other, axes

    def _place(self, op: Op, domain: Domain, of_dim: dict[int, list[Axis]], cuts: dict[Axis, Size]) -> None:
        if cuts:
            self._cut(Rewriter(cuts))
        point = tuple(linear(of_dim[dim]) for dim in range(len(domain.shape)))
        used = {axis for axes in of_dim.values() for axis in axes}
        folds = self.folds
        if op.symbol.kind is Kind.REDUCTION:
            x, dims = op.args
            over = {axis for dim in dims for axis in of_dim[dim]}
            fold = Fold(
                op.symbol.name.removeprefix("prims."),
                tuple(axis for axis in self.axes if axis in over),
                tuple(axis for axis in self.axes if axis not in over),
            )
            folds = [*folds, fold]
            operand = self._lowering.at(x, point)
            node = make("reduce", operand.dtype, (operand,), attr=fold)
            point = tuple(index for dim, index in enumerate(point) if dim not in dims)
            if not self._can_schedule(folds):
                raise CannotFuse
        else:
            node = operand = self._lowering.apply(op, point)
        # A result that is complete only when the kernel ends can feed nothing but values of its own shape.
        late = [n.attr for n in operand.awaits if self.ends_late(n.attr)]
        if any(node is not operand or used != set(fold.kept) for fold in late):
            raise CannotFuse
        self.roots[op.result], self.folds = (point, node), folds
        self.domains.append(domain)

    def _cut(self, rewriter: Rewriter) -> None:
        self.axes = list(rewriter.loops(self.axes))
        self.folds = [Fold(f.combine, rewriter.loops(f.over), rewriter.loops(f.kept)) for f in self.folds]
        self.roots = {
            v: (tuple(map(rewriter.index, p)), rewriter.node(n)) for v, (p, n) in self.roots.items()
        }
        self._lowering = Lowering(self.inlined, self.roots)

    def is_row(self, fold: Fold) -> bool:
        return self.axes[-1] in fold.over

    def ends_late(self, fold: Fold) -> bool:
        """Whether the result of `fold` is complete only when the kernel ends."""
        rows, length = hint(count(fold.kept)), hint(count(fold.over))
        return not self.is_row(fold) or self.machine.row_chunk(rows, length) is not None

    def _can_schedule(self, folds: list[Fold]) -> bool:
        rows = {fold.over for fold in folds if self.is_row(fold)}
        columns = [set(fold.over) for fold in folds if not self.is_row(fold)]
        if len(rows) > 1 or (columns and not set.intersection(*columns)):
            return False
        if not rows or not columns:
            return len(columns) <= 8 and all(column == columns[0] for column in columns)
        row = next(fold for fold in folds if self.is_row(fold))
        length = count(row.over)
        fits = isinstance(length, int) and length * len(columns) <= self.machine.accumulators
        is_apart = all(column.isdisjoint(row.over) for column in columns)
        return fits and is_apart and not self.ends_late(row)


def _fastest(domain: Domain) -> int | None:
    return next((dim for dim in reversed(domain.order) if domain.shape[dim] != 1), None)
