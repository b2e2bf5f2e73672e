"""Kernels as C++: OpenMP threads over the outer loops, and a branch-free SIMD loop innermost."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import torch

from ...tracer import expr
from ...tracer.expr import Size, hint
from ..fusion.loops import (
    FALSE,
    TRUE,
    Axis,
    Kernel,
    Node,
    Rewriter,
    Store,
    axes_of,
    count,
    gathers,
    linear,
    ordered,
    span,
)
from ..fusion.machine import Machine
from ..fusion.roots import COSTLY
from ..fusion.writer import C_TYPES, NAME, Rendered, Writer, bytes_moved, combined, identity, stored_type

MACHINE = Machine(
    tasks=32, task_elements=16384, columns_per_task=4096, accumulators=32768, longest_column=256
)
_THREADED_WORK = 300_000  # operations; less is done before a second thread has started
_TILE = 1024  # elements that a row reduction takes at a time, in L1
_BLOCK = 4096  # elements of a pointwise task
_TRANSPOSE_BLOCK = 32
_PASS_NANS_ON = {
    "const",
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "abs",
    "where",
    "maximum",
    "minimum",
    "exp",
    "reduce",
}
_BEYOND_CACHE, _SHORT_RUN = 1 << 20, 1024  # bytes
_KEPT_ELEMENTS = 32768  # costly results that a row keeps on the stack for its later passes

Assignment = tuple[Callable[[str], str], Node]  # makes a statement from the text of a value


def render(kernel: Kernel) -> Rendered:
    writer = _CpuWriter(kernel)
    name, body = writer.function()
    return Rendered(kernel, name, body, bytes_moved(kernel))


class _CpuWriter(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.names.update({axis: self.fresh("i") for axis in kernel.axes})
        self.vector = kernel.inner[-1] if kernel.inner else None
        self.checks = " reduction(|:fault)" * any(node.op == "check" for node in kernel.nodes)
        self._bfloats = {n for n in kernel.nodes if n.op == "narrow" and n.attr == torch.bfloat16}
        self.roots = [root for store in kernel.stores for root in store.roots]

    def function(self) -> tuple[str, str]:
        parameters = [*self.parameters(), ("i64", "threads")]
        for slot, (type, name) in enumerate(parameters):
            self.line(f"{type} const {name} = tf::bit_cast<{type}>(slots[{slot}]);")
        self.line("int fault = 0;")
        if self.kernel.rows:
            self._rows()
        else:
            self._columns()
        self.line("return fault;")
        return self.finish(f'extern "C" int {NAME}(const u64* slots)')

    def fault_unless(self, condition: str) -> None:
        self.line(f"fault |= tf::select({condition}, 0, 1);")

    def _expression(self, node: Node, args: list[str]) -> str:
        """Compare positions in 32 bits where they fit: twice the lanes, and no packing of the result."""
        if node.op == "holds" and _is_small(node.index):
            return f"i32({self.index(node.index)}) >= 0"
        if node.op in ("eq", "ne", "lt", "le") and any(
            n.op == "size" and _is_small(n.index) for n in node.args
        ):
            args = [
                f"i32({a})" if n.op == "size" and _is_small(n.index) else f"tf::saturate({a})"
                for n, a in zip(node.args, args)
            ]
        return super()._expression(node, args)

    def rounding(self, verb: str, node: Node, dtype: torch.dtype) -> str:
        if dtype == torch.bfloat16 and all(map(_keeps_nans_short, ordered([node], self._bfloats))):
            return f"tf::{verb}_short_bf16({self.value(node)})"
        return super().rounding(verb, node, dtype)

    def load(self, node: Node) -> str:
        """Under a mask that is one for the whole SIMD loop, read the buffer's start and do not branch."""
        if node.args and self.vector is not None and self.vector not in node.args[0].axes:
            along, rest = expr.partition(node.index, lambda monomial, _: self.vector in monomial)
            if self.vector not in axes_of(rest) and expr.is_within(along, span(node.attr)):
                start = f"tf::select<i64>({self.names[node.args[0]]}, {self.index(rest)}, 0)"
                return f"{self.names[node.attr]}[{start} + {self.index(along)}]"
        return super().load(node)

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
            self.line(
                f"#pragma omp parallel for collapse({len(headers)}) num_threads(threads){enough}{self.checks}"
            )
        with ExitStack() as stack:
            for header in headers:
                stack.enter_context(self.block(header))
            yield

    def _simd(
        self,
        first: str,
        end: str,
        stores: Sequence[Store],
        others: Sequence[Assignment] = (),
        kept: dict[Node, str] | None = None,
    ) -> None:
        """The innermost loop, cut where a pad or cat changes source so that the pieces have no masks."""
        roots = [*(root for store in stores for root in store.roots), *(node for _, node in others)]
        axis, kept = self.vector, kept or {}
        self.hoist(roots, [axis] if axis else [], kept)
        if axis is None:
            self.names.update(kept)
            self._body(stores, others)
            return
        pending = ordered(roots, {*self.names, *kept})
        edges = {node: edge for node in pending if (edge := _edge(node, axis)) is not None}
        cuts = sorted({position for position, _ in edges.values()})
        edges, cuts = (edges, cuts) if len(cuts) <= 8 else ({}, [])
        for low, high in pairwise([None, *cuts, None]):
            settled = {
                n: TRUE if (low is not None and low >= at) == rising else FALSE
                for n, (at, rising) in edges.items()
            }
            rewriter = Rewriter({}, {n: n for n in (*self.names, *kept) if isinstance(n, Node)} | settled)
            part = [rewriter.store(store) for store in stores] if cuts else stores
            rest = [(make, rewriter.node(node)) for make, node in others] if cuts else others
            start = first if low is None else f"tf::maximum<i64>({first}, {low})"
            stop = end if high is None else f"tf::minimum<i64>({end}, {high})"
            if cuts:
                self.hoist(
                    [*(root for store in part for root in store.roots), *(node for _, node in rest)],
                    [axis],
                    kept,
                )
            flags = self._flags([*(r for store in part for r in store.roots), *(n for _, n in rest)], kept)
            self.line(f"#pragma omp simd{self.checks * any(n.op == 'check' for n in pending)}")
            with self.block(
                f"for (i64 {self.names[axis]} = {start}; {self.names[axis]} < {stop}; ++{self.names[axis]})"
            ):
                self.names.update(kept | flags)
                self._body(part, rest)

    def _flags(self, roots: list[Node], kept: dict[Node, str]) -> dict[Node, str]:
        """GCC vectorises a choice on a condition from outside the loop only if it is a comparison."""
        flags = {}
        for node in ordered(roots, {*self.names, *kept}):
            for arg in node.args if node.op != "load" else ():
                if arg.dtype == torch.bool and arg.op != "const" and arg in self.names and arg not in flags:
                    name = self.fresh("flag")
                    self.line(f"const i32 {name} = tf::opaque({self.names[arg]});")
                    flags[arg] = f"({name} != 0)"
        return flags

    def _body(self, stores: Sequence[Store], others: Sequence[Assignment] = ()) -> None:
        for make, node in others:
            self.line(make(self.value(node)))
        # Every load comes before the first store, which may be over one of the inputs.
        for store, value in [(store, self.to_memory(store.value, store.buffer.dtype)) for store in stores]:
            place = f"{self.names[store.buffer]}[{self.index(store.offset)}]"
            value = (
                combined(store.combine, C_TYPES[store.value.dtype], place, value) if store.combine else value
            )
            self.line(f"{place} = {value};")

    def _accumulators(self, size: int, position: str) -> dict[Node, str]:
        """An array for each column reduction or scan, and the text of its entry at the current point."""
        entries = {}
        for node in self.kernel.columns:
            name = self.fresh("column")
            length = count(self.kernel.serial)
            short = node.op != "scan" and isinstance(length, int) and length < 2 * MACHINE.longest_column
            self.line(f"alignas(64) {stored_type(node.dtype) if short else _wide(node)} {name}[{size}];")
            self.line("#pragma omp simd")
            self.line(
                f"for (i64 k = 0; k < {size}; ++k) {name}[k] = {identity(node.attr.combine, node.dtype)};"
            )
            entries[node] = f"{name}[{position}]"
        return entries

    # Schedules

    def _columns(self) -> None:
        """Pointwise work, column reductions, scans and scatters: a task owns a tile of the innermost axis."""
        kernel, axis = self.kernel, self.vector
        parallel = [*kernel.outer, *kernel.inner[:-1]]
        headers = [self._header(a) for a in parallel]
        size, at = MACHINE.columns_per_task if kernel.serial else _BLOCK, len(headers)
        if not kernel.serial and (crossing := _crossing_axis(kernel)) is not None:
            size, at = _TRANSPOSE_BLOCK, parallel.index(crossing)
        tiled = axis is not None and not (isinstance(axis.extent, int) and axis.extent <= size)
        if tiled:
            headers.insert(at, self._tile_header(size))
        with self._nested(headers, parallel=True):
            first, end = "0", self._end(axis) if axis else "1"
            if tiled:
                self.line(f"const i64 stop = tf::minimum<i64>(start + {size}, {end});")
                first, end = "start", "stop"
            width = size if tiled else hint(axis.extent) if axis else 1
            entries = self._accumulators(width, f"{self.names[axis]}{' - start' * tiled}" if axis else "0")
            totals = {node: f"{C_TYPES[node.dtype]}({entry})" for node, entry in entries.items()}
            self.hoist(self.roots, [*kernel.serial, *kernel.inner[-1:]])
            if axis and parallel and not kernel.serial and not tiled:
                self._prefetch_short_runs(parallel, axis)
            with self._nested([self._header(a) for a in kernel.serial]):
                scans = {node: total for node, total in totals.items() if node.op == "scan"}
                self._simd(first, end, kernel.stores_over(serial=True, inner=True), _updates(entries), scans)
            if stores := kernel.stores_over(serial=False, inner=True):
                self._simd(first, end, stores, kept=totals)

    def _prefetch_short_runs(self, loops: list[Axis], axis: Axis) -> None:
        """The hardware cannot guess the next of an operand's short runs that lie far apart: ask for it."""
        run, asked = hint(axis.extent), set()
        for node in self.kernel.nodes:
            if node.op != "load" or node.attr.type.nbytes < _BEYOND_CACHE or gathers(node.index):
                continue
            steps, size = expr.terms(node.index), run * node.attr.dtype.itemsize
            scattered = steps.get((axis,)) == 1 and steps.get((loops[-1],), 0) > run and size <= _SHORT_RUN
            if scattered and node.attr not in asked:
                asked.add(node.attr)
                loop, turns = next(((a, 1) for a in loops if steps.get((a,)) == run), (loops[-1], 4))
                start = self.index(expr.substitute(node.index, {axis: 0, loop: loop.expr + turns}))
                self.line(f"tf::prefetch({self.names[node.attr]} + ({start}), {size});")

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
                kept: dict[Node, str] = {}
                for folds, stores in passes:
                    self.hoist(self.roots, kernel.inner)
                    roots = [*(fold.args[0] for fold in folds), *(store.value for store in stores)]
                    fresh = {
                        n: f"{arrays[n]}[{position}]"
                        for n in ordered(roots, {*self.names, *kept})
                        if n in arrays
                    }
                    others = _updates({n: entries[n] for n in folds if n in entries})
                    others += [(f"{place} = {{}};".format, node) for node, place in fresh.items()]
                    self._pass(slow, [n for n in folds if n not in entries], stores, others, kept)
                    kept |= fresh
                self._body(kernel.stores_over(serial=True, inner=False))
            if stores := kernel.stores_over(serial=False, inner=True):
                with self._nested(slow):
                    totals = {node: f"{C_TYPES[node.dtype]}({entry})" for node, entry in entries.items()}
                    self._simd("0", self._end(self.vector), stores, kept=totals)

    def _pass(
        self,
        slow: list[str],
        rows: list[Node],
        stores: list[Store],
        others: list[Assignment],
        kept: dict[Node, str],
    ) -> None:
        """One pass over a row. What is to be reduced goes into a tile, which the prelude then folds."""
        axis = self.vector
        assert axis is not None
        totals = {node: self.fresh("total") for node in rows}
        for node, total in totals.items():
            self.line(f"{_wide(node)} {total} = {identity(node.attr.combine, node.dtype)};")
        with self._nested([*slow, self._tile_header(_TILE)] if rows else slow):
            if not rows:
                self._simd("0", self._end(axis), stores, others, kept)
                return
            self.line(f"const i64 stop = tf::minimum<i64>(start + {_TILE}, {self._end(axis)});")
            tiles = {node: self.fresh("tile") for node in rows}
            for node, tile in tiles.items():
                self.line(f"alignas(64) {stored_type(node.dtype)} {tile}[{_TILE}];")
            filling: list[Assignment] = [
                (f"{t}[{self.names[axis]} - start] = {{}};".format, n.args[0]) for n, t in tiles.items()
            ]
            self._simd("start", "stop", stores, [*others, *filling], kept)
            for node, total in totals.items():
                folded = f"tf::tile_{node.attr.combine.removeprefix('a')}({tiles[node]}, stop - start)"
                self.line(f"{total} = {combined(node.attr.combine, _wide(node), total, folded)};")
        for node, total in totals.items():
            self.names[node] = self.fresh("t")
            self.line(f"const {C_TYPES[node.dtype]} {self.names[node]} = {total};")


def _keeps_nans_short(node: Node) -> bool:
    """Whether a NaN from `node` fits bfloat16 if its operands' do. Rounding then need not test for it."""
    if node.op == "load":
        return node.attr.dtype == torch.bfloat16 or not node.dtype.is_floating_point
    return node.op in _PASS_NANS_ON or not node.dtype.is_floating_point


def _is_small(index: Size) -> bool:
    return all(isinstance(end, int) and abs(end) < 2**30 for end in expr.bounds(index))


def _wide(node: Node) -> str:
    """The type of a running total: long float32 sums are kept in float64."""
    return "f64" if node.dtype == torch.float32 and node.attr.combine == "sum" else stored_type(node.dtype)


def _updates(entries: dict[Node, str]) -> list[Assignment]:
    return [
        (
            f"{entry} = {combined(node.attr.combine, stored_type(node.dtype), entry, '{}')};".format,
            node.args[0],
        )
        for node, entry in entries.items()
    ]


def _edge(node: Node, axis: Axis) -> tuple[int, bool] | None:
    """For a condition on `axis` alone: where it changes, and whether it holds from there on."""
    if node.op == "holds":
        for rising, offset in ((True, axis.expr - node.index), (False, axis.expr + node.index + 1)):
            if isinstance(offset, int):
                return offset, rising
    return None


def _crossing_axis(kernel: Kernel) -> Axis | None:
    """The axis along which some large operand is contiguous, if that is not the innermost."""
    for node in kernel.nodes:
        if node.op == "load" and kernel.inner and kernel.inner[-1] in node.axes:
            steps = expr.terms(node.index)
            unit = next((axis for axis in kernel.inner if steps.get((axis,)) == 1), kernel.inner[-1])
            if unit is not kernel.inner[-1] and hint(unit.extent) >= 8:
                return unit
    return None


def _worth_keeping(kernel: Kernel, passes: list[tuple[list[Node], list[Store]]]) -> list[Node]:
    """Costly results that several passes need."""
    length = count(kernel.inner)
    seen: set[Node] = set()
    keep: list[Node] = []
    for folds, stores in passes if isinstance(length, int) else ():
        roots = [*(fold.args[0] for fold in folds), *(store.value for store in stores)]
        again = {n for n in seen if n.op in COSTLY and not n.axes.isdisjoint(kernel.inner)}
        needed = ordered(roots, {*kernel.rows, *again})
        keep += [
            n
            for n in dict.fromkeys([*roots, *(o for node in needed for o in node.operands)])
            if n in again and n not in keep
        ]
        seen.update(needed)
    return keep[: _KEPT_ELEMENTS // max(hint(length), 1)]
