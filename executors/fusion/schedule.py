"""From a loop nest to kernels: which axes run in parallel, and where a reduction needs a second kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracefuse.tracer import expr
from tracefuse.tracer.expr import ceil_divide, hint
from tracefuse.tracer.trace import Op, TensorType, Value

from .loops import Axis, Fold, Kernel, Node, Rewriter, Store, axes_of, count, linear, load, make, ordered
from .lowering import Lowering, offset
from .machine import Machine
from .nest import Domain

_MOST_PARTS = 8192  # of a column sum, that the second step adds up without a third


def schedule(axes: Sequence[Axis], stores: Sequence[Store], machine: Machine) -> list[Kernel]:
    """Kernels that make `stores`, which are expressions over `axes` that a `LoopNest` accepted."""
    nodes = ordered(root for store in stores for root in store.roots)
    folds = [node.attr for node in nodes if node.op == "reduce"]
    used = frozenset().union(*(axes_of(store.offset) for store in stores), *(fold.over for fold in folds))
    shapes = {used, *(frozenset(fold.kept) for fold in folds)}
    for stray in (axes_of(s.offset) for s in stores if axes_of(s.offset) not in shapes):
        # The reduction that gave this shape its place in the nest turned out to be unused.
        parts = ([s for s in stores if (axes_of(s.offset) == stray) is side] for side in (True, False))
        return [kernel for part in parts for kernel in schedule(axes, part, machine)]
    axes = [axis for axis in axes if axis in used]
    row = next((fold.over for fold in folds if axes[-1] in fold.over), None)
    columns = [fold.over for fold in folds if fold.over != row]
    serial = tuple(axis for axis in axes if columns and all(axis in column for column in columns))
    inner = row or tuple(axes[max((axes.index(c[-1]) + 1 for c in columns), default=0) :])
    outer = tuple(axis for axis in axes if axis not in serial and axis not in inner)
    kernel = merged(Kernel(outer, serial, inner, tuple(stores)))
    tasks, width = hint(count(outer)), hint(count(inner))
    if columns:
        if not row:
            tasks, width = -(-tasks * width // machine.columns_per_task), min(width, machine.columns_per_task)
        chunk = machine.column_chunk(tasks, width, hint(count(serial)), bool(row))
        return _in_two_steps(kernel, kernel.serial, chunk, machine)
    chunk = machine.row_chunk(tasks, width) if row else None
    if chunk and _rows_end_late(kernel):
        return _in_two_steps(kernel, kernel.inner, chunk, machine)
    return [kernel]


def _rows_end_late(kernel: Kernel) -> bool:
    full = [store.value for store in kernel.stores_over(serial=True, inner=True)]
    return not any(node.awaits for node in (*full, *(row.args[0] for row in kernel.rows)))


def merged(kernel: Kernel) -> Kernel:
    """Join neighbouring axes that every expression walks as one."""
    for group in ("outer", "serial", "inner"):
        position = 1
        while position < len(axes := getattr(kernel, group)):
            slow, fast = axes[position - 1 : position + 1]
            as_one = {slow: 0, fast: linear([slow, fast])}
            folds = [node.attr for node in kernel.nodes if isinstance(node.attr, Fold)]
            if all((slow in fold.over) == (fast in fold.over) for fold in folds) and all(
                expr.substitute(index, as_one) == index for index in kernel.indices
            ):
                joined = Axis(slow.extent * fast.extent)
                stores = Rewriter({slow: 0, fast: joined.expr}).stores(kernel)
                axes = (*axes[: position - 1], joined, *axes[position + 1 :])
                kernel = replace(kernel, stores=stores, **{group: axes})
            else:
                position += 1
    return kernel


def _chunked(kernel: Kernel, group: tuple[Axis, ...], chunk: int) -> Kernel:
    """Cut the longest axis of `group` into parallel pieces, each with about `chunk` of its points."""
    axis = max(group, key=lambda a: hint(a.extent))
    length = max(1, chunk * hint(axis.extent) // hint(count(group)))
    if length > 16 and axis in kernel.inner:
        length -= length % 16  # keeps vectors aligned
    if length >= hint(axis.extent):
        return kernel
    pieces, within = Axis(ceil_divide(axis.extent, length)), Axis(length)
    stores = Rewriter({axis: linear([pieces, within])}).stores(kernel)
    limit = None if pieces.extent * length == axis.extent else (within, axis.extent - pieces.expr * length)
    serial, inner = (
        tuple(within if a is axis else a for a in axes) for axes in (kernel.serial, kernel.inner)
    )
    return Kernel((*kernel.outer, pieces), serial, inner, stores, limit)


def _can_accumulate_in_order(kernel: Kernel, machine: Machine) -> bool:
    """Whether the tasks can add their column sums to shared totals, which spares the memory for parts."""
    width = count(kernel.inner)
    return (
        all(node in kernel.columns and node.attr.kept == kernel.inner for node in kernel.spanning)
        and (len(kernel.inner) == 1 or bool(kernel.rows))  # or each short run would be a task
        and isinstance(width, int)
        and 1 < width <= machine.accumulators // len(kernel.spanning)
        and hint(count(kernel.serial)) * width >= machine.ordered_sum_elements
    )


def _in_two_steps(
    kernel: Kernel, group: tuple[Axis, ...], chunk: int | None, machine: Machine
) -> list[Kernel]:
    """Have each task store its part of the reductions that span tasks, and combine the parts in order."""
    if chunk is not None:
        kernel = _chunked(kernel, group, chunk)
    spanning, epilogue = kernel.spanning, kernel.reduction_epilogue
    if not spanning or _can_accumulate_in_order(kernel, machine):
        return [kernel]
    device = kernel.stores[0].buffer.device
    early = [store for store in kernel.stores if store not in epilogue]
    finished: dict[Node, Node] = {}
    for node in spanning:
        fold = node.attr
        across = tuple(axis for axis in kernel.outer if axis in fold.over)
        # The fastest axis stays the fastest: parts of rows lie side by side, those of columns in rows.
        layout = (*fold.kept, *across) if node in kernel.rows else (*across, *fold.kept)
        parts = Value(TensorType((count(layout),), node.dtype, device, (1,)), "parts")
        own = Fold(fold.combine, tuple(axis for axis in fold.over if axis not in across), layout)
        early.append(Store(parts, linear(layout), make("reduce", node.dtype, node.args, attr=own)))
        whole = Fold(fold.combine, across, fold.kept)
        finished[node] = make("reduce", node.dtype, (load(parts, linear(layout)),), attr=whole)
    kernels = [replace(kernel, stores=tuple(early))]
    rewriter = Rewriter({}, finished)
    by_shape: dict[tuple[Axis, ...], list[Store]] = {}
    for store in epilogue:
        node = next(node for node in spanning if node in store.value.awaits)
        across, kept = finished[node].attr.over, node.attr.kept
        shape = (*kept, *across) if node in kernel.rows else (*across, *kept)
        by_shape.setdefault(shape, []).append(rewriter.store(store))
    last_step = replace(machine, longest_column=_MOST_PARTS, one_step_elements=2**62)
    for axes, stores in by_shape.items():
        kernels += schedule(axes, stores, last_step)
    return kernels


def schedule_scan(op: Op, inlined: Mapping[Value, Op]) -> list[Kernel]:
    """A scan shares its loops with no other root."""
    (x, dim, combine), result = op.args, op.result
    axes, point = Domain.of(op).open()
    start = Lowering(inlined, {}).at(x, point)
    at = axes.index(next(iter(axes_of(point[dim]))))
    fold = Fold(combine, (axes[at],), (*axes[:at], *axes[at + 1 :]))
    stores = (Store(result, offset(result, point), make("scan", start.dtype, (start,), attr=fold)),)
    return [merged(Kernel(tuple(axes[:at]), (axes[at],), tuple(axes[at + 1 :]), stores))]
