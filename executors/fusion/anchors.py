"""Regions that a contraction anchors. Its main loop is a template; this lowers what comes before and after.

The *prologue* is an expression for each operand. The *epilogue* is the stores of the pointwise roots that
use the contraction's result, which they read as an "accumulator" node.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from tracefuse.tracer import expr, prims
from tracefuse.tracer.expr import Expr, Size
from tracefuse.tracer.layout import Shape
from tracefuse.tracer.trace import Kind, Op, Value, leaves
from tracefuse.tracer.traits import contraction_length

from .loops import Axis, Kernel, Node, Rewriter, Store, axes_of, gathers, load, make, ordered
from .lowering import Lowering, Point, offset
from .machine import Machine
from .nest import Domain, LoopNest

_MOST_SHARING = 3  # products in one kernel


@dataclass(frozen=True, eq=False)
class Operand:
    """`node` is the element of `value` at `axes`, of which there is one for each dim."""

    value: Value
    axes: tuple[Axis, ...]
    node: Node

    @cached_property
    def largest_load(self) -> Node | None:
        loads = [node for node in ordered([self.node]) if node.op == "load" and not gathers(node.index)]
        return max(loads, key=lambda node: len(node.axes), default=None)

    def start_of(self, node: Node) -> Size:
        """Where the load `node` reads the first element."""
        return expr.substitute(node.index, dict.fromkeys(self.axes, 0))

    def strides_of(self, node: Node) -> Shape | None:
        """The stride of each dim, if `node` is a plain load from strided memory."""
        if node.op != "load" or node.args or gathers(node.index):
            return None
        start, origin = self.start_of(node), dict.fromkeys(self.axes, 0)
        strides = tuple(expr.substitute(node.index, origin | {axis: 1}) - start for axis in self.axes)
        rebuilt = sum((position(axis) * stride for axis, stride in zip(self.axes, strides)), start)
        return strides if rebuilt == node.index else None

    def runs_of(self, node: Node, dim: int) -> Shape | None:
        """Those strides, if neighbours along `dim` are neighbours in memory."""
        strides = self.strides_of(node)
        return strides if strides and 1 in (strides[dim], self.axes[dim].extent) else None


@dataclass(frozen=True, eq=False)
class AnchoredKernel(Kernel):
    """`outer` and `inner` have an axis for each dim of the contractions' results, from slow to fast.

    For each of the `anchors` there is an accumulator, and an operand for each of its tensors.
    """

    anchors: tuple[Op, ...] = field(kw_only=True)
    accumulators: tuple[Node, ...] = field(kw_only=True)
    operands: tuple[tuple[Operand, ...], ...] = field(kw_only=True)

    @property
    def family(self) -> str:
        return self.anchors[0].symbol.name.rpartition(".")[2]

    @property
    def multiplications(self) -> Size:
        return sum(op.result.numel * contraction_length(op) for op in self.anchors)

    @cached_property
    def roots(self) -> list[Node]:
        prologue = (operand.node for operands in self.operands for operand in operands)
        return [*prologue, *(root for store in self.stores for root in store.roots)]

    @cached_property
    def indices(self) -> list[Size]:
        extents = (axis.extent for operands in self.operands for x in operands for axis in x.axes)
        settings = leaves([op.args for op in self.anchors], Expr)
        return [*Kernel.indices.func(self), *extents, *settings]  # type: ignore[attr-defined]


def position(axis: Axis) -> Size:
    return 0 if axis.extent == 1 else axis.expr


def flattening(axes: Sequence[Axis], whole: Axis) -> dict[Axis, Size]:
    """Each of `axes`, which go from slow to fast, in terms of one axis that walks them all."""
    found: dict[Axis, Size] = {}
    rest: Size = whole.expr
    for axis in reversed(axes[1:]):
        rest, found[axis] = rest // axis.extent, rest % axis.extent
    return found | dict.fromkeys(axes[:1], rest)


class AnchoredNest(LoopNest):
    """A loop nest over a contraction's result. It takes roots that keep the epilogue a plain vector loop."""

    def __init__(self, first: Op, inlined: Mapping[Value, Op], machine: Machine) -> None:
        self.anchors: list[Op] = []
        self.dims = [Axis(extent) for extent in first.result.shape]
        super().__init__(first, inlined, machine)

    def add(self, op: Op, may_cut: bool = True) -> bool:
        if op.symbol.kind is Kind.CONTRACTION:
            return self._add_anchor(op)
        state = self.axes, dict(self.roots), list(self.domains)
        if op.symbol.kind is Kind.REDUCTION or not super().add(op):
            return False
        if self._is_plain(self._store(op.result, self._merger())):
            return True
        self.axes, self.roots, self.domains = state
        self._lowering = Lowering(self.inlined, self.roots)
        return False

    def _add_anchor(self, op: Op) -> bool:
        """Products of one shape and with one left side run as one."""
        if self.anchors:
            first = self.anchors[0]
            is_alike = op.symbol is first.symbol is prims.product and op.result.type == first.result.type
            if not is_alike or op.args[0] is not first.args[0] or len(self.anchors) == _MOST_SHARING:
                return False
            if any(node.op == "load" and node.attr in self.roots for node in self._operand_nodes(op)):
                return False
            point = self.roots[first.result][0]
        else:
            self.axes, point = Domain.of(op).open()
            self.domains.append(Domain.of(op))
        index = offset(op.result, point)
        self.roots[op.result] = point, make("accumulator", torch.float32, index=index, attr=op)
        self.anchors.append(op)
        return True

    def _operand_nodes(self, op: Op) -> list[Node]:
        return ordered(self._operand(x).node for x in op.inputs)

    def _operand(self, x: Value) -> Operand:
        axes = tuple(map(Axis, x.shape))
        point: Point = tuple(map(position, axes))
        lowering, base = Lowering(self.inlined, {}), x
        while base in self.inlined and self.inlined[base].symbol.kind is Kind.VIEW:
            base = self.inlined[base].args[0]
        first = lowering.at(x, (0,) * x.rank)
        if base in self.inlined or first.op != "load":
            return Operand(x, axes, lowering.at(x, point))
        return Operand(
            x, axes, load(base, first.index + offset(x, point))
        )  # a view's strides need no division

    def _merger(self) -> Rewriter:
        """Undoes the cuts that roots of other shapes made in the axes."""
        pieces: dict[Axis, Size] = {}
        for dim, index in zip(self.dims, self.roots[self.anchors[0].result][0]):
            pieces |= flattening([axis for axis in self.axes if axis in axes_of(index)], dim)
        return Rewriter(pieces)

    def _store(self, value: Value, merger: Rewriter) -> Store:
        point, node = self.roots[value]
        return merger.store(Store(value, offset(value, point), node))

    def _is_plain(self, store: Store) -> bool:
        column, nodes = self.dims[self.anchors[0].result.type.order[-1]], ordered(store.roots)
        indices = [store.offset, *(node.index for node in nodes if node.op == "load")]
        runs = all(column not in axes_of(i) or column not in axes_of(i - column.expr) for i in indices)
        return runs and any(node.op == "accumulator" for node in nodes)

    def kernel(self, made: Sequence[Value]) -> AnchoredKernel:
        """The kernel that stores the roots in `made`."""
        merger = self._merger()
        stores = tuple(self._store(value, merger) for value in made)
        *outer, column = (self.dims[dim] for dim in self.anchors[0].result.type.order)
        return AnchoredKernel(
            tuple(outer),
            (),
            (column,),
            stores,
            anchors=tuple(self.anchors),
            accumulators=tuple(merger.node(self.roots[op.result][1]) for op in self.anchors),
            operands=tuple(tuple(map(self._operand, op.inputs)) for op in self.anchors),
        )
