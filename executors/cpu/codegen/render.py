"""Kernels as C++: OpenMP threads over the outer loops, and a branch-free SIMD loop innermost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from tracefuse.executors.fusion.loops import Axis, Kernel, Node, Store, count, gathers, linear, ordered
from tracefuse.executors.fusion.machine import Machine
from tracefuse.executors.fusion.realize import COSTLY
from tracefuse.executors.fusion.writer import (
    C_TYPES,
    NAME,
    Assignment,
    Rendered,
    Texts,
    assignments,
    bytes_moved,
    combined,
    identity,
    stored_type,
    totals_in,
)
from tracefuse.tracer.expr import hint

from .fetching import FetchingWriter, transposed
from .lanes import step_along
from .tables import worth_a_table
from .versions import hand_over, short_sizes, specialised

MACHINE = Machine(
    tasks=32,
    task_elements=16384,
    columns_per_task=4096,
    accumulators=32768,
    longest_column=256,
    ordered_sum_elements=65536,
    stores_in_order=True,
)
_THREADED_WORK = 300_000  # operations; less is done before a second thread has started
_GRAIN = 32768  # elements; up to here eager starts no threads, so a process can still fork safely
_TILE = 512  # elements that a row reduction takes at a time, in L1
_BLOCK = 4096  # elements of a pointwise task
_BEYOND_CACHE = 8 << 20  # bytes
_SHORTEST_SHARE = 128  # elements of each row that a task of a scatter takes
_PANEL_HEIGHT, _PANEL_WIDTH = 64, 256  # of the part of a transposed operand that a pointwise task takes
_ROWS_IN_PANEL = 16  # the same for a task that takes whole rows
_AHEAD = 1024  # elements by which a long loop prefetches
_KEPT_ELEMENTS = 32768  # costly results that a row keeps on the stack for its later passes


def render(kernel: Kernel) -> Rendered:
    writer, before = _CpuWriter(kernel), ""
    if sizes := short_sizes(kernel):
        version = specialised(kernel, sizes)
        name, text = _CpuWriter(version).function("static")
        before = f"namespace {NAME}_short {{\n{text}}}\n\n"
        hand_over(writer, kernel, version, name, sizes)
    name, body = writer.function(f'{before}extern "C"')
    return Rendered(kernel, name, body, bytes_moved(kernel))


class _CpuWriter(FetchingWriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.shared: Texts = {}
        for slot, (type, name) in enumerate(self.slots):
            self.line(f"{type} const {name} = tf::bit_cast<{type}>(slots[{slot}]);")

    def function(self, linkage: str) -> tuple[str, str]:
        kernel = self.kernel
        self.line("int fault = 0;")
        is_pointwise = self.vector and not kernel.rows and not kernel.serial
        crossing = transposed(kernel, kernel.inner[:-1]) if is_pointwise else None
        with self._shared_totals():
            if kernel.rows:
                self._rows()
            elif self.vector and crossing:
                self._panels(self.vector, *crossing)
            else:
                self._columns()
        self.line("return fault;")
        return self.finish(f"{linkage} int {NAME}(const u64* slots)")

    # Loops

    def _end(self, axis: Axis) -> str:
        limit = self.kernel.limit
        end = self.index(axis.extent)
        return f"tf::minimum<i64>({end}, {self.index(limit[1])})" if limit and limit[0] is axis else end

    def _header(self, axis: Axis) -> str:
        name = self.names[axis]
        return f"for (i64 {name} = 0; {name} < {self._end(axis)}; ++{name})"

    def _tile_header(self, size: int) -> str:
        assert self.vector is not None
        return f"for (i64 start = 0; start < {self._end(self.vector)}; start += {size})"

    def _panel_header(self, axis: Axis, height: int) -> str:
        return f"for (i64 top = 0; top < {self._end(axis)}; top += {height})"

    @contextmanager
    def _nested(self, headers: Sequence[str], parallel: bool = False) -> Iterator[None]:
        points = count(self.kernel.axes)
        work = sum(12 if node.op in COSTLY else 1 for node in self.kernel.nodes)
        least = max(-(-_THREADED_WORK // work), _GRAIN + 1)
        if parallel and headers and not (isinstance(points, int) and points < least):
            enough = "" if isinstance(points, int) else f" if({self.index(points)} >= {least})"
            clauses = f"{enough}{self.checks}{' ordered schedule(static, 1)' if self.shared else ''}"
            self.line(f"#pragma omp parallel for collapse({len(headers)}) num_threads(threads){clauses}")
        with ExitStack() as stack:
            for header in headers:
                stack.enter_context(self.block(header))
            yield

    def _accumulators(self, size: int, position: str, shared: bool = False) -> Texts:
        """An array for each column reduction or scan, and the text of its entry at the current point."""
        entries = {}
        for node in self.kernel.spanning if shared else self.kernel.columns:
            name = self.fresh("column")
            length = count(self.kernel.serial)
            short = node.op != "scan" and isinstance(length, int) and length < 2 * MACHINE.longest_column
            type = stored_type(node.dtype) if short and not shared else _wide(node)
            self.line(f"alignas(64) {type} {name}[{size}];")
            self.line("#pragma omp simd")
            start = identity(node.attr.combine, node.dtype)
            self.line(f"for (i64 k = 0; k < {size}; ++k) {name}[k] = {start};")
            entries[node] = f"{name}[{position}]"
        return entries

    @contextmanager
    def _shared_totals(self) -> Iterator[None]:
        """Around the tasks: the totals of the columns that span them, and the stores that need those."""
        inner, epilogue = self.kernel.inner, self.kernel.reduction_epilogue
        self.shared = self._accumulators(hint(count(inner)), self.index(linear(inner)), shared=True)
        yield
        if self.shared:
            with self._nested([self._header(axis) for axis in inner[:-1]]):
                self.simd("0", self._end(inner[-1]), epilogue, kept=totals_in(self.shared))

    def _end_columns(self, entries: Texts, slow: list[str], first: str, end: str) -> None:
        """Store a task's column sums, or add them to the shared ones: in task order, so always alike."""
        ends = self.kernel.stores_over(serial=False, inner=True)
        if stores := [store for store in ends if store not in self.kernel.reduction_epilogue]:
            with self._nested(slow):
                self.simd(first, end, stores, kept=totals_in(entries))
        if self.shared:
            self.line("#pragma omp ordered")
            with self.block(), self._nested(slow):
                sums = [
                    (f"{total} = {combined(node.attr.combine, _wide(node), total, '{}')};".format, node)
                    for node, total in self.shared.items()
                ]
                self.simd(first, end, (), sums, totals_in(entries))

    # Schedules

    def _columns(self) -> None:
        """Pointwise work, column reductions, scans and scatters: a task owns a tile of the innermost axis."""
        kernel, axis = self.kernel, self.vector
        parallel = [*kernel.outer, *kernel.inner[:-1]]
        headers = [self._header(a) for a in parallel]
        size = MACHINE.columns_per_task if kernel.serial else _BLOCK
        if axis and kernel.is_scatter and not parallel and bytes_moved(kernel) >= _BEYOND_CACHE:
            # Only the columns can be shared out.
            size = min(size, max(_SHORTEST_SHARE, hint(axis.extent) // 64 * 16))
        tiled = axis is not None and not (isinstance(axis.extent, int) and axis.extent <= size)
        if tiled:
            headers.append(self._tile_header(size))
        tables = self._tables(axis) if axis else {}
        with self._nested(headers, parallel=True):
            first, end = "0", self._end(axis) if axis else "1"
            if tiled:
                self.line(f"const i64 stop = tf::minimum<i64>(start + {size}, {end});")
                first, end = "start", "stop"
            width = size if tiled else hint(axis.extent) if axis else 1
            position = self.names[axis] if axis else "0"
            entries = self._accumulators(width, f"{position} - start" if tiled else position)
            self.hoist(self.kernel.roots, [*kernel.serial, *kernel.inner[-1:]])
            if axis and parallel and not kernel.serial and not tiled:
                self.prefetch_short_runs(parallel, axis)
            with self._each_row(kernel.serial) as places:
                scans = {node: total for node, total in totals_in(entries).items() if node.op == "scan"}
                stores = kernel.stores_over(serial=True, inner=True)
                hints = self.prefetches({axis: _AHEAD}) if axis and tiled and not kernel.serial else []
                self.simd(first, end, stores, _updates(entries), scans | places | tables, hints)
            self._end_columns(entries, [], first, end)

    def _tables(self, axis: Axis) -> Texts:
        """Compute ahead what is costly and the same in every row, like the scale of a batch norm."""
        places = {}
        for node in worth_a_table(self.kernel, axis):
            name = self.fresh("table")
            self.line(f"alignas(64) {'i32' if node.op == 'clamp' else 'f32'} {name}[{axis.extent}];")
            places[node] = f"{name}[{self.names[axis]}]"
        if places:
            with self.block():
                self.simd("0", self._end(axis), (), assignments(places))
        return places

    def _panels(self, axis: Axis, crossing: Axis, loads: list[Node]) -> None:
        """Pointwise work with transposed operands. A panel is wide, so that the others go in long runs."""
        width = _PANEL_WIDTH if len(loads) <= 2 else _PANEL_WIDTH // 4
        headers = [self._header(a) for a in self.kernel.axes if a not in (axis, crossing)]
        headers += [self._panel_header(crossing, _PANEL_HEIGHT), self._tile_header(width)]
        with self._nested(headers, parallel=True):
            self.line(f"const i64 stop = tf::minimum<i64>(start + {width}, {self._end(axis)});")
            size, ends = (_PANEL_HEIGHT, width), ("start", "stop", self._end(crossing))
            with self.in_panels(loads, crossing, size, *ends) as places:
                hints = self.prefetches({axis: 0, crossing: crossing.expr + 1})
                self.simd("start", "stop", self.kernel.stores, kept=places, hints=hints)

    @contextmanager
    def _each_row(self, axes: Sequence[Axis], parallel: bool = False) -> Iterator[Texts]:
        """Loops over `axes`. If an operand is transposed, they go a panel at a time; yields its places."""
        length = count(self.kernel.inner)
        is_plain = len(self.kernel.inner) == 1 and isinstance(length, int)
        found = transposed(self.kernel, axes if parallel else axes[-1:]) if is_plain else None
        if found is None or hint(length) * len(found[1]) > MACHINE.columns_per_task:
            with self._nested([self._header(axis) for axis in axes], parallel):
                yield {}
            return
        crossing, loads = found
        headers = [self._header(axis) for axis in axes if axis is not crossing]
        ends = "0", self._end(self.kernel.inner[0]), self._end(crossing)
        with (
            self._nested([*headers, self._panel_header(crossing, _ROWS_IN_PANEL)], parallel),
            self.in_panels(loads, crossing, (_ROWS_IN_PANEL, hint(length)), *ends) as places,
        ):
            yield places

    def _rows(self) -> None:
        """A task takes whole rows, and passes over each as often as reductions feed one another, in cache."""
        kernel = self.kernel
        assert self.vector is not None
        length, position = hint(count(kernel.inner)), self.index(linear(kernel.inner))
        slow = [self._header(axis) for axis in kernel.inner[:-1]]
        tasks, each = (kernel.outer, kernel.serial) if kernel.serial else ((), kernel.outer)
        with self._nested([self._header(axis) for axis in tasks], parallel=True):
            entries = self._accumulators(length, position)
            with self._each_row(each, parallel=not kernel.serial) as kept:
                passes = kernel.passes()
                arrays = {node: self.fresh("kept") for node in _worth_keeping(kernel, passes)}
                for node, name in arrays.items():
                    self.line(f"alignas(64) {C_TYPES[node.dtype]} {name}[{length}];")
                looping = [
                    number
                    for number, (folds, stores) in enumerate(passes)
                    if stores
                    or not all(n not in entries and _lies_ready(n.args[0], self.vector) for n in folds)
                ]
                for number, (folds, stores) in enumerate(passes):
                    self.hoist(self.kernel.roots, kernel.inner)
                    roots = [*(fold.args[0] for fold in folds), *(store.value for store in stores)]
                    needed = ordered(roots, {*self.names, *kept})
                    fresh = {n: f"{arrays[n]}[{position}]" for n in needed if n in arrays}
                    others = _updates({n: entries[n] for n in folds if n in entries})
                    others += assignments(fresh)
                    hints = self.next_row(looping.index(number), len(looping)) if number in looping else []
                    rows = [node for node in folds if node not in entries]
                    row_start = self.index(linear(kernel.inner) - self.vector.expr)
                    ready = {n: f"&{arrays[n]}[{row_start}]" for n in fresh}
                    self._pass(slow, rows, stores, others, kept, hints, ready)
                    kept |= fresh
                self.body(kernel.stores_over(serial=True, inner=False))
            self._end_columns(entries, slow, "0", self._end(self.vector))

    def _pass(
        self,
        slow: list[str],
        rows: list[Node],
        stores: list[Store],
        others: list[Assignment],
        kept: Texts,
        hints: list[str],
        ready: Texts,
    ) -> None:
        """One pass over a row. What is to be reduced goes into a tile, unless it is `ready` in an array."""
        axis = self.vector
        assert axis is not None
        totals = {node: self.fresh("total") for node in rows}
        for node, total in totals.items():
            self.line(f"{_wide(node)} {total} = {identity(node.attr.combine, node.dtype)};")
        with self._nested([*slow, self._tile_header(_TILE)] if rows else slow):
            if not rows:
                self.simd("0", self._end(axis), stores, others, kept, hints)
                return
            self.line(f"const i64 stop = tf::minimum<i64>(start + {_TILE}, {self._end(axis)});")
            tiles, others = {}, list(others)
            for node in rows:
                (x,) = node.args
                if x in ready:
                    tiles[node] = f"{ready[x]} + start"
                elif not stores and _lies_ready(x, axis):
                    tiles[node] = f"&{self.names[x.attr]}[{self.index(x.index - axis.expr)} + start]"
                else:
                    tiles[node] = self.fresh("tile")
                    self.line(f"alignas(64) {stored_type(node.dtype)} {tiles[node]}[{_TILE}];")
                    others += assignments({x: f"{tiles[node]}[{self.names[axis]} - start]"})
            if stores or others:
                self.simd("start", "stop", stores, others, kept, hints)
            for node, total in totals.items():
                folded = f"tf::tile_{node.attr.combine.removeprefix('a')}({tiles[node]}, stop - start)"
                self.line(f"{total} = {combined(node.attr.combine, _wide(node), total, folded)};")
        for node, total in totals.items():
            self.names[node] = self.fresh("t")
            self.line(f"const {C_TYPES[node.dtype]} {self.names[node]} = {total};")


def _lies_ready(node: Node, axis: Axis) -> bool:
    """Whether memory holds a run of `node`'s values just as a tile would."""
    plain = node.op == "load" and not node.args and node.attr.dtype == node.dtype
    return plain and step_along(node.index, axis) == 1 and not gathers(node.index)


def _wide(node: Node) -> str:
    """The type of a running total: long float32 sums are kept in float64."""
    return "f64" if node.dtype == torch.float32 and node.attr.combine == "sum" else stored_type(node.dtype)


def _updates(entries: Texts) -> list[Assignment]:
    return [
        (f"{entry} = {combined(n.attr.combine, stored_type(n.dtype), entry, '{}')};".format, n.args[0])
        for n, entry in entries.items()
    ]


def _worth_keeping(kernel: Kernel, passes: list[tuple[list[Node], list[Store]]]) -> list[Node]:
    """Results that several passes need, and that cost more to make again than to read."""

    def varies(node: Node) -> bool:
        return not node.axes.isdisjoint(kernel.inner)

    def joins_rows(node: Node) -> bool:
        sources = (n for n in ordered([node], {*kernel.rows, *keep}) if n.op == "load" and varies(n))
        return node.dtype != torch.bool and sum(n.axes != set(kernel.inner) for n in sources) > 1

    length = count(kernel.inner)
    seen: set[Node] = set()
    keep: list[Node] = []
    for folds, stores in passes if isinstance(length, int) else ():
        roots = [*(fold.args[0] for fold in folds), *(store.value for store in stores)]
        again = {n for n in seen if varies(n) and (n.op in COSTLY or joins_rows(n))}
        needed = ordered(roots, {*kernel.rows, *again})
        used = dict.fromkeys([*roots, *(operand for node in needed for operand in node.operands)])
        keep += [n for n in used if n in again and n not in keep]
        seen.update(needed)
    return keep[: _KEPT_ELEMENTS // max(hint(length), 1)]
