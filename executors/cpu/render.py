"""Kernels as C++: OpenMP threads over the outer loops, and a branch-free SIMD loop innermost."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from ...tracer import expr
from ...tracer.expr import Size, hint
from ...tracer.trace import Value
from ..fusion.loops import Axis, Kernel, Node, Store, count, gathers, linear, ordered
from ..fusion.machine import Machine
from ..fusion.roots import COSTLY
from ..fusion.writer import C_TYPES, NAME, Rendered, bytes_moved, combined, identity, stored_type
from .lanes import step_along
from .simd import Assignment, Texts
from .strips import STRIP, StripWriter, assignments

MACHINE = Machine(
    tasks=32,
    task_elements=16384,
    columns_per_task=4096,
    accumulators=32768,
    longest_column=256,
    turn_elements=65536,
)
_THREADED_WORK = 300_000  # operations; less is done before a second thread has started
_TILE = 512  # elements that a row reduction takes at a time, in L1
_BLOCK = 4096  # elements of a pointwise task
_PANEL_HEIGHT, _PANEL_WIDTH, _LEAST_SIDE = 64, 256, 8  # of a tile that is transposed
_LINES = 16  # columns of a panel that are filled at a time
_BEYOND_CACHE, _SHORT_RUN = 1 << 20, 1024  # bytes
_STREAMED = 4 << 20  # bytes of an operand whose rows are prefetched
_AHEAD = 1024  # elements by which a long loop prefetches
_LONGEST_PREFETCH = 1 << 18  # elements of a row
_KEPT_ELEMENTS = 32768  # costly results that a row keeps on the stack for its later passes


def render(kernel: Kernel) -> Rendered:
    writer = _CpuWriter(kernel)
    name, body = writer.function()
    return Rendered(kernel, name, body, bytes_moved(kernel))


class _CpuWriter(StripWriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.roots = [root for store in self.kernel.stores for root in store.roots]
        self.shared: Texts = {}

    def function(self) -> tuple[str, str]:
        for slot, (type, name) in enumerate(self.slots):
            self.line(f"{type} const {name} = tf::bit_cast<{type}>(slots[{slot}]);")
        self.line("int fault = 0;")
        with self._shared_totals():
            if self.kernel.rows:
                self._rows()
            elif self.vector and not self.kernel.serial and (crossing := _crossing(self.kernel)):
                self._panels(self.vector, *crossing)
            else:
                self._columns()
        self.line("return fault;")
        return self.finish(f'extern "C" int {NAME}(const u64* slots)')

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

    @contextmanager
    def _nested(self, headers: Sequence[str], parallel: bool = False) -> Iterator[None]:
        work = count(self.kernel.axes) * sum(12 if node.op in COSTLY else 1 for node in self.kernel.nodes)
        if parallel and headers and not (isinstance(work, int) and work < _THREADED_WORK):
            enough = "" if isinstance(work, int) else f" if({self.index(work)} >= {_THREADED_WORK})"
            clauses = f"{enough}{self.checks}{' ordered schedule(static, 1)' * bool(self.shared)}"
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
            self.line(
                f"for (i64 k = 0; k < {size}; ++k) {name}[k] = {identity(node.attr.combine, node.dtype)};"
            )
            entries[node] = f"{name}[{position}]"
        return entries

    @contextmanager
    def _shared_totals(self) -> Iterator[None]:
        """Around the tasks: the totals of the columns that span them, and the stores that need those."""
        inner = self.kernel.inner
        self.shared = self._accumulators(hint(count(inner)), self.index(linear(inner)), shared=True)
        yield
        if self.shared:
            with self._nested([self._header(axis) for axis in inner[:-1]]):
                self.simd("0", self._end(inner[-1]), self.kernel.late, kept=_totals(self.shared))

    def _end_columns(self, entries: Texts, slow: list[str], first: str, end: str) -> None:
        """Store a task's column sums, or add them to the shared ones: in task order, so always alike."""
        ends = self.kernel.stores_over(serial=False, inner=True)
        if stores := [store for store in ends if store not in self.kernel.late]:
            with self._nested(slow):
                self.simd(first, end, stores, kept=_totals(entries))
        if self.shared:
            self.line("#pragma omp ordered")
            with self.block(), self._nested(slow):
                sums = [
                    (f"{total} = {combined(node.attr.combine, _wide(node), total, '{}')};".format, node)
                    for node, total in self.shared.items()
                ]
                self.simd(first, end, (), sums, _totals(entries))

    # Schedules

    def _columns(self) -> None:
        """Pointwise work, column reductions, scans and scatters: a task owns a tile of the innermost axis."""
        kernel, axis = self.kernel, self.vector
        parallel = [*kernel.outer, *kernel.inner[:-1]]
        headers = [self._header(a) for a in parallel]
        size = MACHINE.columns_per_task if kernel.serial else _BLOCK
        tiled = axis is not None and not (isinstance(axis.extent, int) and axis.extent <= size)
        if tiled:
            headers.append(self._tile_header(size))
        with self._nested(headers, parallel=True):
            first, end = "0", self._end(axis) if axis else "1"
            if tiled:
                self.line(f"const i64 stop = tf::minimum<i64>(start + {size}, {end});")
                first, end = "start", "stop"
            width = size if tiled else hint(axis.extent) if axis else 1
            entries = self._accumulators(width, f"{self.names[axis]}{' - start' * tiled}" if axis else "0")
            self.hoist(self.roots, [*kernel.serial, *kernel.inner[-1:]])
            if axis and parallel and not kernel.serial and not tiled:
                self._prefetch_short_runs(parallel, axis)
            with self._nested([self._header(a) for a in kernel.serial]):
                scans = {node: total for node, total in _totals(entries).items() if node.op == "scan"}
                stores = kernel.stores_over(serial=True, inner=True)
                hints = self._prefetches({axis: _AHEAD}) if axis and tiled and not kernel.serial else []
                self.simd(first, end, stores, _updates(entries), scans, hints)
            self._end_columns(entries, [], first, end)

    def _panels(self, axis: Axis, crossing: Axis, loads: list[Node]) -> None:
        """Pointwise work with transposed operands. Each is read along its own lines, and turned into a panel.

        A panel is wide, so that all other operands are still read and written in long runs.
        """
        fast, slow = self.names[axis], self.names[crossing]
        width = _PANEL_WIDTH if len(loads) <= 2 else _PANEL_WIDTH // 4
        headers = [self._header(a) for a in self.kernel.axes if a not in (axis, crossing)]
        headers.append(f"for (i64 top = 0; top < {self._end(crossing)}; top += {_PANEL_HEIGHT})")
        with self._nested([*headers, self._tile_header(width)], parallel=True):
            self.line(f"const i64 bottom = tf::minimum<i64>(top + {_PANEL_HEIGHT}, {self._end(crossing)});")
            self.line(f"const i64 stop = tf::minimum<i64>(start + {width}, {self._end(axis)});")
            down, places = f"for (i64 {slow} = top; {slow} < bottom; ++{slow})", {}
            for node in loads:
                panel, type = self.fresh("panel"), C_TYPES[node.dtype]
                # The padding keeps the rows of a panel from competing for one set of the cache.
                self.line(f"alignas(64) {type} {panel}[{_PANEL_HEIGHT}][{width + _LINES}];")
                with self.block(f"for (i64 left = start; left < stop; left += {_LINES})"):
                    self.line(f"alignas(64) {type} lines[{_LINES}][{_PANEL_HEIGHT}];")
                    self.line(f"const i64 right = tf::minimum<i64>(left + {_LINES}, stop);")
                    with self.block(f"for (i64 {fast} = left; {fast} < right; ++{fast})"):
                        if node.attr.type.nbytes >= _STREAMED and not gathers(node.index):
                            ahead = {axis: axis.expr + _LINES, crossing: 0}
                            self.line(self._prefetch(node.attr, node.index, ahead, _PANEL_HEIGHT, "top"))
                        self.line("#pragma omp simd")
                        with self.block(down):
                            self.line(f"lines[{fast} - left][{slow} - top] = {self.value(node)};")
                    self.line(f"tf::transpose(lines, bottom - top, {panel}, left - start);")
                places[node] = f"{panel}[{slow} - top][{fast} - start]"
            with self.block(down):
                hints = self._prefetches({axis: 0, crossing: crossing.expr + 1})
                self.simd("start", "stop", self.kernel.stores, kept=places, hints=hints)

    # Prefetches

    def _prefetch(
        self, buffer: Value, index: Size, at: dict[Axis, Size], length: int, skip: str = "0"
    ) -> str:
        """A request for `length` elements, which begin `skip` after where `index` is at the point `at`."""
        start = f"{self.index(expr.substitute(index, at))} + {skip}"
        return f"tf::prefetch({self.names[buffer]} + ({start}), {length * buffer.dtype.itemsize});"

    def _prefetches(self, ahead: dict[Axis, Size], parts: int = 1) -> list[str]:
        """For a strip, requests for one of `parts` of what large operands hold at the point `ahead`."""
        kernel, axis, lines = self.kernel, self.kernel.inner[-1], {}
        for buffer, index in (access for access in kernel.accesses if access[0].type.nbytes >= _STREAMED):
            step = step_along(index, axis)
            moves = step in (1, 2) and all(step_along(index, a) for a in ahead)
            if moves and not gathers(index) and buffer not in self.uncached:
                skip = "strip" + " * 2" * (step == 2) + f" / {parts}" * (parts > 1)
                length = -(-STRIP * hint(step or 0) // parts)
                lines[self.names[buffer]] = self._prefetch(buffer, index, ahead, length, skip)
        return list(lines.values())

    def _next_row(self, part: int, parts: int) -> list[str]:
        """Each pass asks for a part of the next row, so that memory stays busy while this one is folded."""
        loops, (axis, *others) = (*self.kernel.outer, *self.kernel.serial), self.kernel.inner
        if not loops or others or not STRIP <= (length := hint(axis.extent)) <= _LONGEST_PREFETCH:
            return []
        return self._prefetches({axis: part * length // parts, loops[-1]: loops[-1].expr + 1}, parts)

    def _prefetch_short_runs(self, loops: list[Axis], axis: Axis) -> None:
        """The hardware cannot guess the next of an operand's short runs that lie far apart: ask for it."""
        asked = set()
        for node in self.kernel.nodes:
            if node.op != "load" or node.attr.type.nbytes < _BEYOND_CACHE or gathers(node.index):
                continue
            steps = expr.terms(node.index)
            run = hint(axis.extent) * steps.get((axis,), 0)
            size = run * node.attr.dtype.itemsize
            scattered = (
                steps.get((axis,)) in (1, 2) and steps.get((loops[-1],), 0) > run and size <= _SHORT_RUN
            )
            if scattered and node.attr not in asked:
                asked.add(node.attr)
                # Each run is followed by a neighbour in memory, but many runs later it has left the cache.
                onward = (
                    (a, 1)
                    for at, a in enumerate(loops)
                    if steps.get((a,)) == run and hint(count(loops[at + 1 :])) <= 64
                )
                loop, turns = next(onward, (loops[-1], 2 * _SHORT_RUN // size))
                self.line(self._prefetch(node.attr, node.index, {axis: 0, loop: loop.expr + turns}, run))

    def _rows(self) -> None:
        """A task takes whole rows, and passes over each as often as reductions feed one another, in cache."""
        kernel = self.kernel
        assert self.vector is not None
        length, position = hint(count(kernel.inner)), self.index(linear(kernel.inner))
        slow = [self._header(axis) for axis in kernel.inner[:-1]]
        with self._nested([self._header(axis) for axis in kernel.outer], parallel=True):
            entries = self._accumulators(length, position)
            with self._nested([self._header(axis) for axis in kernel.serial]):
                passes = kernel.passes()
                arrays = {node: self.fresh("kept") for node in _worth_keeping(kernel, passes)}
                for node, name in arrays.items():
                    self.line(f"alignas(64) {C_TYPES[node.dtype]} {name}[{length}];")
                kept: Texts = {}
                looping = [
                    number
                    for number, (folds, stores) in enumerate(passes)
                    if stores
                    or not all(n not in entries and _lies_ready(n.args[0], self.vector) for n in folds)
                ]
                for number, (folds, stores) in enumerate(passes):
                    self.hoist(self.roots, kernel.inner)
                    roots = [*(fold.args[0] for fold in folds), *(store.value for store in stores)]
                    fresh = {
                        n: f"{arrays[n]}[{position}]"
                        for n in ordered(roots, {*self.names, *kept})
                        if n in arrays
                    }
                    others = _updates({n: entries[n] for n in folds if n in entries})
                    others += assignments(fresh)
                    hints = self._next_row(looping.index(number), len(looping)) if number in looping else []
                    rows = [node for node in folds if node not in entries]
                    ready = {
                        n: f"&{arrays[n]}[{self.index(linear(kernel.inner) - self.vector.expr)}]"
                        for n in fresh
                    }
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


def _totals(entries: Texts) -> Texts:
    return {node: f"{C_TYPES[node.dtype]}({entry})" for node, entry in entries.items()}


def _updates(entries: Texts) -> list[Assignment]:
    return [
        (
            f"{entry} = {combined(node.attr.combine, stored_type(node.dtype), entry, '{}')};".format,
            node.args[0],
        )
        for node, entry in entries.items()
    ]


def _crossing(kernel: Kernel) -> tuple[Axis, list[Node]] | None:
    """An axis other than the innermost along which some operands are contiguous, and their loads."""
    *slow, fast = kernel.inner
    loads = [n for n in kernel.nodes if n.op == "load" and step_along(n.index, fast) not in (0, 1)]
    for axis in reversed(slow if hint(fast.extent) >= _LEAST_SIDE else ()):
        found = [n for n in loads if step_along(n.index, axis) == 1 and n.dtype != torch.bool]
        if found and hint(axis.extent) >= _LEAST_SIDE and not (kernel.limit or kernel.is_scatter):
            return axis, found[:8]
    return None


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
        keep += [
            n
            for n in dict.fromkeys([*roots, *(o for node in needed for o in node.operands)])
            if n in again and n not in keep
        ]
        seen.update(needed)
    return keep[: _KEPT_ELEMENTS // max(hint(length), 1)]
