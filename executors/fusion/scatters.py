"""The kernels of `put` and `write`: one fills the result, and the others store through the indices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from tracefuse.tracer import prims
from tracefuse.tracer.expr import Size
from tracefuse.tracer.layout import dense_strides, memory_order
from tracefuse.tracer.ops import compute_dtype
from tracefuse.tracer.trace import Op, TensorType, Value

from .loops import Axis, Kernel, Node, Rewriter, Store, const, count, linear, load, make, ordered, size
from .lowering import TRUE, Lowering, converted, indexed, offset
from .machine import Machine
from .nest import Domain
from .realize import COSTLY
from .schedule import merged, schedule


def schedule_scatter(op: Op, inlined: Mapping[Value, Op], machine: Machine) -> list[Kernel]:
    lowering, result = Lowering(inlined, {}), op.result
    axes, point = Domain.of(op).open()
    filling = schedule(axes, [Store(result, offset(result, point), lowering.at(op.args[0], point))], machine)
    if op.symbol is prims.put:
        window, (indices, updates, combine), checks = (
            (result.shape, result.type.strides, 0),
            op.args[1:],
            True,
        )
    else:
        window, indices, updates, combine, checks = op.args[2:]
    view = Value(replace(result.type, shape=window[0], strides=window[1]))
    order = updates.type.order if indices else memory_order(*window[:2])
    axes, point = Domain(updates.shape, order).open()
    target = indexed(lowering, point, TRUE, view, indices) if indices else point
    store = Store(result, window[2] + offset(view, target), lowering.at(updates, point), combine)
    # Points that differ in an axis which is itself a coordinate of the target never meet.
    meeting = [axis for axis in axes if axis.expr not in target]
    if combine == "set":  # the last in the order of the indices wins
        meeting.sort(key=lambda axis: point.index(axis.expr))
    rank, named = indices[0].rank if indices else 0, window[0][: len(indices)]
    scatter = _Scatter(
        axes,
        meeting,
        [axis for axis in axes if axis.expr in point[:rank]],
        sum(index * stride for index, stride in zip(target, dense_strides(named))),
        math.prod(named),
        machine,
    )
    if not checks:
        trusting = _Unchecked(ordered(Store(result, store.offset, TRUE).roots))
        store, scatter = trusting.store(store), replace(scatter, place=trusting.index(scatter.place))
    if updates.dtype != result.dtype:
        return [*filling, *scatter.combining_wider(store)]
    return [*filling, *(scatter.setting(store) if combine == "set" else [scatter.kernel(store)])]


class _Unchecked(Rewriter):
    """Drops the checks among `nodes`. The indices are still clamped."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__({})
        for node in nodes:
            if node.op == "check":
                self.nodes[node] = self.node(node.args[0])


def temporary(name: str, length: Size, dtype: torch.dtype, device: torch.device) -> Value:
    return Value(TensorType((length,), dtype, device, (1,)), name)


@dataclass(frozen=True)
class _Scatter:
    axes: list[Axis]  # of the updates
    meeting: list[Axis]  # those along which two updates may have one target
    indexing: list[Axis]  # those of the indices
    place: Size  # the number of the row that the indices pick
    places: Size
    machine: Machine

    def kernel(self, store: Store, axes: Sequence[Axis] | None = None) -> Kernel:
        axes = self.axes if axes is None else axes
        if store.combine is None:
            return merged(Kernel((), (), tuple(axes), (store,)))
        inner = tuple(axis for axis in axes[-1:] if axis not in self.meeting)
        outer = tuple(axis for axis in axes if axis not in (*self.meeting, *inner))
        return merged(Kernel(outer, tuple(self.meeting), inner, (store,)))

    def _storing_alike(self, store: Store, axes: Sequence[Axis] | None = None) -> Kernel:
        """For a store that has the same value at all the points that meet."""
        in_order = self.meeting and self.machine.stores_in_order
        return self.kernel(replace(store, combine="set" if in_order else None), axes)

    def setting(self, store: Store) -> list[Kernel]:
        if store.value.axes.isdisjoint(self.meeting):
            return [self._storing_alike(store)]
        if not self.machine.stores_in_order:
            finding, winner = self._last_updates(store.buffer.device)
            return [*finding, self._storing_alike(replace(store, value=winner.node(store.value)))]
        if self.axes[-1] in self.meeting and any(node.op in COSTLY for node in ordered([store.value])):
            # The stores go one by one, so the values get a vector loop of their own.
            values = temporary("values", count(self.axes), store.value.dtype, store.buffer.device)
            computing = self.kernel(Store(values, linear(self.axes), store.value))
            return [computing, self.kernel(replace(store, value=load(values, linear(self.axes))))]
        return [self.kernel(store)]

    def combining_wider(self, store: Store) -> list[Kernel]:
        """Combine in the dtype of the updates, in a buffer of their size, and round each total once."""
        result, wide = store.buffer, store.value.dtype
        finding, winner = self._last_updates(result.device) if self.meeting else ([], Rewriter({}))
        totals = temporary("totals", count(self.axes), wide, result.device)
        own, shared = linear(self.axes), winner.index(linear(self.axes))
        total = converted(load(totals, shared), result.dtype)
        return [
            *finding,
            self.kernel(Store(totals, own, converted(load(result, store.offset), compute_dtype(wide)))),
            self.kernel(replace(store, buffer=totals, offset=shared)),
            self._storing_alike(replace(store, value=total)),
        ]

    def _last_updates(self, device: torch.device) -> tuple[list[Kernel], Rewriter]:
        """Kernels that find the last update of each target, and what moves an expression to that one.

        They touch only the entries of their table that the indices pick.
        """
        table = temporary("winners", self.places, torch.int64, device)
        kernels = [
            self._storing_alike(Store(table, self.place, const(0, torch.int64)), self.indexing),
            self.kernel(Store(table, self.place, size(linear(self.meeting)), "amax"), self.indexing),
        ]
        number: Size = make(
            "clamp", torch.int64, (load(table, self.place),), count(self.meeting)
        ).variable.expr
        coordinates: dict[Axis, Size] = {}
        for axis in reversed(self.meeting[1:]):
            number, coordinates[axis] = number // axis.extent, number % axis.extent
        return kernels, Rewriter(coordinates | {self.meeting[0]: number})
